"""One step's work as values on the host: what the scheduler decides and every rank runs."""

from dataclasses import dataclass, field, replace

from kimi_k3_vl.batch import ImageRows
from kimi_k3_vl.deployment import TOKENS_PER_PAGE

RESERVED = 0  # the slot and the page that belong to padding rows, and never to a request


@dataclass(frozen=True)
class Row:
    tokens: list[int]  # the new ones
    cached: int
    slot: int
    pages: list[int]

    @property
    def end(self) -> int:
        return self.cached + len(self.tokens)


@dataclass(frozen=True)
class Plan:
    contexts: list[Row]
    generations: list[Row]
    images: ImageRows | None = None  # on the CPU
    # For each of the first generation rows, the row of the last step that sampled its token.
    sources: list[int] = field(default_factory=list)
    # Copies from one KDA slot to another, before and after the forward pass.
    restores: list[tuple[int, int]] = field(default_factory=list)
    saves: list[tuple[int, int]] = field(default_factory=list)

    @property
    def rows(self) -> list[Row]:
        return self.contexts + self.generations

    def padded(self, generations: int) -> "Plan":
        padding = [Row([0], 0, RESERVED, [RESERVED])] * (generations - len(self.generations))
        return replace(self, generations=self.generations + padding)


@dataclass(frozen=True)
class Limits:
    """Slots and pages are numbered from 1, after the reserved ones."""

    slots: int  # also the most requests in a step
    pages: int
    max_seq_len: int
    max_num_tokens: int
    snapshots: int = 0  # further slots, which hold the states of prefixes; 0 turns reuse off


def pages_for(tokens: int) -> int:
    return -(-tokens // TOKENS_PER_PAGE)
