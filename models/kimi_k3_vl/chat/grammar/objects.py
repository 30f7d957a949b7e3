"""The members that an object may have, and the grammar of their sequence."""

from collections.abc import Iterator
from dataclasses import dataclass

from kimi_k3_vl.chat.grammar.budget import Budget
from kimi_k3_vl.chat.grammar.cases import Case, Cases, declared_of, required_of, scalars_of
from kimi_k3_vl.chat.grammar.rules import EMPTY, MAX_COUNT, MAX_UNORDERED, Rules, times
from kimi_k3_vl.chat.grammar.schema import Schema
from kimi_k3_vl.chat.grammar.strings import Strings

_ANYTHING = Schema(True)


@dataclass
class Member:
    """One property, or a class of properties if it has no name."""

    name: str | None
    key: list[Schema]
    value: list[Schema]
    required: bool = False
    sequence: str = ""  # The caller writes this, as JSON or as an element of a call.


@dataclass
class Members:
    named: list[Member]
    others: list[Member]
    least: int
    most: int | None

    @property
    def all(self) -> list[Member]:
        return self.named + self.others


def members_of(case: Case, cases: Cases, strings: Strings, budget: Budget) -> Members:
    place = case[0] if case else _ANYTHING
    key_schemas = [keys for schema in case if (keys := schema.get("propertyNames"))]
    required = required_of(case)
    names = declared_of(case) | required
    for key_case in cases.of(key_schemas):
        names |= {text: None for kind, text in scalars_of(key_case) or () if kind == "string"}

    def value_schemas(name: str) -> Iterator[Schema]:
        for schema in case:
            budget.spend()
            if covered := name in (schema.keywords.properties or ()):
                yield schema["properties"][name]
            for pattern in schema.keywords.pattern_properties or ():
                if strings.matches(pattern, name, schema, surely=False):
                    yield schema["patternProperties"][pattern]
                    covered |= strings.matches(pattern, name, schema, surely=True)
            if not covered and (rest := schema.get("additionalProperties")):
                yield rest

    named = [
        Member(n, [place.derive({"const": n}), *key_schemas], [*value_schemas(n)], n in required)
        for n in names
    ]
    others = []
    patterns = dict.fromkeys(p for schema in case for p in schema.keywords.pattern_properties or ())
    # A key that is not named matches one pattern or none, so that one list of schemas applies.
    for pattern in (*patterns, None):
        budget.spend(len(patterns) + len(names))
        value = [rest for schema in case if (rest := _for_pattern(schema, pattern))]
        if all(schema.kinds for schema in value):
            taken, rivals = (("string", n) for n in names), (p for p in patterns if p != pattern)
            key = place.derive({"pattern": pattern}, excluded=taken, unmatched=rivals)
            others.append(Member(None, [key, *key_schemas], value))
    least = max((s.keywords.min_properties for s in case), default=0)
    most = min((n for s in case if (n := s.keywords.max_properties) is not None), default=None)
    if others and least > len(named) + 1:
        raise place.error("minProperties may be at most one more than the properties it names")
    return Members(named, others, least, most)


def _for_pattern(schema: Schema, pattern: str | None) -> Schema | None:
    if pattern is not None and pattern in (schema.keywords.pattern_properties or ()):
        return schema["patternProperties"][pattern]
    return schema.get("additionalProperties")


def in_order(rules: Rules, members: Members, separator: str, closing: str) -> str:
    """The named members in the schema's order, and then the others.

    There is a rule for each position and each count of members so far that the limits tell apart.
    """
    least, most = members.least, members.most
    if most is not None and not members.others and most >= len(members.named):
        most = None

    def grown(count: int) -> list[int]:
        if most is None:
            return [min(count + 1, max(least, 1))]
        return [count + 1] if count < most else []

    counts = [{0}]
    for member in members.named:
        rules.budget.spend(len(counts[-1]))
        skipped = set() if member.required else counts[-1]
        counts.append({more for count in counts[-1] for more in grown(count)} | skipped)
    other = rules.rule(*(member.sequence for member in members.others))
    after = {}
    for count in sorted(counts.pop()):
        options = [closing] if count >= least else []
        # A grammar cannot keep an unnamed key from repeating, so all of them count as one.
        if members.others and count + 1 >= least and grown(count):
            first = f"{separator * bool(count)} {other}"
            options.append(f"{first} {closing}")
            if (room := None if most is None else min(most - count - 1, MAX_COUNT)) != 0:
                more = rules.rule(f"{separator} {other}") + times(1, room)
                options.append(f"{first} {more} {closing}")
        after[count] = rules.rule(*options)
    for member in reversed(members.named):
        after = {
            count: rules.rule(
                *(f"{separator * bool(count)} {member.sequence} {after[n]}" for n in grown(count)),
                *([] if member.required else [after[count]]),
            )
            for count in sorted(counts.pop())
        }
    return after[0]


def in_any_order(rules: Rules, members: Members) -> str:
    """Without separators. It needs to know which members are productive, so it comes last."""
    named = [m for m in members.named if m.required or rules.is_productive(m.sequence)]
    usable = all(rules.is_productive(member.sequence) for member in named)
    if (
        members.least
        or members.most is not None
        or not (usable and 0 < len(named) <= MAX_UNORDERED)
    ):
        return in_order(rules, members, "", EMPTY)
    named.sort(key=lambda member: not member.required)
    required = sum(member.required for member in named)
    name = rules.subset([member.sequence for member in named], required, 0, len(named))
    others = [member.sequence for member in members.others if rules.is_productive(member.sequence)]
    return f"{name}::0x0 {rules.rule(*others)}*" if others else f"{name}::0x0"
