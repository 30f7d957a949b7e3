"""Lexemes for the strings that meet a case's patterns, formats and lengths."""

import functools
import random
import re
import statistics
import time
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from kimi_k3_vl.chat.grammar.budget import Budget, SchemaError
from kimi_k3_vl.chat.grammar.cases import Case, lengths_of, scalars_of
from kimi_k3_vl.chat.grammar.characters import BARE, Characters, Spelling
from kimi_k3_vl.chat.grammar.formats import FORMATS
from kimi_k3_vl.chat.grammar.patterns import Anchor, Group, Lookahead, Node, Repeat, parse
from kimi_k3_vl.chat.grammar.rules import EMPTY, MAX_COUNT, Rules, literal, one_of, times
from kimi_k3_vl.chat.grammar.schema import Schema

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_PATTERNS = 32  # This many may apply to one string.
MAX_COUNTED = 1 << 16  # A larger maxLength beside a pattern is lowered to this.

_CHUNK = 1024
_NOTHING = "/[a&&b]/"
_SURROGATE = re.compile("[\ud800-\udfff]")
_TRIAL_WALKS, _TRIAL_BYTES = 4, 32
_SLOW_SECONDS = 3e-4  # A walk goes on past _TRIAL_BYTES for as long as a byte takes this long.
_COSTLY_SECONDS = 3e-3  # A lexeme is refused if byte after byte takes this long.
_TRIAL_FUEL = 400_000  # This is a tenth of what a reply's step may use.
_MAX_ASSERTIONS = 32
_END = 256  # This is the trial vocabulary's only control token.


class Strings:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._budget = rules, rules.budget
        self._searches: dict[tuple[str, Spelling, bool], str] = {}
        self._trials: dict[str, bool] = {}
        self._matchers: dict[str, LLMatcher] = {}

    def lexeme(self, case: Case, spelling: Spelling, formats: bool = True) -> str | None:
        """An expression of Lark, with the spelling's quotes. None if no string meets the case.

        It leaves out the strings that `long_rule` gives.
        """
        least, most = lengths_of(case)
        if least > (MAX_COUNT if most is None else min(most, MAX_COUNT)):
            return None
        excluded = {text for s in case for kind, text in s.excluded if kind == "string"}
        counts = (len(s.unmatched) + bool(s.keywords.pattern or s.keywords.format) for s in case)
        if sum(counts) > MAX_PATTERNS:
            raise case[-1].error(f"a string has more than the limit of {MAX_PATTERNS} patterns")
        patterns = list(self._patterns(case, spelling, formats))
        if (scalars := scalars_of(case)) is not None:
            texts = [
                spelling.text(text)
                for kind, text in scalars
                if kind == "string" and text not in excluded and not _SURROGATE.search(text)
                if least <= len(text) <= (MAX_COUNT if most is None else most)
            ]
            if not texts:
                return None
            terms = [one_of(texts), *patterns]
        else:
            terms = patterns.copy()
            most = _CHUNK - 1 if _is_long(case) else most and min(most, max(least, MAX_COUNTED))
            if least or most is not None or all(term.startswith("~") for term in terms):
                terms.append(f"/{spelling.any}{times(least, most)}/")
            if taken := sorted(text for text in excluded if not _SURROGATE.search(text)):
                terms.append(f"~{one_of(map(spelling.text, taken))}")
        body = " & ".join(terms)
        if (patterns or (excluded and most is not None)) and not self._has_text(body, case):
            # zod pairs formats with patterns that contradict them, such as a time without a zone.
            overruled = formats and any(s.keywords.pattern and s.keywords.format for s in case)
            return self.lexeme(case, spelling, formats=False) if overruled else None
        return f"{literal(spelling.quote)} ({body}) {literal(spelling.quote)}"

    def long_rule(self, case: Case, spelling: Spelling) -> str | None:
        """A rule for the strings of a chunk or more, if only a large maxLength restricts them.

        A lexer keeps several states for each count of characters, so the parser counts the chunks.
        """
        if not _is_long(case):
            return None
        terminal, quote = self._rules.terminal, literal(spelling.quote)
        chunks, rest = divmod(min(lengths_of(case)[1] or 0, MAX_COUNT) - _CHUNK, _CHUNK)
        chunk = terminal(f"/{spelling.any}{{{_CHUNK}}}/")
        first = terminal(f"{quote} {chunk}")
        whole, last = (
            terminal(f"/{spelling.any}{times(0, n)}/ {quote}") for n in (_CHUNK - 1, rest)
        )
        return self._rules.rule(
            f"{first} {self._rules.rule(chunk)}{times(0, chunks - 1)} {whole}",
            f"{first} {self._rules.rule(chunk)}{times(chunks, chunks)} {last}",
        )

    def matches(self, pattern: str, text: str, place: Schema, surely: bool) -> bool:
        """Whether every validator, or else any, finds the pattern in the text."""
        body = self._search(pattern, BARE, surely, place)
        if body not in self._matchers:
            self._matchers[body] = _trial_matcher(body)
        matcher, tokens = self._matchers[body].deep_copy(), [*text.encode(errors="replace"), _END]
        self._budget.spend()
        found = matcher.validate_tokens(tokens) == len(tokens)
        if matcher.is_error():
            raise place.error("a pattern is too costly to match", f"{pattern:.200}")
        return found

    def _patterns(self, case: Case, spelling: Spelling, formats: bool) -> Iterator[str]:
        for schema in case:
            if (pattern := schema.keywords.pattern) is not None:
                yield self._search(pattern, spelling, True, schema)
            if formats and (pattern := FORMATS.get(schema.keywords.format or "")):
                yield self._search(f"^({pattern})$", spelling, True, schema)
            for pattern in schema.unmatched:
                yield "~" + self._search(pattern, spelling, False, schema)

    def _search(self, pattern: str, spelling: Spelling, surely: bool, place: Schema) -> str:
        if (key := (pattern, spelling, surely)) not in self._searches:
            try:
                group = parse(pattern, self._budget)
                self._searches[key] = _Search(spelling, self._budget).anywhere(group, surely)
            except SchemaError as error:
                raise place.error(
                    "a pattern cannot be enforced", f"{error}, in {pattern:.200}"
                ) from None
        self._budget.spend(len(self._searches[key]))
        return self._searches[key]

    def _has_text(self, body: str, case: Case) -> bool:
        """Walks the lexeme alone, so that one that is empty or costly is found before a reply."""
        if body not in self._trials:
            matcher, rng = _trial_matcher(body), random.Random(0)
            matcher.compute_bitmask()
            self._trials[body] = not matcher.get_error().startswith("NoExtension")
            # A pattern branches on its own characters, so half of the walks prefer those.
            own = {byte for s in case for byte in ascii(s.keywords.pattern).encode()}
            for walk in range(_TRIAL_WALKS * self._trials[body]):
                self._walk(matcher, rng, own if walk % 2 else set(), case[-1])
                matcher.reset()
        return self._trials[body]

    def _walk(
        self, matcher: "LLMatcher", rng: random.Random, preferred: set[int], place: Schema
    ) -> None:
        seconds: list[float] = []
        while len(seconds) < _TRIAL_BYTES or statistics.median(seconds[-16:]) > _SLOW_SECONDS:
            self._budget.spend()
            start = time.thread_time()
            options = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:_END].nonzero()[0]
            seconds.append(time.thread_time() - start)
            costly = len(seconds) > _TRIAL_BYTES and min(seconds[-4:]) > _COSTLY_SECONDS
            if costly or matcher.is_error():
                raise place.error("its patterns and lengths are too costly to follow together")
            if not (allowed := options.tolist()) or len(seconds) == _CHUNK:
                return
            matcher.consume_token(rng.choice(sorted(preferred.intersection(allowed)) or allowed))


class _Search:
    """Turns a pattern into an expression for the whole strings that hold a match.

    Each part is translated together with all that follows it (continuation-passing style), so a
    lookahead becomes an intersection with the rest. `surely` asks for strings that every validator
    matches. Under a negation it is false, and asks for those that any might.
    """

    def __init__(self, spelling: Spelling, budget: Budget) -> None:
        self._spelling, self._budget = spelling, budget
        self._anything = f"/{spelling.any}*/"

    def anywhere(self, group: Group, surely: bool) -> str:
        first, later = (self._then(group, self._anything, surely, at) for at in (True, False))
        options = [first] if first and first != later else []
        options += [f"{self._anything} {later}"] if later else []
        return f"({' | '.join(options) or _NOTHING})"

    def _then(self, node: Node, rest: str, surely: bool, at_start: bool | None) -> str | None:
        """None if it cannot match. `at_start` is None where the text before may be empty or not."""
        result: str | None
        match node:
            case _ if _is_plain(node):
                result = f"/{self._plain(node, surely)}/ {rest}"
            case Anchor.START:
                if at_start is None:
                    raise SchemaError("^ is supported only at the start")
                result = rest if at_start else None
            case Anchor.END:
                # Python's `$` also matches before a final newline.
                end = EMPTY if surely else one_of(["", self._spelling.text("\n")])
                result = end if rest in (self._anything, end) else f"({end} & {rest})"
            case Lookahead(group, negative):
                ahead = self._then(group, self._anything, surely != negative, at_start)
                result = f"({rest} & {'~' * negative}({ahead or _NOTHING}))"
            case Group(options):
                found = [self._sequence(option, rest, surely, at_start) for option in options]
                result = f"({' | '.join(filter(None, found))})" if any(found) else None
            case Repeat(inner, least, 1):
                options = ((inner,),) if least else ((inner,), ())
                result = self._then(Group(options), rest, surely, at_start)
            case _:
                raise SchemaError("an anchor or a lookahead inside a repetition is not supported")
        self._budget.spend(len(result or ""))
        return result

    def _sequence(
        self, nodes: tuple[Node, ...], rest: str, surely: bool, at_start: bool | None
    ) -> str | None:
        if at_start is False and nodes[:1] == (Anchor.START,):
            return None
        steps: list[tuple[Node, bool | None]] = []
        for plain, run in groupby(nodes, _is_plain):
            for node in [Group((tuple(run),))] if plain else run:
                steps.append((node, at_start))
                if at_start and not isinstance(node, Anchor | Lookahead):
                    at_start = None
        if len(steps) > _MAX_ASSERTIONS:
            raise SchemaError("it has too many anchors and lookaheads")
        result: str | None = rest
        for node, at in reversed(steps):
            result = result and self._then(node, result, surely, at)
        return result

    def _plain(self, node: Node, surely: bool) -> str:
        match node:
            case Group(options):
                joined = ("".join(self._plain(n, surely) for n in option) for option in options)
                return f"(?:{'|'.join(joined)})"
            case Repeat(inner, least, most):
                if least > MAX_COUNT or (not surely and (most or 0) > MAX_COUNT):
                    raise SchemaError(f"a repetition is past the limit of {MAX_COUNT}")
                return f"(?:{self._plain(inner, surely)}{times(least, most)})"
        assert isinstance(node, Characters)
        text = _expression(node, self._spelling, surely)
        self._budget.spend(len(text))
        return text


def _is_long(case: Case) -> bool:
    least, most = lengths_of(case)
    return (
        least < _CHUNK
        and (most or 0) > 4 * _CHUNK
        and not any(
            s.keywords.pattern
            or s.keywords.format in FORMATS
            or s.unmatched
            or s.excluded
            or s.scalars is not None
            for s in case
        )
    )


@functools.lru_cache(1024)
def _expression(characters: Characters, spelling: Spelling, surely: bool) -> str:
    return spelling.expression(characters.agreed() if surely else characters.possible())


def _is_plain(node: Node) -> bool:
    """Whether it has no anchor and no lookahead."""
    if isinstance(node, Group):
        return all(_is_plain(item) for option in node.options for item in option)
    return _is_plain(node.node) if isinstance(node, Repeat) else isinstance(node, Characters)


def _trial_matcher(body: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(step_lexer_fuel=_TRIAL_FUEL, verbose_errors=False)
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: TEXT <[{_END}]>\nTEXT: {body}'
    return LLMatcher(_trial_vocabulary(), grammar, log_level=0, limits=limits)


@functools.cache
def _trial_vocabulary() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
        encoder={bytes([byte]): byte for byte in range(_END)},
        special_tokens={"<end>": _END, "<eos>": _END + 1},
        pattern="(?s:.)",
        eos_token=_END + 1,
        slices=[],
    )
