"""What a running request holds, and how far it has been scheduled."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from kimi_k3_vl.runner.request import Request
from kimi_k3_vl.runner.spec.acceptance import AcceptanceWindow


class Pending(NamedTuple):
    """A request's part in a step whose result has not arrived."""

    drafts: int
    # These slots receive the state at each length. None stands for the step's final length, which
    # is unknown while it has drafts.
    snapshots: dict[int | None, int]


@dataclass(eq=False)
class RunningRequest:
    request: Request
    slot: int
    pages: list[int]
    context_len: int  # Its prefill ends here.
    cached: int  # This is its length if all pending drafts are accepted.
    # The prefill takes a lasting snapshot at each of these lengths. A value lists the requests
    # that share the prefix up to there, and wait for that state.
    checkpoints: dict[int, list["RunningRequest"]] = field(default_factory=dict)
    branches: set[int] = field(default_factory=set)  # Other prompts part from it at these lengths.
    leader: "RunningRequest | None" = None  # It waits until this one has prefilled their prefix.
    resumed_from: bytes | None = None  # This is the key of the snapshot that it was restored from.
    rolling: bytes | None = None  # Its next snapshot replaces the one with this key.
    pending: deque[Pending] = field(default_factory=deque)
    window: AcceptanceWindow = field(default_factory=AcceptanceWindow)
    last_step: int = 0
    has_drafts: bool = False  # Its last step ended by drafting for it.
    pages_sent: int = 0  # The ranks know this many entries of its page table.

    def __post_init__(self) -> None:
        self.committed = self.cached

    @property
    def least_cached(self) -> int:
        """Its length if all pending drafts are rejected."""
        return self.cached - sum(step.drafts for step in self.pending)

    @property
    def prefilling(self) -> bool:
        return self.cached < self.context_len

    @property
    def generating(self) -> bool:
        """Whether it may need another token, as far as is known before its pending steps end."""
        return not self.prefilling and self.least_cached + 1 < self.request.max_len
