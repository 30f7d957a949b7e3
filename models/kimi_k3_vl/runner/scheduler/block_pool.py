"""Numbered pages or states, which can be found by their content until they are needed again."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A free entry keeps its key. Those without one are taken first, then the longest unused."""

    def __init__(self, entries: Iterable[int]) -> None:
        self.free = OrderedDict.fromkeys(entries)
        self.by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._users: Counter[int] = Counter()

    def take(self) -> int:
        """An entry to overwrite."""
        entry = next(iter(self.free))
        self.evict(self._keys.get(entry))
        return self.share(entry)

    def share(self, entry: int) -> int:
        self.free.pop(entry, None)
        self._users[entry] += 1
        return entry

    def release(self, entry: int) -> None:
        self._users[entry] -= 1
        if not self._users[entry]:
            self.free[entry] = None
            self.free.move_to_end(entry, last=entry in self._keys)

    def cache(self, entry: int, key: bytes) -> None:
        """Of two equal entries the newer is kept, since the older would be the first to go."""
        self.evict(key)
        self.by_key[key], self._keys[entry] = entry, key

    def evict(self, key: bytes | None) -> None:
        if key in self.by_key:
            entry = self.by_key.pop(key)
            del self._keys[entry]
            if entry in self.free:
                self.free.move_to_end(entry, last=False)
