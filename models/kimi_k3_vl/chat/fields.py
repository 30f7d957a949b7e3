"""Typed access to a request's JSON, with errors that give a field's whole path."""

import json
import reprlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from kimi_k3_vl.errors import RequestError

MAX_DEPTH = 100  # levels of JSON; the grammar library's reader stops at 128
MAX_VALUES = 50_000

_T = TypeVar("_T")
_KINDS = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


@dataclass(frozen=True)
class Field:
    """A value and where it was found. A null is the same as a missing field."""

    value: Any
    path: str = ""

    def __getitem__(self, key: str) -> "Field":
        value = None if self.value is None else self.required(dict).get(key)
        return Field(value, f"{self.path}.{key}" if self.path else key)

    def __iter__(self) -> Iterator["Field"]:
        items = self.optional(list) or ()
        if len(items) > MAX_VALUES:
            raise self.refusal(f"it has more than the limit of {MAX_VALUES} items")
        return (Field(item, f"{self.path}[{index}]") for index, item in enumerate(items))

    def error(self, rule: str) -> RequestError:
        found = "missing" if self.value is None else reprlib.repr(self.value)
        return RequestError(f"{self.path} is {found}; {rule}", self.path)

    def refusal(self, problem: str) -> RequestError:
        """An error that does not quote the value."""
        return RequestError(f"{self.path}: {problem}", self.path)

    def required(self, kind: type[_T]) -> _T:
        if not isinstance(self.value, kind):
            raise self.error(f"it must be {_KINDS[kind]}")
        return self.value

    def optional(self, kind: type[_T]) -> _T | None:
        return None if self.value is None else self.required(kind)

    def choice(self, allowed: Collection[str]) -> str:
        if not isinstance(self.value, str) or self.value not in allowed:
            raise self.error(f"it must be {' or '.join(map(repr, allowed))}")
        return self.value

    def bounded(self) -> "Field":
        """Refuse free-form JSON that is too deep or too large for the code that walks it."""
        level, count = [self.value], 0
        for _ in range(MAX_DEPTH + 1):
            nodes = [node for node in level if isinstance(node, dict | list)]
            if not nodes:
                break
            if (count := count + sum(map(len, nodes))) > MAX_VALUES:
                raise self.refusal(f"it holds more than the limit of {MAX_VALUES} values")
            level = [v for n in nodes for v in (n.values() if isinstance(n, dict) else n)]
        else:
            raise self.refusal(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
        try:
            json.dumps(self.value, allow_nan=False, sort_keys=True)
        except (TypeError, ValueError) as error:
            raise self.refusal(f"it is not JSON: {error}") from None
        return self
