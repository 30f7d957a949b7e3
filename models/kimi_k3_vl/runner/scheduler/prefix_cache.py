"""Prefix reuse for a hybrid model: a hit needs the MLA pages and a snapshot of the KDA state.

A conversation needs its two latest snapshots: at its last prompt's end, and at its last reply's.
Earlier ones are superseded, and are evicted first, unless several prompts branch from them.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import takewhile

from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE
from kimi_k3_vl.runner.request import Request
from kimi_k3_vl.runner.scheduler.block_pool import BlockPool
from kimi_k3_vl.runner.scheduler.output import Capacity
from kimi_k3_vl.runner.scheduler.running import RunningRequest

MISS_CAUSES = ("new_prompt", "pages_evicted", "snapshot_evicted", "no_snapshot")
_SHARED_HITS = 2  # A snapshot that this many requests have resumed from is a branch point.


@dataclass(frozen=True)
class Match:
    """`keys` are those of the prompt's whole pages. The last token is left out, to give logits."""

    keys: list[bytes] = field(default_factory=list)
    known: int = 0  # This many leading pages are cached.
    usable: int = 0  # The last of this many has a snapshot too.


class PrefixCache:
    def __init__(self, capacity: Capacity) -> None:
        first = 1 + capacity.slots
        self.pages = BlockPool(range(1, 1 + capacity.pages))
        self.snapshots = BlockPool(range(first, first + capacity.snapshots))
        self.enabled = capacity.snapshots > 0
        self.misses = dict.fromkeys(MISS_CAUSES, 0)
        self._hits: Counter[int] = Counter()

    def match(self, request: Request) -> Match:
        if not self.enabled:
            return Match()
        keys = request.page_keys(len(request.tokens) - 1)
        known = usable = len(list(takewhile(self.pages.by_key.__contains__, keys)))
        if request.params.prompt_logprobs is not None:
            # Rows whose logprobs are still missing must be computed.
            usable = min(usable, len(request.prompt_logprobs) // TOKENS_PER_PAGE)
        while usable and keys[usable - 1] not in self.snapshots.by_key:
            usable -= 1
        return Match(keys, known, usable)

    def take_page(self) -> int:
        """A snapshot is of no use without the page that it ends, so it goes with it."""
        self.snapshots.evict(self.pages.key_of.get(self.pages.next_victim()))
        return self.pages.take()

    def resume(self, seq: RunningRequest, match: Match) -> int:
        """The snapshot to restore. Those before it in the same conversation are superseded."""
        *earlier, seq.resumed_from = match.keys[: match.usable]
        for key in filter(self.snapshots.by_key.__contains__, earlier):
            self._supersede(key)
        snapshot = self.snapshots.by_key[seq.resumed_from]
        self._hits[snapshot] += 1
        self.snapshots.release(self.snapshots.share(snapshot))  # It is now the most recently used.
        return snapshot

    def count_miss(self, match: Match) -> None:
        """A prompt that merely extends a cached one is no miss."""
        keys, known, usable = match.keys, match.known, match.usable
        if known < len(keys) and keys[known] in self.pages.evicted:
            self.misses["pages_evicted"] += 1
        elif any(key in self.snapshots.evicted for key in keys[usable:known]):
            self.misses["snapshot_evicted"] += 1
        elif usable < known:
            self.misses["no_snapshot"] += 1
        elif keys and not usable:
            self.misses["new_prompt"] += 1

    def offer(
        self, seq: RunningRequest, before: int, length: int, snapshots: dict[int | None, int]
    ) -> None:
        """Caches the pages that a step filled, and its snapshots that fell at a page's end."""
        first = before // TOKENS_PER_PAGE
        if not self.enabled or length // TOKENS_PER_PAGE == first:
            return
        keys = seq.request.page_keys(length)
        for index in range(first, len(keys)):
            self.pages.cache(seq.pages[index], keys[index])
        for planned, snapshot in snapshots.items():
            if (at := planned or length) % TOKENS_PER_PAGE == 0:
                self._keep(seq, at, snapshot, keys[at // TOKENS_PER_PAGE - 1])

    def _keep(self, seq: RunningRequest, length: int, snapshot: int, key: bytes) -> None:
        if seq.rolling in self.snapshots.by_key and not self._hits_of(seq.rolling):
            self.snapshots.evict(seq.rolling)
        hits = _SHARED_HITS if length in seq.branches else self._hits_of(key)
        self.snapshots.cache(snapshot, key)
        self._hits[snapshot] = hits
        seq.rolling = None if length in seq.checkpoints else key
        if length in seq.checkpoints and seq.resumed_from:
            self._supersede(seq.resumed_from)

    def _supersede(self, key: bytes) -> None:
        if self._hits_of(key) < _SHARED_HITS:
            self.snapshots.demote(key)

    def _hits_of(self, key: bytes | None) -> int:
        return self._hits[self.snapshots.by_key[key]] if key in self.snapshots.by_key else 0
