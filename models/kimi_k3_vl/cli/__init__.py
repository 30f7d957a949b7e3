"""The `kimi-k3` command."""
