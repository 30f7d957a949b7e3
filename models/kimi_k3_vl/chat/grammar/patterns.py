"""Parses the regular expressions of JSON Schema, which are ECMAScript's."""

import re
from dataclasses import dataclass
from enum import Enum

import regex

from kimi_k3_vl.chat.grammar.budget import Budget, SchemaError
from kimi_k3_vl.chat.grammar.characters import (
    EVERYTHING,
    Characters,
    complement,
    ranges_of,
    unicode_class,
    union,
    with_other_cases,
)

MAX_LENGTH = 4096
MAX_GROUP_DEPTH = 40
MAX_UNROLLED = 2048  # A lexer state can hold a term for each position of an unrolled pattern.


class Anchor(Enum):
    START = "^"
    END = "$"


@dataclass(frozen=True)
class Group:
    options: tuple[tuple["Node", ...], ...]


@dataclass(frozen=True)
class Repeat:
    node: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Lookahead:
    group: Group
    negative: bool


Node = Characters | Anchor | Group | Repeat | Lookahead

_ANCHORS = {"^": Anchor.START, r"\A": Anchor.START} | dict.fromkeys(("$", r"\z", r"\Z"), Anchor.END)
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "v": "\v", "0": "\0"}
_SHORTHANDS = {
    "d": ("[0-9]", r"\d"),
    # Any character past ASCII counts as a letter here, since the exact set is costly to match.
    "w": ("[0-9A-Za-z_]", r"[0-9A-Za-z_\x80-\U0010ffff]"),
    "s": (r"[\t-\r\p{Zs}\u2028\u2029\ufeff]", r"[\s\x1c-\x1f]"),
}
_DOT = Characters(complement(ranges_of("\n\r\u2028\u2029")), complement(ranges_of("\n")))


def parse(pattern: str, budget: Budget) -> Group:
    if len(pattern) > MAX_LENGTH:
        raise SchemaError(f"it is longer than the limit of {MAX_LENGTH} characters")
    parser = _Parser(pattern, budget)
    group = parser.group(0, "")
    if not parser.at_end:
        raise SchemaError("a parenthesis closes no group")
    if sum(map(_unrolled_after_prefix, group.options)) > MAX_UNROLLED:
        raise SchemaError(f"its repetitions add up to more than the limit of {MAX_UNROLLED}")
    return group


class _Parser:
    """A recursive descent parser. It also takes the spellings of Python and Rust that are safe."""

    def __init__(self, text: str, budget: Budget) -> None:
        self._text, self._at, self._budget = text, 0, budget

    @property
    def at_end(self) -> bool:
        return self._at == len(self._text)

    def group(self, depth: int, flags: str) -> Group:
        if depth > MAX_GROUP_DEPTH:
            raise SchemaError(f"its groups nest past the limit of {MAX_GROUP_DEPTH} levels")
        options: list[list[Node]] = [[]]
        while not (self.at_end or self._text[self._at] == ")"):
            self._budget.spend(1)
            if self._take(r"\|"):
                options.append([])
            elif found := self._take(r"\(\?([isu]+)\)"):
                flags += found[1]
            else:
                options[-1].append(self._repeated(self._atom(depth, flags)))
        return Group(tuple(map(tuple, options)))

    def _take(self, expression: str) -> re.Match[str] | None:
        found = re.compile(expression, re.DOTALL | re.ASCII).match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found

    def _repeated(self, node: Node) -> Node:
        if found := self._take(r"([*+?])\??"):
            return Repeat(node, int(found[1] == "+"), 1 if found[1] == "?" else None)
        if found := self._take(r"\{(?=,?\d)(\d{0,18})(,?)(\d{0,18})\}\??"):
            least = int(found[1] or 0)
            most = int(found[3]) if found[3] else None if found[2] else least
            if most is not None and most < least:
                raise SchemaError(f"the bounds of {found[0]} are out of order")
            return Repeat(node, least, most)
        return node

    def _atom(self, depth: int, flags: str) -> Node:
        if found := self._take(r"[$^]|\\[AzZ]"):
            return _ANCHORS[found[0]]
        if found := self._take(r"\((?:\?(?:([=!])|([isu]*):|P?<\w+>)|(?!\?))"):
            group = self.group(depth + 1, flags + (found[2] or ""))
            if not self._take(r"\)"):
                raise SchemaError("a group is not closed")
            return Lookahead(group, found[1] == "!") if found[1] else group
        if found := self._take(r"\(\?<?.?|[*+?]|\{\d+,?\d*\}"):
            raise SchemaError(f"{found[0]:.40} is not supported there")
        if self._take(r"\."):
            return Characters(EVERYTHING, EVERYTHING) if "s" in flags else _DOT
        found = self._take(r"\[(\^?)")
        characters = self._class() if found else _as_set(self._character())
        if "i" in flags:
            characters = Characters(*map(with_other_cases, characters, (True, False)))
        return characters.inverse() if found and found[1] else characters

    def _class(self) -> Characters:
        members: set[Characters] = set()
        while not self._take(r"\]"):
            self._budget.spend(1)
            if self._take(r"\[:\^?[a-z]+:\]"):
                raise SchemaError("POSIX classes are not supported")
            first = self._character()
            if isinstance(first, str) and self._take(r"-(?!\]|\\[dDwWsSpP])"):
                if not isinstance(last := self._character(), str) or last < first:
                    raise SchemaError(f"the range {first}-{last} is out of order")
                first = Characters(*[((ord(first), ord(last)),)] * 2)
            members.add(_as_set(first))
        return Characters(*(union(r for m in members for r in m[dialect]) for dialect in (0, 1)))

    def _character(self) -> str | Characters:
        if found := self._take(r"[^\\]|\\([^0-9A-Za-z])"):
            return found[1] or found[0]
        if found := self._take(r"\\([tnrfv]|0(?!\d))"):
            return _CONTROLS[found[1]]
        if found := self._take(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"):
            return bytes.fromhex(found[1] + found[2]).decode("utf-16-be")
        if found := self._take(
            r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|[xu]\{((?:10|[0-9a-fA-F])?[0-9a-fA-F]{1,4})\})"
        ):
            return chr(int(found[1] or found[2] or found[3], 16))
        if found := self._take(r"\\([dDwWsS])|\\([pP])(\{[\w=]{1,60}\}|[A-Z])"):
            letter = found[1] or found[2]
            names = _SHORTHANDS.get(letter.lower()) or [rf"\p{found[3]}"] * 2
            try:
                characters = Characters(*map(unicode_class, names))
            except regex.error:
                raise SchemaError(f"{found[0]} is no Unicode property") from None
            return characters.inverse() if letter.isupper() else characters
        found = self._take(r"\\.")
        raise SchemaError(f"{found[0]} is not supported" if found else "it ends too early")


def _as_set(item: str | Characters) -> Characters:
    return Characters(ranges_of(item), ranges_of(item)) if isinstance(item, str) else item


def _unrolled_after_prefix(nodes: tuple[Node, ...]) -> int:
    """A repeated class at a fixed distance from the start is a counter, and costs nothing."""
    fixed, total = nodes[:1] == (Anchor.START,), 0
    for node in nodes[1:] if fixed else nodes:
        counter = isinstance(node, Repeat) and isinstance(node.node, Characters)
        total += 0 if fixed and counter else _unrolled(node, 1)
        exact = isinstance(node, Repeat) and counter and node.least == node.most
        fixed &= exact or isinstance(node, Characters | Lookahead)
    return total


def _unrolled(node: Node, copies: int) -> int:
    """How many positions the counted repetitions add."""
    match node:
        case Group(options):
            return sum(_unrolled(item, copies) for option in options for item in option)
        case Repeat(inner, least, most):
            return _unrolled(inner, copies * max(most or least, 1))
        case Lookahead(group):
            return _unrolled(group, copies)
    return copies - 1
