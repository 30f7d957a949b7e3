"""What the grammar of a call needs to know about a JSON Schema: its cases, keys and types."""

from collections.abc import Callable
from itertools import product
from typing import Any
from urllib.parse import unquote

from kimi_k3_vl.chat.markup import type_name

TYPES = ("string", "number", "boolean", "null", "object", "array")

Schema = dict[str, Any] | bool
Case = list[dict[str, Any]]  # schemas that all hold, read without their $ref, allOf and anyOf

_MAX_CASES = 64
_MAX_STEPS = 20_000
_MAX_NESTING = 32
_FORMATS = "date-time time date duration email hostname ipv4 ipv6 uuid uri".split()  # noqa: SIM905
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


class Inexpressible(Exception):
    """The schema is beyond what typed elements can be held to."""


def for_compiler(schema: Any) -> Any:
    """Without the formats that are only notes, or a client's own settings for the compiler."""

    def keep(node: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in node.items()
            if key != "x-guidance" and (key != "format" or value in _FORMATS)
        }

    return _rewrite(schema, keep)


def measure(schema: Any) -> tuple[int, int]:
    """How many properties it names, and a bound on how deep its references can lead.

    A chain of references follows each at most once, from no deeper than its deepest use.
    """
    properties, scoped = 0, False
    uses: list[tuple[str, int]] = []
    pending = [(schema, 1)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, dict):
            keys = [node.get(key) for key in ("properties", "patternProperties", "required")]
            properties += max((len(k) for k in keys if isinstance(k, dict | list)), default=0)
            if isinstance(reference := node.get("$ref"), str):
                uses.append((reference, depth))
            # Under an id of its own, the same reference may lead somewhere else.
            scoped |= depth > 1 and any(isinstance(node.get(key), str) for key in ("$id", "id"))
            node = list(node.values())
        if isinstance(node, list):
            pending += ((child, depth + 1) for child in node)
    return properties, sum(depth for _, depth in (uses if scoped else dict(sorted(uses)).items()))


def types_of(case: Case) -> list[str]:
    """The element types that a value may have."""
    allowed = set(TYPES)
    for part in case:
        if "type" in part:
            names = [part["type"]] if isinstance(part["type"], str) else part["type"]
            allowed &= {"number" if name == "integer" else name for name in names}
        for values in listed_values(part):
            allowed &= set(map(type_name, values))
    return [name for name in TYPES if name in allowed]


def listed_values(part: dict[str, Any]) -> list[list[Any]]:
    """The lists that a value must be in."""
    return [
        [part[key]] if key == "const" else part[key] for key in ("const", "enum") if key in part
    ]


class Document:
    """A whole schema, against which the references in its parts resolve."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root
        self._steps = 0

    def cases(self, schema: Schema, depth: int = 0) -> list[Case]:
        """A value is valid if it meets one case.

        `oneOf` counts as `anyOf`: the compiler refuses one whose branches could overlap.
        """
        if isinstance(schema, bool):
            return [[]] if schema else []
        self._steps += 1
        if depth > _MAX_NESTING or self._steps > _MAX_STEPS:
            raise Inexpressible
        groups = [[self._resolve(schema["$ref"])]] if "$ref" in schema else []
        groups += [[part] for part in schema.get("allOf", ())]
        groups += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        cases = [[schema]]
        for group in groups:
            options = [case for option in group for case in self.cases(option, depth + 1)]
            if len(cases) * len(options) > _MAX_CASES:
                raise Inexpressible
            cases = [left + right for left, right in product(cases, options)]
        return cases

    def standalone(self, schema: Schema) -> dict[str, Any]:
        """A part of the document, with copies of just the parts that it refers to."""
        references: list[str] = []
        numbers: dict[str, int] = {}

        def relink(node: dict[str, Any]) -> dict[str, Any]:
            node = {k: v for k, v in node.items() if k not in ("$defs", "definitions", "$id")}
            if isinstance(reference := node.get("$ref"), str):
                if reference not in numbers:
                    numbers[reference] = len(references)
                    references.append(reference)
                node["$ref"] = f"#/$defs/{numbers[reference]}"
            self._steps += 1
            if self._steps > _MAX_STEPS:
                raise Inexpressible
            return node

        top = _rewrite(schema, relink)
        # The list grows while it is read, until no part refers to a new one.
        parts = {str(n): _rewrite(self._resolve(ref), relink) for n, ref in enumerate(references)}
        return {"allOf": [top], "$defs": parts}

    def _resolve(self, reference: str) -> Schema:
        anchor, *steps = unquote(reference).split("/")
        if anchor != "#":
            raise Inexpressible
        node: Any = self.root
        try:
            for step in steps:
                step = step.replace("~1", "/").replace("~0", "~")
                node = node[int(step) if isinstance(node, list) else step]
        except (LookupError, TypeError, ValueError):
            raise Inexpressible from None
        return node


def _rewrite(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Apply `change` to each subschema. Property names and literal values are not keywords."""
    if isinstance(schema, list):
        return [_rewrite(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in change(schema).items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: _rewrite(item, change) for name, item in value.items()}
        elif key in ("const", "enum"):
            result[key] = value
        elif key not in ("default", "examples"):
            result[key] = _rewrite(value, change)
    return result
