"""Prefill, sampling, generation and scoring over a decoder."""
