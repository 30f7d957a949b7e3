"""The grammar of an assistant turn, as text in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable
from typing import Any

from kimi_k3_vl.chat.grammar.schema import (
    TYPES,
    Case,
    Document,
    Inexpressible,
    Schema,
    listed_values,
    types_of,
)
from kimi_k3_vl.chat.markup import Markup, escape

TEXT = "/(?s:.*)/"

_PARAMETER_BITS = 64  # of a parametric rule
_OBJECT_KEYWORDS = {"patternProperties", "minProperties", "maxProperties", "const", "enum"}

# The compiler knows formats only inside JSON, and a string argument is bare text.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26]|0[48])00)"
_DATE = (
    "([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    f"|(0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:\/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+"
    r"(#([a-zA-Z0-9._~:\/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*)?",
}


class Rules:
    """Collects rules. Each method returns an expression that other rules may use."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._names: dict[str, str] = {}
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        # Forcing would split a tag's text in one go, and not piece by piece as in training.
        return "\n".join(('%llguidance {"no_forcing": true}', f"start: {start}", *self._lines))

    def rule(self, *alternatives: str) -> str:
        return self._define("r", " | ".join(alternatives))

    def terminal(self, *all_of: str) -> str:
        return self._define("T", " & ".join(all_of))

    def open(self, *text: str) -> str:
        return f"<[{self._markup.open}]> {self.terminal(' '.join(text))} <[{self._markup.sep}]>"

    def close(self, name: str) -> str:
        return self.rule(f"<[{self._markup.close}]> {literal(name)} <[{self._markup.sep}]>")

    def json(self, schema: dict[str, Any], whitespace: str = " ") -> str:
        """Whitespace is bounded, so that a model cannot fill its reply with it."""
        options = {"x-guidance": {"whitespace_pattern": whitespace}}
        return self.rule(f"%json {json.dumps(schema | options)}")

    def call(self, name: str, arguments: str) -> str:
        tag = self.open(literal(f'call tool="{name}" index="'), "/[1-9][0-9]{0,3}/", literal('"'))
        return self.rule(f"{tag} {arguments} {self.close('call')}")

    def json_element(self, schema: dict[str, Any]) -> str:
        """All the arguments as one JSON text, which the compiler can hold to any schema."""
        body = self.json(schema | {"type": "object"})
        return " ".join((self.open(literal('json type="object"')), body, self.close("json")))

    def typed_elements(self, schema: dict[str, Any]) -> str:
        """An element for each argument, which is how the model was trained to call."""
        document = Document(schema)
        cases = [case for case in document.cases(schema) if "object" in types_of(case)]
        if not cases or any(_OBJECT_KEYWORDS & part.keys() for case in cases for part in case):
            raise Inexpressible
        return self.rule(*(self._members(document, case) for case in cases))

    def _members(self, document: Document, case: Case) -> str:
        required = dict.fromkeys(key for part in case for key in part.get("required", ()))
        keys = required | dict.fromkeys(key for part in case for key in part.get("properties", ()))
        others = [part.get("additionalProperties", True) for part in case]
        elements = []
        for key in keys:
            parts = [p.get("properties", {}).get(key, o) for p, o in zip(case, others, strict=True)]
            if element := self._element(document, literal(escape(key)), {"allOf": parts}):
                elements.append(element)
            elif key in required:
                raise Inexpressible
        other_key = '/([^"&]|&amp;|&quot;)*/'
        if keys:
            other_key = self.terminal(other_key, f"~{_one_of(map(escape, keys))}")
        extra = self._element(document, other_key, {"allOf": others})
        return self._any_order(elements, len(required)) + (f" {extra}*" if extra else "")

    def _any_order(self, elements: list[str], num_required: int) -> str:
        """Each element at most once, and each of the first `num_required` exactly once."""
        if not 0 < len(elements) <= _PARAMETER_BITS:
            return (
                " ".join(e if n < num_required else f"{e}?" for n, e in enumerate(elements)) or '""'
            )
        name = f"p{len(self._lines)}"
        options = [f'"" %if is_ones([0:{num_required}])' if num_required else '""']
        options += [f"{e} {name}::set_bit({n}) %if bit_clear({n})" for n, e in enumerate(elements)]
        self._lines.append(f"{name}::_ : {' | '.join(options)}")
        return f"{name}::0x0"

    def _element(self, document: Document, key: str, schema: Schema) -> str | None:
        """None if no value is valid."""
        cases = [(case, types_of(case)) for case in document.cases(schema)]
        types = [name for name in TYPES if any(name in allowed for _, allowed in cases)]
        options = []
        for name in types:
            if name == "string":
                body = self.rule(*(self._string(c) for c, allowed in cases if name in allowed))
            else:
                narrowed = {"type": name} if len(types) > 1 else {}
                body = self.json(document.standalone(schema) | narrowed)
            tag = self.open(literal('argument key="'), key, literal(f'" type="{name}"'))
            options.append(f"{tag} {body} {self.close('argument')}")
        return self.rule(*options) if options else None

    def _string(self, case: Case) -> str:
        terms = []
        for part in case:
            for values in listed_values(part):
                terms.append(_one_of(value for value in values if isinstance(value, str)))
            if "minLength" in part or "maxLength" in part:
                terms.append(f"/(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/")
            if "pattern" in part:
                terms.append(_search(part["pattern"]))
            if "format" in part:
                if part["format"] not in _FORMATS:
                    raise Inexpressible
                terms.append(f"/{_FORMATS[part['format']]}/")
        return self.terminal(*terms or [TEXT])

    def _define(self, prefix: str, body: str) -> str:
        if prefix + body not in self._names:
            name = self._names[prefix + body] = f"{prefix}{len(self._lines)}"
            self._lines.append(f"{name}: {body}")
        return self._names[prefix + body]


def literal(text: str) -> str:
    return json.dumps(text)


def _one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere, while a terminal must match the whole text."""
    from llguidance import regex_to_lark

    parts = re.fullmatch(r"(\^?)((?:\\.|[^\\])*?)(\$?)", pattern, re.DOTALL)
    if parts is None:
        raise Inexpressible
    before, after = ("" if anchor else "(?s:.*)" for anchor in (parts[1], parts[3]))
    return f"/{before}(?:{regex_to_lark(parts[2], 'dw')}){after}/"
