"""The generic path: the model at any parallel size, for any step."""
