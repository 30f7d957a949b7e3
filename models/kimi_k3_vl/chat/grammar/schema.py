"""A JSON Schema as a graph of subschemas, each checked when it is first used."""

import reprlib
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urldefrag, urljoin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    ValidationError,
)
from pydantic.alias_generators import to_camel

from kimi_k3_vl.chat.grammar.budget import SchemaError
from kimi_k3_vl.chat.markup import type_name

# JSON Schema's "number" is split in two, so that every value has exactly one kind.
NUMBERS = frozenset({"integer", "fraction"})
CONTAINERS = frozenset({"object", "array"})
KINDS = frozenset({"string", "boolean", "null", *NUMBERS, *CONTAINERS})

Scalar = tuple[str, Any]  # The kind stands beside the value, since Python has True equal to 1.

_Type = Literal["string", "number", "integer", "boolean", "null", "object", "array"]
_Types = Annotated[list[_Type], BeforeValidator(lambda t: [t] if isinstance(t, str) else t)]
_Number = StrictInt | StrictFloat
_Count = Annotated[int, Field(ge=0)]
_Subschema = Any


class Keywords(BaseModel):
    """The keywords that restrict a value, in drafts 4 to 2020-12. Any other is an annotation."""

    model_config = ConfigDict(alias_generator=to_camel)

    type: _Types | None = None
    enum: list[Any] | None = None
    const: Any = None

    minimum: _Number | None = None
    maximum: _Number | None = None
    exclusive_minimum: _Number | StrictBool | None = None
    exclusive_maximum: _Number | StrictBool | None = None
    multiple_of: Annotated[_Number, Field(gt=0)] | None = None

    min_length: _Count = 0
    max_length: _Count | None = None
    pattern: str | None = None
    format: str | None = None

    prefix_items: list[_Subschema] | None = None
    items: _Subschema = None
    additional_items: _Subschema = None
    min_items: _Count = 0
    max_items: _Count | None = None
    unique_items: bool = False

    properties: dict[str, _Subschema] | None = None
    pattern_properties: dict[str, _Subschema] | None = None
    additional_properties: _Subschema = None
    property_names: _Subschema = None
    required: list[str] | None = None
    min_properties: _Count = 0
    max_properties: _Count | None = None

    ref: str | None = Field(None, alias="$ref")
    all_of: list[_Subschema] | None = None
    any_of: list[_Subschema] | None = None
    one_of: list[_Subschema] | None = None
    dependencies: dict[str, _Subschema] | None = None
    dependent_required: dict[str, list[str]] | None = None
    dependent_schemas: dict[str, _Subschema] | None = None


_APPLICATORS = {"ref", "all_of", "any_of", "one_of"}
_APPLICATORS |= {"dependencies", "dependent_required", "dependent_schemas"}
_UNSUPPORTED = (
    "contains", "unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"
)  # fmt: skip


class Schema:
    """A place in a client's document, or a schema that was derived from the one at that place.

    Each exists once, so that it can be a key by identity.
    """

    def __init__(self, value: Any, parent: "Schema | None" = None, step: str | None = None) -> None:
        self.value, self._parent, self._step = value, parent, step
        self._root: Schema = parent._root if parent else self
        self._children: dict[str | int, Schema] = {}
        # Only negation sets these two, which no keyword can express.
        self.excluded: frozenset[Scalar] = frozenset()
        self.unmatched: tuple[str, ...] = ()

    def __getitem__(self, key: str | int) -> "Schema":
        if key not in self._children:
            value = self.value[key]
            step = None if self._is_derived else str(key)
            self._children[key] = value if isinstance(value, Schema) else Schema(value, self, step)
        return self._children[key]

    def get(self, key: str) -> "Schema | None":
        return None if self.value is True or self.value.get(key) is None else self[key]

    def each(self, key: str) -> list["Schema"]:
        """The subschemas in a keyword's list."""
        return [self[key][index] for index in range(len(self[key].value))] if self.get(key) else []

    def derive(
        self, value: Any, excluded: Iterable[Scalar] = (), unmatched: Iterable[str] = ()
    ) -> "Schema":
        """A new schema whose errors name this one's place. `value` may hold `Schema` objects."""
        derived = Schema(value, self)
        derived.excluded, derived.unmatched = frozenset(excluded), tuple(unmatched)
        return derived

    def error(self, cause: str, detail: str = "") -> SchemaError:
        steps, place = [], self
        while place._parent:
            steps += [] if place._step is None else [place._step]
            place = place._parent
        pointer = "/".join(step.replace("~", "~0").replace("/", "~1")[:80] for step in steps[::-1])
        return SchemaError(cause, detail, f"#{'/' * bool(steps)}{pointer}")

    @cached_property
    def keywords(self) -> Keywords:
        if isinstance(self.value, bool):
            return Keywords.model_validate({} if self.value else {"type": []})
        if not isinstance(self.value, dict):
            raise self.error("a schema must be an object, true or false")
        for name in _UNSUPPORTED:
            if name in self.value:
                raise self.error(f"{name} is not supported")
        try:
            return Keywords.model_validate(self.value)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
            detail = f"it has {reprlib.repr(first['input'])}. {first['msg']}"
            raise self.error(f"{first['loc'][0]} is malformed", detail) from None

    @cached_property
    def restricts(self) -> bool:
        """Whether it says anything of a value beyond what its subschemas in place say."""
        return bool(
            self.keywords.model_fields_set - _APPLICATORS or self.excluded or self.unmatched
        )

    @cached_property
    def kinds(self) -> frozenset[str]:
        kinds = KINDS
        if (types := self.keywords.type) is not None:
            kinds &= set(types) | (NUMBERS if "number" in types else set())
        return kinds if self.values is None else kinds & set(map(kind_of, self.values))

    @cached_property
    def values(self) -> list[Any] | None:
        """Those of `enum` or `const`. If it has both, `Cases` adds a schema for the other."""
        keywords = self.keywords
        return [keywords.const] if "const" in keywords.model_fields_set else keywords.enum

    @cached_property
    def scalars(self) -> dict[Scalar, None] | None:
        """Those of `values` that are neither objects nor arrays, as an ordered set."""
        if self.values is None:
            return None
        return dict.fromkeys((k, v) for v in self.values if (k := kind_of(v)) not in CONTAINERS)

    @cached_property
    def target(self) -> "Schema":
        """What `$ref` refers to. Only the document itself is searched."""
        reference = self.keywords.ref or ""
        address, _, fragment = reference.partition("#")
        try:
            uri = urljoin(self._base, address)
            if fragment and not fragment.startswith("/"):
                return self._root._names[f"{uri}#{fragment}"]
            place = self._root if uri == self._root._base else self._root._names[uri]
            for step in unquote(fragment).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                place = place[int(step) if isinstance(place.value, list) else step]
            return place
        except (LookupError, TypeError, ValueError):
            raise self.error("$ref leads to nothing in this schema", f"{reference:.200}") from None

    @cached_property
    def _is_derived(self) -> bool:
        return self._parent is not None and self._step is None

    @cached_property
    def _base(self) -> str:
        """The URI that references are relative to. An `$id` need not be a well-formed one."""
        outer = self._parent._base if self._parent else ""
        name = self.value.get("$id") if isinstance(self.value, dict) else None
        try:
            return urldefrag(urljoin(outer, name)).url if isinstance(name, str) else outer
        except ValueError:
            return outer

    @cached_property
    def _names(self) -> dict[str, "Schema"]:
        """The subschemas that have an `$id` or an anchor, by URI."""
        names: dict[str, Schema] = {}
        pending = [self]
        while pending:
            place = pending.pop()
            value = place.value if isinstance(place.value, dict) else dict(enumerate(place.value))
            pending += (place[key] for key in value if isinstance(value[key], dict | list))
            for key in ("$id", "$anchor"):
                if isinstance(name := value.get(key), str):
                    anchor = name if key == "$anchor" else name.partition("#")[2]
                    names.setdefault(f"{place._base}#{anchor}" if anchor else place._base, place)
        return names


def kind_of(value: Any) -> str:
    if (name := type_name(value)) != "number":
        return name
    return "fraction" if value % 1 else "integer"
