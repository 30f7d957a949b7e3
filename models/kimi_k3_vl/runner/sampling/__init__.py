"""SamplingMode tokens from logits."""
