"""The grammar of the JSON values that meet a schema."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from kimi_k3_vl.chat.grammar.budget import MAX_CHOICES
from kimi_k3_vl.chat.grammar.cases import Case, Cases, kinds_of, scalars_of
from kimi_k3_vl.chat.grammar.characters import JSON, Spelling
from kimi_k3_vl.chat.grammar.numbers import Numbers, Range
from kimi_k3_vl.chat.grammar.objects import Members, in_order, members_of
from kimi_k3_vl.chat.grammar.rules import MAX_COUNT, MAX_UNORDERED, Rules, one_of, times
from kimi_k3_vl.chat.grammar.schema import CONTAINERS, KINDS, NUMBERS, Scalar, Schema
from kimi_k3_vl.chat.grammar.strings import Strings

_CONSTANTS: list[Scalar] = [("null", None), ("boolean", True), ("boolean", False)]


@dataclass(eq=False)
class Container:
    """The objects or the arrays of one case."""

    rule: str
    place: Schema | None
    choices: int = 1  # The parser may have to weigh this many continuations at once.
    # The key None stands for every property or index that is not listed.
    inner: dict[str | int | None, set["Container"]] = field(
        default_factory=lambda: defaultdict(set)
    )


class Values:
    """Containers are defined from a work list, so that no schema's depth can overflow the stack."""

    def __init__(self, rules: Rules, whitespace: str = " ?") -> None:
        """Whitespace is bounded, so that a model cannot fill its reply with it."""
        self._rules, self._numbers = rules, Numbers(rules)
        self.cases, self.strings = Cases(rules.budget), Strings(rules)
        self._marks = {mark: rules.terminal(f"/\\{mark}{whitespace}/") for mark in "{["}
        self._marks |= {mark: rules.terminal(f"/{whitespace}\\{mark}/") for mark in "}]"}
        self._marks |= {mark: rules.terminal(f"/{whitespace}{mark}{whitespace}/") for mark in ",:"}
        self._scalars: dict[tuple[Case, frozenset[str], Spelling], list[str]] = {}
        self._containers: dict[tuple[Case, str], Container] = {}
        self._pending: list[tuple[Case, str]] = []
        self._places: dict[str, Schema] = {}
        self._checked: set[frozenset[Container]] = set()

    def document(self, schema: Schema) -> str:
        """A rule for the whole schema. Raises a SchemaError if no value can be written."""
        top: set[Container] = set()
        rule = self._rules.rule(self.value([schema], top))
        self.finish(top)
        self.require(rule, schema)
        return rule

    def value(
        self,
        schemas: Sequence[Schema],
        containers: set[Container],
        kinds: frozenset[str] = KINDS,
        spelling: Spelling = JSON,
    ) -> str:
        """A name for the values that meet all the schemas. Adds to `containers` those they open."""
        cases = self.cases.of(schemas)
        scalars = [terminal for case in cases for terminal in self._scalar(case, kinds, spelling)]
        options = [self._rules.terminal(*scalars)] if scalars else []
        for case in cases:
            if "string" in kinds_of(case) & kinds and (
                rule := self.strings.long_rule(case, spelling)
            ):
                options.append(rule)
            for kind in sorted(kinds_of(case) & kinds & CONTAINERS):
                if (case, kind) not in self._containers:
                    self._containers[case, kind] = self.container(case)
                    self._pending.append((case, kind))
                containers.add(self._containers[case, kind])
                options.append(self._containers[case, kind].rule)
        if not options:
            return self._unsatisfiable(schemas)
        return options[0] if len(options) == 1 else self._rules.rule(*options)

    def container(self, case: Case) -> Container:
        container = Container(self._rules.declare(), case[0] if case else None)
        if container.place:
            self._places[container.rule] = container.place
        return container

    def finish(self, top: set[Container]) -> None:
        """Defines the containers that have been used, after which productivity is known."""
        while self._pending:
            case, kind = self._pending.pop()
            container = self._containers[case, kind]
            build = self._object if kind == "object" else self._array
            self._rules.define(container.rule, build(case, container))
        self._check_choices(top)

    def require(self, rule: str, schema: Schema) -> None:
        if not self._rules.is_productive(rule):
            path, endless = self._rules.obstacles(rule)
            place = next(
                (self._places[name] for name in path[::-1] if name in self._places), schema
            )
            cause = "it always holds itself" if endless else "no value meets all its keywords"
            raise place.error(f"the schema is unsatisfiable: {cause}")

    def _unsatisfiable(self, schemas: Sequence[Schema]) -> str:
        rule = self._rules.declare()
        if schemas:
            self._places[rule] = schemas[0]
        return rule

    def _scalar(self, case: Case, kinds: frozenset[str], spelling: Spelling) -> list[str]:
        """Terminals for the case's strings, numbers, booleans and null."""
        self._rules.budget.spend()
        kinds &= kinds_of(case) - CONTAINERS
        if (key := (case, kinds, spelling)) in self._scalars:
            return self._scalars[key]
        listed, numbers = scalars_of(case), Range(case)
        excluded = frozenset().union(*(schema.excluded for schema in case))
        texts = [
            json.dumps(value)
            for kind, value in (_CONSTANTS if listed is None else listed)
            if kind in kinds - {"string"} and (kind, value) not in excluded
            if kind not in NUMBERS or value in numbers
        ]
        options = [one_of(texts)] if texts else []
        if listed is None and "integer" in kinds:
            holes = [value for kind, value in excluded if kind in NUMBERS]
            options += self._numbers.within(numbers, "fraction" not in kinds, holes)
        if "string" in kinds and (lexeme := self.strings.lexeme(case, spelling)):
            options.append(lexeme)
        self._scalars[key] = list(map(self._rules.terminal, options))
        return self._scalars[key]

    def members(
        self,
        case: Case,
        container: Container,
        write: Callable[[Sequence[Schema], Sequence[Schema], set[Container]], str],
    ) -> Members:
        """`write` gives a sequence for one member, from the schemas of its key and its value."""
        members = members_of(case, self.cases, self.strings, self._rules.budget)
        for member in members.all:
            member.sequence = write(member.key, member.value, container.inner[member.name])
        container.choices += sum(not member.required for member in members.all)
        return members

    def _object(self, case: Case, container: Container) -> list[str]:
        def write(key: Sequence[Schema], value: Sequence[Schema], inner: set[Container]) -> str:
            name = self.value(key, set(), frozenset({"string"}))
            return f"{name} {self._marks[':']} {self.value(value, inner)}"

        members = self.members(case, container, write)
        body = in_order(self._rules, members, self._marks[","], self._marks["}"])
        return [f"{self._marks['{']} {body}"]

    def _array(self, case: Case, container: Container) -> list[str]:
        opening, comma, closing = (self._marks[mark] for mark in "[,]")
        least = max((s.keywords.min_items for s in case), default=0)
        most = min((n for s in case if (n := s.keywords.max_items) is not None), default=None)
        if least > (MAX_COUNT if most is None else min(most, MAX_COUNT)):
            return []
        layouts = list(map(_layout, case))
        listed = max((len(first) for first, _ in layouts), default=0)

        def schemas(index: int) -> list[Schema]:
            found = (first[index] if index < len(first) else rest for first, rest in layouts)
            return [schema for schema in found if schema]

        def item(index: int) -> str:
            return self.value(schemas(index), container.inner[index if index < listed else None])

        empty = [] if least else [f"{opening} {closing}"]
        if most == 0:
            return empty
        if most != 1 and (place := next((s for s in case if s.keywords.unique_items), None)):
            items = None if listed else self._enumerate(schemas(0), place)
            if items is None:
                raise place.error(
                    f"uniqueItems is supported only for items of an enum of up to {MAX_UNORDERED}"
                )
            container.choices += len(items)
            if len(items) < max(least, 1):
                return empty
            rest = [f"{comma} {terminal}" for terminal in items]
            name = self._rules.subset(rest, 0, least, min(most or len(items), len(items)))
            starts = (f"{first} {name}::{1 << bit:#x}" for bit, first in enumerate(items))
            return [*empty, *(f"{opening} {start} {closing}" for start in starts)]
        # Each rule is what may follow `count` items, and they are built from the last to the first.
        count = min(max(listed, 1), most or MAX_COUNT)
        options = []
        if most is None or count < most:
            repeat = times(max(least - count, 1), most and most - count)
            options.append(f"{self._rules.rule(f'{comma} {item(count)}')}{repeat} {closing}")
        while True:
            after = self._rules.rule(*options, *([closing] if count >= least else []))
            if (count := count - 1) == 0:
                return [f"{opening} {item(0)} {after}", *empty]
            options = [f"{comma} {item(count)} {after}"]

    def _enumerate(self, schemas: list[Schema], place: Schema) -> list[str] | None:
        """A terminal for each value, if they are few."""
        terminals = {}
        for case in self.cases.of(schemas):
            kinds, listed = kinds_of(case), scalars_of(case)
            if kinds & CONTAINERS or (listed is None and kinds - {"boolean", "null"}):
                return None
            for kind, value in _CONSTANTS if listed is None else listed:
                if found := self._scalar((*case, place.derive({"const": value})), KINDS, JSON):
                    terminals[kind, value] = self._rules.terminal(*found)
                if len(terminals) > MAX_UNORDERED:
                    return None
        return list(terminals.values())

    def _check_choices(self, top: set[Container]) -> None:
        """Bounds the parser's rows, by a subset construction over the containers open at once."""
        pending = [frozenset(top)]
        while pending:
            self._rules.budget.spend()
            if (group := pending.pop()) in self._checked:
                continue
            self._checked.add(group)
            if sum(container.choices for container in group) > MAX_CHOICES:
                raise next(c.place for c in group if c.place).error(
                    f"its optional properties and unions give more than the limit of "
                    f"{MAX_CHOICES} choices at once"
                )
            pending += self._inner_groups(group)

    def _inner_groups(self, group: frozenset[Container]) -> Iterable[frozenset[Container]]:
        by_key = defaultdict[str | int | None, set[Container]](set)
        for key, inner in chain.from_iterable(container.inner.items() for container in group):
            self._rules.budget.spend()
            by_key[key] |= inner
        others = by_key[None] if len(group) > 1 else set()
        for inner in by_key.values():
            self._rules.budget.spend(len(others))
            yield frozenset(inner | others)


def _layout(schema: Schema) -> tuple[list[Schema], Schema | None]:
    """The schemas of an array's first items and of the rest. Draft 7 has other names for both."""
    if isinstance(schema.keywords.items, list):
        return schema.each("items"), schema.get("additionalItems")
    return schema.each("prefixItems"), schema.get("items")
