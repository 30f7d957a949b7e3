"""Kimi K3 as routed modeling_v2 targets."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kimi_k3_vl.errors import ConfigError, GenerationError, RequestError

if TYPE_CHECKING:
    from kimi_k3_vl.runner.llm import LLM
    from kimi_k3_vl.runner.request import SamplingParams

__version__ = "0.2.0"
__all__ = ["LLM", "ConfigError", "GenerationError", "RequestError", "SamplingParams"]

# Imported on first use, so that routing and `kimi-k3 explain` do not wait for torch.
_MODULES = {"LLM": "runner.llm", "SamplingParams": "runner.request"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
