"""These modules run a decoder: prefill, sampling, scoring and continuous batching."""
