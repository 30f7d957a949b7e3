"""Cutting a prefill's attention into passes of bounded scratch, and splits that fill the GPU."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 128  # A block takes this many queries, and as many keys at a time: see `expanded.cuh`.
_MAX_SPLITS, _MAX_WAVES = 32, 8
# These times are in units of one tile of keys.
_BLOCK_OVERHEAD, _MERGE_LAUNCH, _MERGE_A_BLOCK = 2, 1.5, 0.01


class Request(NamedTuple):
    number: int
    first_token: int
    tokens: int
    cached: int
    length: int  # This many keys are in the cache.


class Plan(NamedTuple):
    """A pass is a table of `Piece`s. The scratch must hold `key_tiles` and `blocks`."""

    passes: list[Tensor]
    key_tiles: int
    blocks: int


@functools.lru_cache(maxsize=64)  # A step's layers share one plan.
def plan_passes(
    contexts: tuple[int, ...], cached: tuple[int, ...], heads: int, span: int, sms: int,
    causal: bool = True,
) -> Plan:  # fmt: skip
    """Requests share a pass while their keys fit in `span`. A longer one has several to itself."""
    starts = itertools.accumulate(contexts, initial=0)
    lengths = (before + new * causal for before, new in zip(cached, contexts, strict=True))
    requests = list(map(Request, itertools.count(), starts, contexts, cached, lengths))
    passes, most_tiles, most_blocks = [], 0, 0
    for group in _groups(requests, _tiles(span)):
        count = _ceil_div(_tiles(group[0].length), _tiles(span))
        keys = [_ceil_div(_tiles(request.length), count) for request in group]
        splits = _splits(group, keys, heads, sms)
        for i in range(count):
            pieces = [
                (*request, TILE * tiles * i, min(TILE * tiles * (i + 1), request.length), parts)
                for request, tiles, parts in zip(group, keys, splits, strict=True)
            ]
            passes.append(torch.tensor(pieces, dtype=torch.int32, device="cpu"))
        most_tiles = max(most_tiles, sum(keys))
        most_blocks = max(most_blocks, _blocks(group, splits, heads))
    return Plan(passes, most_tiles, most_blocks)


def _groups(requests: list[Request], capacity: int) -> Iterator[list[Request]]:
    """The longest come first, so that a launch ends with its shortest blocks."""
    group: list[Request] = []
    room = capacity
    for request in sorted(requests, key=lambda request: -request.length):
        if group and _tiles(request.length) > room:
            yield group
            group, room = [], capacity
        group.append(request)
        room -= _tiles(request.length)
    yield group


def _splits(group: list[Request], keys: list[int], heads: int, sms: int) -> list[int]:
    """Into how many blocks each request's `keys` tiles are cut: the quickest by a simple model."""

    def time(splits: list[int]) -> float:
        longest = _ceil_div(keys[0], splits[0]) + _BLOCK_OVERHEAD
        whole = masked = 0.0
        for request, tiles, parts in zip(group, keys, splits, strict=True):
            items = heads * _tiles(request.tokens)
            whole += items * parts * (_ceil_div(tiles, parts) + _BLOCK_OVERHEAD)
            masked += items * min(tiles, _tiles(request.tokens) - 1) / 2
        # Equal blocks run in waves. Where the causal mask shortens some, those fill the gaps.
        in_waves = -(-whole // (longest * sms)) * longest
        shortest = max(1, keys[0] - _tiles(group[0].tokens)) / splits[0] + _BLOCK_OVERHEAD
        packed = max(longest, (whole - masked) / sms + shortest)
        merge = _MERGE_LAUNCH + _MERGE_A_BLOCK * _blocks(group, splits, heads)
        return min(in_waves, packed) + (splits[0] > 1) * merge

    sizes = {_ceil_div(keys[0], parts) for parts in range(1, _MAX_SPLITS + 1)}
    unsplit, *others = ([_ceil_div(n, size) for n in keys] for size in sorted(sizes, reverse=True))
    allowed = (splits for splits in others if _blocks(group, splits, heads) <= _MAX_WAVES * sms)
    return min([unsplit, *allowed], key=time)


def _blocks(group: list[Request], splits: list[int], heads: int) -> int:
    return heads * sum(_tiles(r.tokens) * parts for r, parts in zip(group, splits, strict=True))


def _tiles(tokens: int) -> int:
    return _ceil_div(tokens, TILE)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
