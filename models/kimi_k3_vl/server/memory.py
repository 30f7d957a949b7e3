"""Budgets for the host memory that requests make the server hold."""

import threading
from typing import Self

from kimi_k3_vl.server.errors import ApiError

_SMALL_BYTES = 1 << 20
_LARGE_SHARE = 0.75  # The rest is kept for small requests, so that large ones cannot shut them out.


class MemoryBudget:
    def __init__(self, mebibytes: int, flag: str) -> None:
        self.size, self.flag, self.used = mebibytes << 20, flag, 0
        self.lock = threading.Lock()


class Lease:
    """One request's share of a budget. Any thread may add to it."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.size, self._budget, self._open = 0, budget, True

    def take(self, size: int) -> None:
        """Call it before the memory is allocated. Raises an ApiError if there is no room."""
        budget = self._budget
        with budget.lock:
            if not self._open:  # The request has ended, and left a thread at work.
                raise ApiError(499, "the request has ended")
            total = self.size + size
            room = budget.size if total <= _SMALL_BYTES else budget.size * _LARGE_SHARE
            if total > room:
                message = f"the request needs more memory than {budget.flag} allows"
                raise ApiError(413, message, code="request_too_large")
            if budget.used + size > room:
                message = f"other requests hold the memory of {budget.flag}; try again later"
                raise ApiError(429, message, code="memory_full")
            self.size, budget.used = total, budget.used + size

    def release(self) -> None:
        with self._budget.lock:
            self._budget.used -= self.size
            self.size, self._open = 0, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
