"""Numbered pages or states, which can be found by their content until they are needed again."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

_REMEMBERED = 4  # The keys of this many times the pool's entries are remembered after eviction.


class BlockPool:
    """A free entry keeps its key. `take` prefers an entry without a key, then a demoted one, and
    then the least recently used."""

    def __init__(self, entries: Iterable[int]) -> None:
        self.free = OrderedDict.fromkeys(entries)
        self.by_key: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}
        self.evicted: OrderedDict[bytes, None] = OrderedDict()  # This ghost list explains misses.
        self._blank, self._demoted = self.free.copy(), OrderedDict[int, None]()
        self._users: Counter[int] = Counter()
        self._size = len(self.free)

    def next_victim(self) -> int:
        return next(iter(self._blank or self._demoted or self.free))

    def take(self) -> int:
        """An entry to overwrite."""
        entry = self.next_victim()
        if key := self.key_of.get(entry):
            self.evict(key)
            self.evicted[key] = None
            if len(self.evicted) > _REMEMBERED * self._size:
                self.evicted.popitem(last=False)
        return self.share(entry)

    def share(self, entry: int) -> int:
        for entries in (self.free, self._blank, self._demoted):
            entries.pop(entry, None)
        self._users[entry] += 1
        return entry

    def release(self, entry: int) -> None:
        self._users[entry] -= 1
        if not self._users[entry]:
            self.free[entry] = None
            if entry not in self.key_of:
                self._make_blank(entry)

    def cache(self, entry: int, key: bytes) -> None:
        """Of two equal entries the newer is kept, since the older would be the first to go."""
        self.evict(key)
        self.evicted.pop(key, None)
        self.by_key[key], self.key_of[entry] = entry, key

    def demote(self, key: bytes) -> None:
        """The entry can still be found, but goes before any that has not been demoted."""
        if (entry := self.by_key.get(key)) in self.free:
            assert entry is not None
            self._demoted[entry] = None

    def evict(self, key: bytes | None) -> None:
        if key in self.by_key:
            entry = self.by_key.pop(key)
            del self.key_of[entry]
            if entry in self.free:
                self._demoted.pop(entry, None)
                self._make_blank(entry)

    def _make_blank(self, entry: int) -> None:
        self._blank[entry] = None
        self._blank.move_to_end(entry, last=False)
