"""One step's work as values on the host: what the scheduler decides and every rank runs."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

RESERVED = 0  # This slot and this page belong to padding rows, and never to a request.


class SamplingMode(enum.Enum):
    """How a step that verifies drafts chooses the token after each of its rows."""

    GREEDY = "greedy"  # from each rank's best logit
    SAMPLED = "sampled"  # from gathered logits, still within one graph
    GUIDED = "guided"  # likewise, once the host has seen the drafts and adjusted the logits


@dataclass(frozen=True)
class ScheduledRequest:
    """Every rank keeps each slot's page table, so a step carries only the entries that are new."""

    tokens: list[int]
    cached: int
    slot: int
    pages: Sequence[int] = ()
    first_page: int = 0  # `pages` are the table's entries from this one on.

    @property
    def end(self) -> int:
        return self.cached + len(self.tokens)


class ScoredPrompt(NamedTuple):
    """Asks for the logprob of each of `targets` after the first rows of a context."""

    context: int
    targets: list[int]
    top_k: int


@dataclass(frozen=True)
class SchedulerOutput:
    """Contexts that do not reach their prompt's end come first, so the sampled rows are a
    suffix."""

    contexts: list[ScheduledRequest]
    generations: list[ScheduledRequest]
    unfinished: int = 0  # This many contexts stop short of their prompt's end.
    # The generation rows take their tokens and lengths from the device, where their last step left
    # them. Their `tokens` are then placeholders, and their `cached` is an upper bound.
    carried: bool = False
    width: int = 1  # Each generation row has this many tokens: its last one, then any drafts.
    mode: SamplingMode | None = None  # This is set if the width is more than one.
    draft_next: bool = False  # The step ends by drafting for its sampled rows' next step.
    # These copy a KDA state from one slot to another, before and after the forward pass.
    restores: list[tuple[int, int]] = field(default_factory=list)
    saves: list[tuple[int, int]] = field(default_factory=list)
    snapshots: list[tuple[int, int, int]] = field(default_factory=list)  # See `Batch.snapshots`.
    image_rows: list[int] = field(default_factory=list)  # Their embeddings travel on the device.
    scored: list[ScoredPrompt] = field(default_factory=list)

    @property
    def rows(self) -> list[ScheduledRequest]:
        return self.contexts + self.generations

    @property
    def sampled(self) -> list[ScheduledRequest]:
        return self.rows[self.unfinished :]

    @property
    def num_tokens(self) -> int:
        return sum(len(row.tokens) for row in self.contexts) + self.width * len(self.generations)

    @property
    def num_verified(self) -> int:
        """How many of its tokens wait for acceptance before they enter the KDA states."""
        return self.width * len(self.generations) if self.width > 1 else 0

    def padded(self, generations: int) -> "SchedulerOutput":
        padding = [ScheduledRequest([0] * self.width, 0, RESERVED)] * generations
        return replace(self, generations=self.generations + padding[len(self.generations) :])


@dataclass(frozen=True)
class Drafting:
    rows: int  # A request verifies this many tokens: its last one, and its drafts.
    lookahead: int  # The drafter needs pages for this many positions past a request's length.
    requests: int  # A step with more requests has no drafts.
    threshold: float = 0  # A request backs off when its acceptance length is below this.


@dataclass(frozen=True)
class Capacity:
    """Slots and pages are numbered from 1, after the reserved ones."""

    slots: int  # It is also the most requests that run at once.
    pages: int
    max_seq_len: int
    max_num_tokens: int
    snapshots: int = 0  # These further slots hold the states of prefixes. 0 turns reuse off.
    drafting: Drafting | None = None
