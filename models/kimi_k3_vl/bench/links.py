"""The latency and bandwidth of a cluster's links, for `kimi-k3 check --cluster`."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from kimi_k3_vl.distributed.backends.mpi import MpiRanks
from kimi_k3_vl.distributed.exchange import OneShot, TwoShot
from kimi_k3_vl.distributed.link_check import LinkCheck, Trial
from kimi_k3_vl.runner.executor.graphs import CAPTURE_MODE

# Steps of these many tokens are tried. Decode steps also go through an exchange in peer memory.
_DECODE_STEPS: dict[int, type[OneShot | TwoShot]] = {1: OneShot, 8: OneShot, 64: TwoShot}
_PROMPT_TOKENS = 1024


@dataclass(frozen=True)
class LinkResult:
    name: str
    nbytes: int
    faults: list[str]
    seconds: float = 0  # A transfer takes this long on the slowest rank.
    slowest: str = ""  # For a send, this names the slowest pair of ranks.


class LinkBench:
    """Every process constructs this, and goes through all of its results."""

    def __init__(self, ranks: MpiRanks) -> None:
        self._ranks, self._check = ranks, LinkCheck(ranks)
        # Ranks that share a device take turns on it, so long runs there would show nothing more.
        self._own_gpus = all(
            ranks.allgather(ranks.device.type == "cuda" and ranks.ranks_per_device == 1)
        )

    def results(self, width: int, most_tokens: int) -> Iterator[LinkResult]:
        """Checks and then times each transfer, for steps of up to `most_tokens` rows of `width`."""
        check, peer_memory = self._check, any(self._ranks.allgather(self._ranks.peer_memory))
        most = most_tokens if self._own_gpus else min(most_tokens, max(_DECODE_STEPS))
        sizes = sorted({min(n, most) for n in (*_DECODE_STEPS, _PROMPT_TOKENS, most)})
        yield from self._worst(check.pair_sends(min(most, _PROMPT_TOKENS), width))
        for tokens in sizes:
            yield from map(self._result, check.collectives(tokens, width))
            if peer_memory and (kind := _DECODE_STEPS.get(tokens)):
                yield self._result(check.exchange(kind, tokens, width))
            yield from map(self._result, check.stage_sends(tokens, width))

    def _worst(self, trials: Iterable[Trial]) -> Iterator[LinkResult]:
        results = list(map(self._result, trials))
        if faults := [fault for result in results for fault in result.faults]:
            yield LinkResult(results[0].name, results[0].nbytes, faults)
        elif results:
            yield max(results, key=lambda result: result.seconds)

    def _result(self, trial: Trial) -> LinkResult:
        if faults := self._check.faults(trial):
            return LinkResult(trial.name, trial.nbytes, faults)
        seconds = self._seconds(trial)
        pair = f"{trial.peers} to {self._check.name}" if trial.is_send else ""
        slowest = max(self._ranks.allgather((seconds, pair) if trial.expected else (0.0, "")))
        return LinkResult(trial.name, trial.nbytes, [], *slowest)

    def _seconds(self, trial: Trial) -> float:
        """Transfers run back to back. Those that a decode step replays are in a CUDA graph."""
        # The count is even, so that double buffering also alternates from one replay to the next.
        repeats = (100 if trial.nbytes < 1 << 22 else 10) if self._own_gpus else 2

        def repeat() -> None:
            for _ in range(repeats):
                trial.run()

        work = repeat
        with self._check.watch(trial):
            if self._ranks.graph_safe and trial.expected and not trial.is_send:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, capture_error_mode=CAPTURE_MODE):
                    repeat()
                work = graph.replay
                work()  # A graph's first launch also uploads it.
        self._ranks.allgather(None)
        with self._check.watch(trial):
            start = time.perf_counter()
            work()
            if self._ranks.device.type == "cuda":
                torch.cuda.synchronize()
            return (time.perf_counter() - start) / repeats
