"""A context-free grammar, written as text in llguidance's dialect of Lark."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from kimi_k3_vl.chat.grammar.budget import MAX_PRODUCTIONS, Budget, SchemaError

EMPTY = '""'
MAX_COUNT = 1 << 30  # A larger bound on a repetition is lowered to this, which no reply reaches.
MAX_UNORDERED = 64  # A parametric rule has this many bits.

_RULE = re.compile(r"\br\d+")


class Rules:
    """Collects rules and terminals, and gives equal ones the same name.

    A rule is productive if it derives some finite text. Alternatives that need any other rule are
    left out of the grammar, so a reply can never reach a dead end.
    """

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._names: dict[str | tuple[str, ...], str] = {}
        self._lines: list[str] = []
        self._alternatives: dict[str, Sequence[str]] = {}
        self._productions = 0
        self._productive: set[str] = set()
        self._waiting: defaultdict[str, list[tuple[str, set[str]]]] = defaultdict(list)

    def grammar(self, start: str) -> str:
        lines = [
            f"{name}: {' | '.join(filter(self.is_productive, alternatives))}"
            for name, alternatives in self._alternatives.items()
            if name in self._productive
        ]
        # Forcing would split a tag's text in one go, and not piece by piece as in training.
        return "\n".join(
            ('%llguidance {"no_forcing": true}', f"start: {start}", *lines, *self._lines)
        )

    def terminal(self, *options: str) -> str:
        """A lexeme that matches any of these regular expressions of Lark."""
        body = " | ".join(dict.fromkeys(options))
        if body not in self._names:
            self.budget.spend(len(body))
            name = f"T{len(self._lines)}"
            self._names[body] = self._names[name] = name
            self._lines.append(f"{name}: {body}")
        return self._names[body]

    def rule(self, *alternatives: str) -> str:
        """An alternative is a sequence of names, and must have no literal text."""
        if alternatives not in self._names:
            self._names[alternatives] = self.declare()
            self.define(self._names[alternatives], alternatives)
        return self._names[alternatives]

    def declare(self) -> str:
        """A name for a rule that is defined later, so that it may be recursive."""
        name = f"r{len(self._alternatives)}"
        self._alternatives[name] = ()
        return name

    def define(self, name: str, alternatives: Sequence[str]) -> None:
        self._count(alternatives)
        self._alternatives[name] = alternatives
        ready = []
        for alternative in alternatives:
            missing = set(_RULE.findall(alternative)) - self._productive
            for needed in missing:
                self._waiting[needed].append((name, missing))
            ready += [] if missing else [name]
        while ready:
            self._productive.add(done := ready.pop())
            for user, missing in self._waiting.pop(done, ()):
                missing.remove(done)
                ready += [] if missing else [user]

    def subset(self, items: Sequence[str], required: int, least: int, most: int) -> str:
        """From `least` to `most` different items in any order, including the first `required`.

        The rule's parameter has a bit for each item that was written. All must be productive.
        """
        name = f"p{len(self._lines)}"
        enough = f"bit_count_ge(_, {least})"
        options = [f"{EMPTY} %if " + (f"is_ones([0:{required}])" if required else enough)]
        for bit, item in enumerate(items):
            allowed = f"and(bit_clear({bit}), bit_count_lt(_, {most}))"
            options.append(f"{item} {name}::set_bit({bit}) %if {allowed}")
        self._count(options)
        self._lines.append(f"{name}::_ : {' | '.join(options)}")
        return name

    def is_productive(self, alternative: str) -> bool:
        return self._productive.issuperset(_RULE.findall(alternative))

    def obstacles(self, name: str) -> tuple[list[str], bool]:
        """A path of unproductive rules from this one, and whether it ends in a cycle."""
        path = {name: None}
        while alternatives := self._alternatives[name]:
            name = next(n for n in _RULE.findall(alternatives[0]) if n not in self._productive)
            if name in path:
                return list(path), True
            path[name] = None
        return list(path), False

    def _count(self, alternatives: Sequence[str]) -> None:
        self._productions += len(alternatives)
        if self._productions > MAX_PRODUCTIONS:
            raise SchemaError(
                f"the request's grammar has more than the limit of {MAX_PRODUCTIONS} productions"
            )
        self.budget.spend(sum(map(len, alternatives)))


def literal(text: str) -> str:
    return json.dumps(text)


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def times(least: int, most: int | None) -> str:
    """The suffix that repeats a rule or a regular expression."""
    if most is None:
        return {0: "*", 1: "+"}.get(least, f"{{{least},}}")
    return f"{{{least},{min(most, MAX_COUNT)}}}"
