"""What an operator can set on a server. Each field is a flag of `kimi-k3 serve`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    api_key: str | None = None
    fixed_sampling: bool = False
    allowed_origins: Sequence[str] = ()
    max_queue_size: int = 1024
    max_upload_mib: int = 512
    max_prompt_mib: int = 8192
    upload_timeout: float = 60
    keep_alive_timeout: int = 75  # Load balancers commonly reuse a connection for 60 s.
    stall_timeout: float = 25
    shutdown_timeout: float = 25

    def __post_init__(self) -> None:
        for name in ("max_queue_size", "shutdown_timeout"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"--{name} must be 0 or more, and finite")
        sizes = "max_upload_mib", "max_prompt_mib"
        for name in (*sizes, "upload_timeout", "keep_alive_timeout", "stall_timeout"):
            if not getattr(self, name) > 0:
                raise ValueError(f"--{name} must be more than 0")
        if self.api_key is not None and self.api_key.split() != [self.api_key]:
            raise ValueError("the API key must not be empty or hold spaces")
