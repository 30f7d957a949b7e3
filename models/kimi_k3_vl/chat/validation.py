"""What the request models share: pydantic's settings, limits on JSON, and the form of a refusal."""

import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    create_model,
    model_validator,
)

from kimi_k3_vl.errors import RequestError

MAX_DEPTH = 100  # Code that recurses over JSON stays well within Python's stack.
MAX_VALUES = 50_000  # This bounds each list of a request, and each tool or schema.
MAX_DOCUMENT_VALUES = 1 << 22  # A batch of prompts can hold this many token ids.
MAX_DOCUMENT_OBJECTS = 1 << 19  # Strings, lists and objects take far more memory than numbers.

_SCAN_CHARS = 1 << 16

_T = TypeVar("_T")
_Model = TypeVar("_Model", bound=BaseModel)


class Model(BaseModel):
    """A JSON object. Unknown keys are ignored, and a null is the same as a missing key."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise ValueError("it must be an object")
        return {key: value for key, value in data.items() if value is not None}


def bounded(value: _T) -> _T:
    """Refuses free-form JSON that is too deep or too large for the code that walks it."""
    level: list[Any] = [value]
    count = 0
    for _ in range(MAX_DEPTH + 1):
        nodes = [node for node in level if isinstance(node, dict | list)]
        if not nodes:
            break
        if (count := count + sum(map(len, nodes))) > MAX_VALUES:
            raise ValueError(f"it holds more than the limit of {MAX_VALUES} values")
        level = [v for n in nodes for v in (n.values() if isinstance(n, dict) else n)]
    else:
        raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        json.dumps(value, allow_nan=False, sort_keys=True)
    except (TypeError, ValueError):
        raise ValueError("it holds something that is not JSON, such as NaN") from None
    return value


Items = Annotated[list[_T], Field(max_length=MAX_VALUES, fail_fast=True)]
OptionalItems = Annotated[Items[_T], Field(default_factory=list)]
JsonObject = Annotated[dict[Any, Any], AfterValidator(bounded)]


def _arguments(value: Any) -> str:
    """A call's arguments as text. That is parsed later, so it has the limits of a document."""
    if not isinstance(value, str):
        return json.dumps(bounded(value), ensure_ascii=False)
    count_values(value)
    return value


Arguments = Annotated[str, PlainValidator(_arguments)]


def one_of(
    *models: type[Model], default: str | None = None, words: tuple[str, ...] = ()
) -> PlainValidator:
    """A union that is discriminated by `type`. Unlike pydantic's, it adds no tag to a path.

    `default` is the type of an object that has none. `words` are strings that are also allowed.
    """
    by_type = {name: m for m in models for name in get_args(m.model_fields["type"].annotation)}
    kinds: Any = Literal[tuple(by_type)]
    tag: Any = create_model("Tag", __base__=Model, type=(kinds, default or ...))

    def choose(data: Any) -> Any:
        if not (words and isinstance(data, str)):
            return by_type[tag.model_validate(data).type].model_validate(data)
        if data not in words:
            raise ValueError(f"it must be {', '.join(map(repr, words))} or an object")
        return data

    return PlainValidator(choose)


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def or_text(as_item: Callable[[str], dict[str, Any]]) -> BeforeValidator:
    """Lets a string stand for a list of one item."""

    def as_list(value: Any) -> Any:
        if not isinstance(value, str | list):
            raise ValueError("it must be a string or a list")
        return [as_item(value)] if isinstance(value, str) else value

    return BeforeValidator(as_list)


def validate(model: type[_Model], data: Any, path: str = "") -> _Model:
    """Raises a RequestError that names the first bad field. `path` is where `data` was found."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise refusal(error, path) from None


def refusal(
    error: ValidationError, path: str = "", names: Mapping[Any, str] | None = None
) -> RequestError:
    """`names` gives the request's own names for the model's fields."""
    first = error.errors(include_url=False)[0]
    location = (names.get(step, step) if names else step for step in first["loc"])
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    path = (path + "".join(steps)).removeprefix(".")
    if first["type"] == "missing":
        return RequestError(f"{path} is missing", path)
    rule = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    cause = message = f"{path}: {rule}"
    if isinstance(first["input"], str | int | float):
        message = f"{path} is {reprlib.repr(first['input'])}; {rule}"
    return RequestError(message, path, cause)


def count_values(text: str) -> int:
    """About how many values a JSON text holds. Raises a ValueError if that is past a limit.

    Parsing takes up to 30 times a text's size, and holds the GIL throughout. This scan counts the
    punctuation outside strings instead, a block at a time, so that other threads can run.
    """
    values = objects = quotes = 0
    escape = ""
    for start in range(0, len(text), _SCAN_CHARS):
        block = escape + text[start : start + _SCAN_CHARS]
        if "\\" in block:
            block = block.replace("\\\\", "").replace('\\"', "")
        escape = "\\" if block.endswith("\\") else ""
        pieces = block.split('"')
        outside = "".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        objects += outside.count("[") + outside.count("{")
        values += outside.count(",")
        if objects + quotes // 2 > MAX_DOCUMENT_OBJECTS:
            raise ValueError(
                f"it holds more than the limit of {MAX_DOCUMENT_OBJECTS} strings, lists and objects"
            )
        if values > MAX_DOCUMENT_VALUES:
            raise ValueError(f"it holds more than the limit of {MAX_DOCUMENT_VALUES} values")
    return values + objects
