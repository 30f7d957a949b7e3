"""Thread pools for the work on requests, one for each kind and size of job (bulkheads).

A thread cannot be preempted, so a job may only ever wait for jobs of its own kind and size.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

Kind = Literal["text", "images", "schemas", "replies"]

# These are the largest sizes of a small job and of a medium one.
_SIZES: dict[Kind, tuple[int, int]] = {
    "text": (128 << 10, 4 << 20),  # bytes of a body and its images
    "images": (1 << 20, 32 << 20),  # pixels
    "schemas": (2 << 10, 64 << 10),  # characters
    "replies": (1 << 14, 1 << 18),  # tokens and their alternatives
}
_THREADS = (4, 2, 1)  # Large jobs run one at a time, which bounds their working memory.

_T = TypeVar("_T")


class Pools:
    def __init__(self) -> None:
        self._pools = {
            kind: [ThreadPoolExecutor(threads, kind) for threads in _THREADS] for kind in _SIZES
        }

    async def run(self, kind: Kind, size: int, job: Callable[[], _T]) -> _T:
        """A job that has not started is dropped if its caller is cancelled."""
        pool = self._pools[kind][bisect_left(_SIZES[kind], size)]
        return await asyncio.get_running_loop().run_in_executor(pool, job)

    def close(self) -> None:
        for pools in self._pools.values():
            for pool in pools:
                pool.shutdown(wait=False, cancel_futures=True)
