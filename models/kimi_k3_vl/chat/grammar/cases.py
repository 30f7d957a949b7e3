"""Brings a schema into disjunctive normal form: a value is valid if it meets one case.

Where a grammar cannot follow a keyword exactly, the cases allow fewer values, and never more.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product
from typing import Any

from pydantic.alias_generators import to_snake

from kimi_k3_vl.chat.grammar.budget import MAX_CHOICES, Budget
from kimi_k3_vl.chat.grammar.schema import CONTAINERS, KINDS, NUMBERS, Scalar, Schema, kind_of

Case = tuple[Schema, ...]  # These all hold, and their applicators have been expanded.

MAX_NESTING = 100

_OPPOSITE_COUNTS = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}
_COUNT_FIELDS = {to_snake(name) for pair in _OPPOSITE_COUNTS.values() for name in pair}
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}


def kinds_of(case: Case) -> frozenset[str]:
    return KINDS.intersection(*(schema.kinds for schema in case))


def scalars_of(case: Case) -> list[Scalar] | None:
    """The scalars that `enum`, `const` and `type` leave, or None if the case lists no values."""
    lists = sorted((s.scalars for s in case if s.scalars is not None), key=len)
    if not lists:
        return None
    kinds = kinds_of(case)
    return [v for v in lists[0] if v[0] in kinds and all(v in other for other in lists[1:])]


def lengths_of(case: Case) -> tuple[int, int | None]:
    """The least and the most characters of a string."""
    least = max((s.keywords.min_length for s in case), default=0)
    return least, min((n for s in case if (n := s.keywords.max_length) is not None), default=None)


def required_of(case: Case) -> dict[str, None]:
    return dict.fromkeys(key for schema in case for key in schema.keywords.required or ())


def declared_of(case: Case) -> dict[str, None]:
    return dict.fromkeys(key for schema in case for key in schema.keywords.properties or ())


class Cases:
    """Expands `$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies, each only once."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._expanded: dict[Schema, list[Case]] = {}
        self._negated: dict[Schema, Schema] = {}
        self._open: set[Schema] = set()

    def of(self, schemas: Sequence[Schema]) -> list[Case]:
        """The cases of a value that meets all these schemas."""
        cases: list[Case] = [()]
        for schema in schemas:
            cases = self._both(cases, self._expand(schema), schema)
        return cases

    def _expand(self, schema: Schema) -> list[Case]:
        if schema in self._expanded:
            return self._expanded[schema]
        if schema in self._open:
            raise schema.error("the schema refers to itself without end, so it is unsatisfiable")
        if len(self._open) == MAX_NESTING:
            raise schema.error(f"references and unions nest past the limit of {MAX_NESTING} levels")
        self._open.add(schema)
        cases: list[Case] = [(schema,) if schema.restricts else ()] if schema.kinds else []
        for options in self._unions(schema) if cases else ():
            cases = self._both(cases, options, schema)
        self._open.remove(schema)
        self._expanded[schema] = cases
        return cases

    def _unions(self, schema: Schema) -> Iterator[list[Case]]:
        """A value must meet one case of each."""
        keywords, derive = schema.keywords, schema.derive
        if keywords.ref is not None:
            yield self._expand(schema.target)
        yield from map(self._expand, schema.each("allOf"))
        if keywords.any_of is not None:
            yield self._any(schema.each("anyOf"), schema)
        if keywords.one_of is not None:
            yield self._one(schema.each("oneOf"), schema)
        if other := schema.get("not"):
            yield self._expand(self._negate(other))
        if (test := schema.get("if")) and (schema.get("then") or schema.get("else")):
            passed = {"allOf": [test, schema.get("then") or True]}
            failed = {"allOf": [self._negate(test), schema.get("else") or True]}
            yield self._any([derive(passed), derive(failed)], schema)
        for name in ("dependencies", "dependentRequired", "dependentSchemas"):
            for key, needs in schema[name].value.items() if schema.get(name) else ():
                needs = {"required": needs} if isinstance(needs, list) else schema[name][key]
                present = {"type": "object", "required": [key], "allOf": [needs]}
                yield self._any([derive({"properties": {key: False}}), derive(present)], schema)
        if keywords.enum is not None and schema.values is not keywords.enum:
            yield self._expand(derive({"enum": keywords.enum}))
        if schema.values is not None and schema.kinds & CONTAINERS:
            exact = [_exactly(value) for value in schema.values if kind_of(value) in CONTAINERS]
            scalar = {"type": ["string", "number", "boolean", "null"]}
            yield self._any(map(derive, [scalar, *exact]), schema)

    def _both(self, left: list[Case], right: list[Case], place: Schema) -> list[Case]:
        cases: dict[Case, None] = {}
        for one, other in product(left, right):
            self._budget.spend()
            if kinds_of(case := tuple(dict.fromkeys(one + other))):
                cases[case] = None
                _check_count(len(cases), place)
        return list(cases)

    def _any(self, branches: Iterable[Schema], place: Schema) -> list[Case]:
        cases: dict[Case, None] = {}
        for branch in branches:
            self._budget.spend()
            cases.update(dict.fromkeys(self._expand(branch)))
            _check_count(len(cases), place)
        return list(cases)

    def _one(self, branches: list[Schema], place: Schema) -> list[Case]:
        """Each branch, without the values that might meet another too."""
        cases, groups = self._any(branches, place), list(map(self._expand, branches))
        if self._are_tagged(groups, None):
            return cases
        for key in declared_of(cases[0]):
            if self._are_tagged(groups, key):
                # pydantic leaves a tag with a default optional, though only it tells models apart.
                tagged = place.derive({"type": "object", "required": [key]})
                return self._both(cases, [(tagged,)], place)
        cases = []
        for index, group in enumerate(groups):
            for case in group:
                apart = [case]
                for number, others in enumerate(groups):
                    if number != index and not all(self._are_disjoint(case, o) for o in others):
                        unlike = self._unlike(case, branches[number], others)
                        apart = self._both(apart, unlike, place)
                _check_count(len(cases := cases + apart), place)
        return cases

    def _are_tagged(self, groups: list[list[Case]], key: str | None) -> bool:
        """Whether the groups list different values for this property, or for themselves."""
        owners: dict[Scalar, int] = {}
        for index, group in enumerate(groups):
            for case in group:
                tags = _finite(case if key is None else self._property(case, key))
                if tags is None or any(owners.setdefault(tag, index) != index for tag in tags):
                    return False
        return True

    def _are_disjoint(self, one: Case, other: Case, depth: int = 2) -> bool:
        """True only if no value meets both."""
        self._budget.spend()
        kinds = kinds_of(both := one + other)
        if not kinds or _finite(both) == []:
            return True
        return (kinds == {"object"} and depth > 0) and any(
            self._are_disjoint(self._property(one, key), self._property(other, key), depth - 1)
            for key in required_of(both)
        )

    def _property(self, case: Case, key: str) -> Case:
        """Some schemas that a property must meet. It expands no union, so it cannot recurse."""
        found: dict[Schema, None] = {}
        pending = [member for schema in case if (member := _member(schema, key))]
        while pending:
            self._budget.spend()
            if (schema := pending.pop()) not in found:
                found[schema] = None
                if schema.kinds:
                    pending += schema.each("allOf")
                    pending += [] if schema.keywords.ref is None else [schema.target]
        return tuple(found)

    def _unlike(self, case: Case, branch: Schema, others: list[Case]) -> list[Case]:
        """Values that fail `branch`, also by having a key of `case` that the branch forbids."""
        keys = [
            branch.derive({"type": "object", "required": [key]})
            for key in declared_of(case)
            if not any(kinds_of(self._property(other, key)) for other in others)
        ]
        return self._any([self._negate(branch), *keys], branch)

    def _negate(self, schema: Schema) -> Schema:
        if schema not in self._negated:
            self._negated[schema] = schema.derive({"anyOf": list(_violations(schema))})
        return self._negated[schema]


def _violations(schema: Schema) -> Iterator[Any]:
    """Schemas whose values each break one keyword of this one."""
    keywords = schema.keywords
    if not schema.kinds:
        yield True
        return
    types = set(keywords.type or KINDS)
    others = KINDS - NUMBERS - types | (set() if types & {"number", "integer"} else {"number"})
    yield {"type": sorted(others)}
    if schema.values is not None:
        unlisted = KINDS - NUMBERS - (schema.kinds & CONTAINERS) | {"number"}
        yield schema.derive({"type": sorted(unlisted)}, excluded=schema.scalars or ())
    for name, opposite in _OPPOSITE_BOUNDS.items():
        if (bound := schema.get(name)) and not isinstance(bound.value, bool):
            yield {"type": "number", opposite: bound.value}
    counts = keywords.model_dump(by_alias=True, include=_COUNT_FIELDS)
    for kind, (least, most) in _OPPOSITE_COUNTS.items():
        if counts[least]:
            yield {"type": kind, most: counts[least] - 1}
        if counts[most] is not None:
            yield {"type": kind, least: counts[most] + 1}
    if keywords.pattern is not None:
        yield schema.derive({"type": "string"}, unmatched=[keywords.pattern])
    if (items := schema.get("items")) and not (keywords.prefix_items or _is_list(items)):
        yield {"type": "array", "minItems": 1, "prefixItems": [{"not": items}]}
    for key in keywords.required or ():
        yield {"type": "object", "properties": {key: False}}
    for key in keywords.properties or ():
        wrong = {key: {"not": schema["properties"][key]}}
        yield {"type": "object", "required": [key], "properties": wrong}
    for part in chain(schema.each("allOf"), [] if keywords.ref is None else [schema.target]):
        yield {"not": part}
    for name in ("anyOf", "oneOf"):
        if schema.get(name):
            yield {"allOf": [{"not": branch} for branch in schema.each(name)]}
    if inner := schema.get("not"):
        yield inner


def _is_list(schema: Schema) -> bool:
    return isinstance(schema.value, list)


def _member(schema: Schema, key: str) -> Schema | None:
    """The subschema of a property, as far as it can be told without matching patterns."""
    if key in (schema.keywords.properties or ()):
        return schema["properties"][key]
    return None if schema.keywords.pattern_properties else schema.get("additionalProperties")


def _finite(case: Case) -> list[Scalar] | None:
    """All the values that the case might allow, if it lists them and all are scalars."""
    return None if kinds_of(case) & CONTAINERS else scalars_of(case)


def _exactly(value: Any) -> dict[str, Any]:
    """A schema that spells out one object or array."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    members = {key: {"const": item} for key, item in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": members, **closed}


def _check_count(count: int, place: Schema) -> None:
    if count > MAX_CHOICES:
        raise place.error(f"its unions give more than the limit of {MAX_CHOICES} choices")
