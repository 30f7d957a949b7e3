"""Speculative decoding in the embedded runner."""
