"""Sets of characters, and how a string's characters are spelled in a reply."""

import functools
import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import regex

from kimi_k3_vl.chat.markup import escape

Ranges = tuple[tuple[int, int], ...]  # These are sorted, disjoint and inclusive code points.


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    edges = [-1, *(edge for pair in ranges for edge in pair), sys.maxunicode + 1]
    return tuple((a + 1, b - 1) for a, b in zip(edges[::2], edges[1::2], strict=True) if b - a > 1)


def intersection(one: Ranges, other: Ranges) -> Ranges:
    return complement(union(complement(one) + complement(other)))


def ranges_of(text: str) -> Ranges:
    return union((ord(character), ord(character)) for character in text)


@functools.lru_cache(256)
def unicode_class(expression: str) -> Ranges:
    """The code points that a class such as `\\p{L}` matches."""
    found = regex.finditer(f"{expression}+", _all_characters(), concurrent=True)
    return tuple((match.start(), match.end() - 1) for match in found)


def with_other_cases(ranges: Ranges, ascii_only: bool) -> Ranges:
    letters = "[A-Za-z]" if ascii_only else r"\p{Changes_When_Casemapped}"
    folds = {
        chr(point).upper().casefold()[0]
        for first, last in intersection(ranges, unicode_class(letters))
        for point in range(first, last + 1)
    }
    variants = _case_variants(letters)
    return union([*ranges, *((point, point) for fold in folds for point in variants[fold])])


@functools.cache
def _case_variants(letters: str) -> dict[str, list[int]]:
    variants = defaultdict(list)
    for first, last in unicode_class(letters):
        for point in range(first, last + 1):
            variants[chr(point).upper().casefold()[0]].append(point)
    return variants


@functools.cache
def _all_characters() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


class Characters(NamedTuple):
    """What one character of a pattern matches. The validators of the two languages disagree."""

    javascript: Ranges
    python: Ranges

    def inverse(self) -> "Characters":
        return Characters(*map(complement, self))

    def agreed(self) -> Ranges:
        return intersection(*self)

    def possible(self) -> Ranges:
        return union(self.javascript + self.python)


EVERYTHING = complement(())


class Spelling:
    """Gives each string exactly one text, so that unequal texts are unequal strings."""

    def __init__(self, escapes: dict[str, str], quote: str = "") -> None:
        self.quote = quote
        self._escapes = str.maketrans(escapes)
        self._plain = complement(union([*ranges_of("".join(escapes)), (0xD800, 0xDFFF)]))
        self.any = self.expression(EVERYTHING)

    def text(self, string: str) -> str:
        return string.translate(self._escapes)

    def expression(self, ranges: Ranges) -> str:
        """A regular expression for one character of the set."""
        endings = defaultdict[str, str](str)
        for first, last in intersection(ranges, ((0, 127),)):
            for text in filter(None, map(self._escapes.get, range(first, last + 1))):
                endings[text[:-1]] += text[-1]
        options = [_class(plain)] if (plain := intersection(ranges, self._plain)) else []
        for start, ends in endings.items():
            options.append("".join(map(_point, map(ord, start))) + _class(ranges_of(ends)))
        return options[0] if plain and not endings else f"(?:{'|'.join(options) or '[a&&b]'})"


def _class(ranges: Ranges) -> str:
    spans = (_point(a) if a == b else f"{_point(a)}-{_point(b)}" for a, b in ranges)
    return f"[{''.join(spans)}]"


def _point(point: int) -> str:
    return chr(point) if point < 128 and chr(point).isalnum() else f"\\x{{{point:x}}}"


BARE = Spelling({})  # A string argument is the text of its element.
ATTRIBUTE = Spelling({character: escape(character) for character in '&"'}, '"')
JSON = Spelling({c: json.dumps(c)[1:-1] for c in ('"', "\\", *map(chr, range(32)))}, '"')
