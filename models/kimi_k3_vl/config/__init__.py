"""Configs, options and requirements. Nothing here imports torch, so `kimi-k3 explain` is quick."""

from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.errors import ConfigError

__all__ = ["ConfigError", "ModelConfig"]
