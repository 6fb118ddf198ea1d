"""These run a decoder: prefill, sampling, scoring and continuous batching."""
