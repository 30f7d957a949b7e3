"""One step's work as values on the host: what the scheduler decides and every rank runs."""

import enum
from dataclasses import dataclass, field, replace

from kimi_k3_vl.batch import ImageRows

RESERVED = 0  # the slot and the page that belong to padding rows, and never to a request


class SamplingMode(enum.Enum):
    """How a cycle chooses the token after each of its rows."""

    GREEDY = "greedy"  # from each rank's best logit
    SAMPLED = "sampled"  # from gathered logits, still within one graph
    GUIDED = "guided"  # likewise, once the host has seen the drafts and adjusted the logits


@dataclass(frozen=True)
class ScheduledRequest:
    tokens: list[int]  # the new ones; in a cycle, the anchor and a place for each draft
    cached: int  # of a row with a source, as if the last step had accepted all its drafts
    slot: int
    pages: list[int]

    @property
    def end(self) -> int:
        return self.cached + len(self.tokens)


@dataclass(frozen=True)
class SchedulerOutput:
    contexts: list[ScheduledRequest]
    generations: list[ScheduledRequest]
    images: ImageRows | None = None  # on the CPU
    # For each of the first generation rows, the row of the last step that sampled its token.
    sources: list[int] = field(default_factory=list)
    # Copies from one KDA slot to another, before and after the forward pass.
    restores: list[tuple[int, int]] = field(default_factory=list)
    saves: list[tuple[int, int]] = field(default_factory=list)
    width: int = 1  # tokens in each generation row
    cycle: SamplingMode | None = None  # set if that is more than one
    draws: list[list[float]] = field(default_factory=list)  # a sampled cycle's, for each row

    @property
    def rows(self) -> list[ScheduledRequest]:
        return self.contexts + self.generations

    def padded(self, generations: int) -> "SchedulerOutput":
        padding = [ScheduledRequest([0] * self.width, 0, RESERVED, [RESERVED])] * generations
        return replace(self, generations=self.generations + padding[len(self.generations) :])


@dataclass(frozen=True)
class Drafting:
    rows: int  # of a request in a cycle: its anchor and its drafts
    lookahead: int  # the positions, from the anchor's on, that a cycle needs pages for
    requests: int  # the most in a cycle
    threshold: float = 0  # the acceptance length below which a request rests


@dataclass(frozen=True)
class Capacity:
    """Slots and pages are numbered from 1, after the reserved ones."""

    slots: int  # also the most requests in a step
    pages: int
    max_seq_len: int
    max_num_tokens: int
    snapshots: int = 0  # further slots, which hold the states of prefixes; 0 turns reuse off
    drafting: Drafting | None = None
