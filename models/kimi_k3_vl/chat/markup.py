"""The tags of K3's chat format, and the typed elements that carry a call's arguments."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.errors import RequestError

_ATTRIBUTE = re.compile(r'\s([^\s="]+)="([^"]*)"')
_SPACE = re.compile(r"[ \t\n\r]*")


@dataclass(frozen=True)
class Markup:
    """A tokenizer's ids for the control tokens that make tags."""

    open: int
    close: int
    sep: int
    end_of_msg: int

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Markup":
        return cls(*(control_id(tokenizer, name) for name in cls.__dataclass_fields__))


def control_id(tokenizer: Tokenizer, name: str) -> int:
    if (token := tokenizer.control_ids.get(f"<|{name}|>")) is None:
        raise RequestError(f"the checkpoint's tokenizer_config.json has no <|{name}|>", "messages")
    return token


def escape(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def read_tag(text: str) -> tuple[str, dict[str, str]]:
    """The name and attributes in the text between a tag's two control tokens."""
    attributes = {
        key: value.replace("&quot;", '"').replace("&amp;", "&")
        for key, value in _ATTRIBUTE.findall(text)
    }
    return "".join(text.split(maxsplit=1)[:1]), attributes


def type_name(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", type(None): "null", dict: "object", list: "array"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), "number")


def is_json(text: str) -> bool:
    try:
        _STRICT.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


class Argument(NamedTuple):
    key: str
    type: str
    body: str


def split_arguments(arguments: str) -> list[Argument] | None:
    """A call's elements, in the client's order and spelling. None if it is no JSON object."""
    try:
        if arguments and not isinstance(_LENIENT.decode(arguments), dict):
            return None
        return list(_members(arguments))
    except (ValueError, RecursionError):
        return None


def _members(text: str) -> Iterator[Argument]:
    """`text` is empty or a valid object, so each token is known to follow the last."""

    def skip(position: int) -> int:
        space = _SPACE.match(text, position)
        return space.end() if space else position

    position = skip(skip(0) + 1)
    while text.startswith('"', position):
        key, end = _LENIENT.raw_decode(text, position)
        start = skip(skip(end) + 1)
        value, end = _LENIENT.raw_decode(text, start)
        yield Argument(key, type_name(value), value if isinstance(value, str) else text[start:end])
        position = skip(skip(end) + 1)


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


# Numbers keep their spelling, so their values are not needed, and `int` refuses very long ones.
_STRICT = json.JSONDecoder(parse_int=float, parse_constant=_no_constant)
_LENIENT = json.JSONDecoder(parse_int=float, parse_constant=_no_constant, strict=False)
