"""The search for one token tile's tilings, by coordinate descent on whole graphs.

Launches overlap, so a tiling that is faster alone can slow its neighbours. Each candidate is
therefore timed inside the steps that it is meant for.
"""

import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from kimi_k3_vl.bench.sites import record_sites
from kimi_k3_vl.config.thresholds import MAX_SMALL_TOKENS, TOKEN_TILES, token_tile
from kimi_k3_vl.config.tilings import AT_ONCE, Tiling, Tilings
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.ops.comm.lamport import example_outbox
from kimi_k3_vl.ops.core.check import checked_call
from kimi_k3_vl.ops.gemm.gemv import gemv

Step = Callable[[], Any]
Change = dict[str, int]

_NOISE = 0.002  # A candidate must save this share of the steps' time to replace a tiling.
_MIN_SPLIT_COLUMNS = 256


@dataclass(frozen=True)
class Sweep:
    """It edits `tilings`, which the steps read at every call."""

    tilings: Tilings
    tile: int
    steps: Sequence[Step]
    timer: Callable[[Step], float]
    multiprocessors: int

    def run(self, sites: Collection[str]) -> Iterator[tuple[str, float]]:
        """Yields each site that the steps call in this tile, with the share of time it saved."""
        for step in self.steps:
            recorded = record_sites(self.tilings, step)
        for site, (call, *_) in recorded.items():
            if site in sites and token_tile(len(call.arguments["x"])) == self.tile:
                left = 1.0
                for changes in self.rounds(site, call.arguments["x"].shape[-1]):
                    left *= self._choose(site, call.arguments, changes)
                yield site, 1 - left

    def rounds(self, site: str, columns: int) -> Iterator[list[Change]]:
        """Each round changes a few fields of the best tiling so far."""
        smaller = TOKEN_TILES[max(0, TOKEN_TILES.index(self.tile) - 1)]
        yield [self.tilings.sites[site][smaller].model_dump()]
        # Fewer blocks than SMs can give a block whole 128-byte lines, or leave room for clusters.
        sixteenths = (14, 16) if self.tile == MAX_SMALL_TOKENS else (14, 15, 16)
        splits = [n for n in (1, 2, 4, 8) if n == 1 or columns >= n * _MIN_SPLIT_COLUMNS]
        grids = [
            {"blocks": self.multiprocessors * share // 16, "splits": count}
            for share, count in product(sixteenths, splits)
        ]
        yield grids
        # Clusters of blocks that each take a whole SM need some SMs to spare, so a large pipeline
        # may only win together with another grid.
        if self.tile > MAX_SMALL_TOKENS and self.tilings.get(site, self.tile).pipeline_kib != 200:
            yield [grid | {"pipeline_kib": 200} for grid in grids]
        # Two pipelines of 108 KiB share an SM, so that one fills while the other's kernel runs.
        yield [{"pipeline_kib": size} for size in (64, 108, 150, 200)]
        yield [{"l2_kib": size} for size in (0, 64, 160, 320)]
        yield [{"pace": pace} for pace in (8, 16, 24, 48)]
        early = [AT_ONCE] if site in self.tilings.early_sites else []
        yield [{"release_percent": percent} for percent in (*early, 0, 60, 90)]

    def _choose(self, site: str, arguments: dict[str, Any], changes: list[Change]) -> float:
        """Keeps the fastest candidate, and returns its time as a share of the present tiling's."""
        present = self.tilings.sites[site][self.tile]
        candidates = [present.model_copy(update=change) for change in changes]
        candidates = [each for each in candidates if each != present and _passes(arguments, each)]
        if not candidates:
            return 1.0
        before = self._time(site, present)
        times = [self._time(site, each) for each in candidates]
        best = candidates[times.index(min(times))]
        # The least of several noisy times flatters its candidate, so a winner is timed again.
        if min(times) < before * (1 - _NOISE):
            before = min(before, self._time(site, present))
            if (ratio := self._time(site, best) / before) < 1 - _NOISE:
                return ratio
        self.tilings.set(site, self.tile, present)
        return 1.0

    def _time(self, site: str, tiling: Tiling) -> float:
        self.tilings.set(site, self.tile, tiling)
        return statistics.geometric_mean(map(self.timer, self.steps))


def _passes(arguments: dict[str, Any], tiling: Tiling) -> bool:
    """Whether the kernel takes this tiling. A result that differs from the reference raises."""
    if outbox := arguments["outbox"]:  # The step's own exchange must stay empty.
        like = outbox.rows[0][: len(arguments["x"])]
        outbox = example_outbox(like, len(outbox.rows), outbox.width, outbox.scatter)
    try:
        checked_call(gemv, (), arguments | {"tiling": tiling, "outbox": outbox})
    except ConfigError:
        return False
    except AssertionError as error:
        raise AssertionError(f"{error}, with {tiling}") from None
    return True
