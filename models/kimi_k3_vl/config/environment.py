"""The environment variables that steer kernels and caches."""

import functools
import os
from pathlib import Path

from kimi_k3_vl.errors import ConfigError


@functools.cache
def switch(variable: str, default: bool) -> bool:
    """An environment variable of 0 or 1. Read once, so that capture and replay agree."""
    value = os.environ.get(variable, "").strip()
    if value not in ("", "0", "1"):
        raise ConfigError(f"{variable} is {value!r}; it must be 0 or 1")
    return value == "1" if value else default


@functools.cache
def positive(variable: str, default: int) -> int:
    """An environment variable that holds a count, read once."""
    value = os.environ.get(variable, "").strip()
    if value and not (value.isdecimal() and 0 < int(value) < 2**31):
        raise ConfigError(f"{variable} is {value!r}; it must be an integer from 1 to {2**31 - 1}")
    return int(value or default)


def peer_timeout_ms() -> int:
    return positive("KIMI_K3_PEER_TIMEOUT_MS", 20_000)


def link_timeout_ms() -> int:
    return positive("KIMI_K3_LINK_TIMEOUT_MS", 60_000)


def pdl() -> bool:
    """Whether a kernel may start before its predecessor ends (see `csrc/include/common.cuh`)."""
    return switch("TRTLLM_ENABLE_PDL", True)


def cache_folder() -> Path:
    if folder := os.environ.get("KIMI_K3_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kimi-k3")
