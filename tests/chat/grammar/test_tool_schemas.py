"""Schemas as clients' libraries write them. Each is served, and random replies validate."""

import datetime
import decimal
import enum
import ipaddress
import json
import os
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, AnyUrl, BaseModel, Field, JsonValue, create_model

from tests.chat.grammar.schemas import SCHEMAS
from tests.chat.grammar.support import (
    accepts_value,
    assert_calls_validate,
    assert_contents_validate,
    formatted,
)


def read_schemas(path):
    rows = map(json.loads, path.read_text().splitlines())
    return {row["name"]: row["parameters"] for row in rows}


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(BaseModel):
    children: list["Tree"] = []


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


# Each type comes with a value that the model must remain able to write.
PYDANTIC = {
    "decimal": (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], "-123.45"),
    "date": (datetime.date, "2024-02-29"),
    "datetime": (datetime.datetime, "2026-12-31T23:59:59Z"),
    "timedelta": (datetime.timedelta, "P1DT2H"),
    "uuid": (UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    "url": (AnyUrl, "https://example.com/a?b=c"),
    "address": (ipaddress.IPv6Address, "2001:db8::1"),
    "int64": (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], -(2**63)),
    "uint64": (Annotated[int, Field(ge=0, lt=2**64)], 2**64 - 1),
    "positive": (Annotated[float, Field(gt=0, le=1e308)], 1.5e-7),
    "step": (Annotated[float, Field(multiple_of=0.1)], 0.3),
    "pattern": (Annotated[str, Field(pattern=r"^\S+@\S+$", max_length=254)], "a@é.example"),
    "tuple": (tuple[int, str], [1, "a"]),
    "set of an enum": (set[Colour], ["green", "red"]),
    "dict": (dict[str, int], {"b": 1, "a": 2}),
    "dict by enum": (dict[Colour, int], {"green": 1}),
    "dict by uuid": (dict[uuid.UUID, int], {"123e4567-e89b-12d3-a456-426614174000": 1}),
    "tagged union": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}),
    "optional": (Cat | None, {"lives": 9}),
    "recursive": (Tree, {"children": [{}, {"children": []}]}),
    "any": (JsonValue, {"a": [1, None]}),
}
ZOD = read_schemas(Path(__file__).with_name("zod.jsonl"))
ZOD_VALUES = {
    "email": "first.o'last+tag@mail.example.com",
    "short_email": "a@b.co",
    "url": "https://example.com/a?b=c",
    "offset_datetime": "2024-02-29T10:00:00+01:00",
    "local_datetime": "2024-02-29T10:00:00Z",
    "several": "a to m to z",
    "int": 2**53 - 1,
    "step": 19.99,
    "record": {"b": 1.5, "a b": -2},
    "tagged_union": {"v": 1, "k": "b"},
}


def assert_served(schema, walks):
    assert_calls_validate(schema, walks)
    assert_contents_validate(schema, walks)


@pytest.mark.parametrize("name", SCHEMAS)
def test_whatever_a_schema_allows_meets_it(name):
    assert_served(SCHEMAS[name], walks=3)


@pytest.mark.parametrize("name", PYDANTIC)
def test_what_pydantic_emits_is_served(name):
    annotation, value = PYDANTIC[name]
    schema = create_model("Arguments", value=(annotation, ...)).model_json_schema()
    assert_served(schema, walks=1)
    assert accepts_value(formatted(schema), {"value": value})


@pytest.mark.parametrize("name", ZOD)
def test_what_zod_emits_is_served(name):
    assert_served(ZOD[name], walks=1)


@pytest.mark.parametrize("name", ZOD_VALUES)
def test_zods_schemas_allow_their_usual_values(name):
    assert accepts_value(formatted(ZOD[f"{name} draft-2020-12"]), {"value": ZOD_VALUES[name]})


@pytest.mark.outside_data("KIMI_K3_DATA")
def test_every_schema_of_moonshots_verifier_is_served():
    schemas = read_schemas(Path(os.environ["KIMI_K3_DATA"], "vendor-verifier/tool_schemas.jsonl"))
    assert len(schemas) == 204
    for schema in schemas.values():
        assert_calls_validate(schema, walks=1)
