"""A strict schema that cannot be enforced is refused with its cause, before a reply starts."""

import random

import pytest

from kimi_k3_vl.chat.grammar.schema import Keywords
from kimi_k3_vl.errors import RequestError
from tests.chat.grammar.schemas import INTEGER, NULL, SCHEMAS, STRING, closed, holding
from tests.chat.grammar.support import accepts, constrain, formatted, strictly
from tests.chat.support import FINISH, json_schema, tool


def pattern(text, **more):
    return holding({**STRING, "pattern": text, **more})


def chain(length, link):
    """Definitions of which each holds a reference to the next."""
    parts = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return holding({"$ref": "#/$defs/0"}, **{"$defs": parts | {str(length): NULL}})


def either(n):
    return {"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]}


REFUSED = {
    "at #/properties/value, uniqueItems is supported only": holding({"uniqueItems": True}),
    "contains is not supported": holding({"contains": NULL}),
    "type is malformed: it has 'text'": holding({"type": "text"}),
    "#/properties/value, the schema is unsatisfiable": holding({**NULL, "enum": [1]}),
    "unsatisfiable: no value meets": holding({**INTEGER, "minimum": 2, "maximum": 1}),
    "no value meets all its keywords": pattern("^a{5}$", maxLength=4),
    "it always holds itself": holding({"$ref": "#"}),
    "refers to itself without end": {"allOf": [{"$ref": "#"}]},
    "leads to nothing in this schema: #/.defs/absent": holding({"$ref": "#/$defs/absent"}),
    "leads to nothing in this schema: urn:example": holding({"$ref": "urn:example:schema"}),
    "must be an object": STRING,
    r"\\1 is not supported, in \(a\)\\1": pattern(r"(a)\1"),
    "a group is not closed": pattern("(a"),
    "limit of 4096 characters": pattern("a" * 5000),
    "limit of 40 levels": pattern("(" * 50 + ")" * 50),
    "repetitions add up to more than the limit of 2048": pattern("(a{1000}){1000}"),
    "limit of 4194304 bytes": pattern("(a$|b(?=c)|d)" * 15),
    "too costly to follow": pattern("".join(f"(?=.*{n}x)" for n in range(30))),
    "limit of 32 patterns": holding({"allOf": [{"pattern": f"{n}x"} for n in range(33)]}),
    "multipleOf, .* limit of 400": holding({**INTEGER, "multipleOf": 999_999_937}),
    "limit of 100 levels": chain(200, lambda reference: reference),
    "limit of 2048 choices": {"allOf": list(map(either, range(40)))},
    "limit of 5000 properties": {"properties": dict.fromkeys(map(str, range(5001)), True)},
    "limit of 2097152 bytes": holding({"const": "a" * (2 << 20)}),
    "limit of 20000 productions": closed(
        {f"k{n}": NULL for n in range(250)}, [], maxProperties=200
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_the_refusal_names_the_tool_the_place_and_the_cause(cause):
    with pytest.raises(RequestError, match=rf"^tools\[0\].function.parameters: .*{cause}"):
        strictly(REFUSED[cause])


def test_the_cause_that_a_server_logs_quotes_nothing_of_the_schema():
    with pytest.raises(RequestError, match="secret") as caught:
        formatted(closed({"secret": {**STRING, "pattern": "(secret"}}))
    assert caught.value.cause == "response_format.json_schema.schema: a pattern cannot be enforced"


def test_the_limits_count_all_of_a_requests_strict_schemas_and_no_others():
    schema = {"properties": dict.fromkeys(map(str, range(3000)), True)}
    with pytest.raises(RequestError, match=r"tools\[1\].*limit of 5000 properties"):
        constrain(tools=[tool(name, schema, strict=True) for name in "fg"])
    loose = {"tools": [tool(name, schema) for name in "fg"], "tool_choice": "required"}
    assert constrain(**loose, response_format=json_schema(schema, strict=False))


def test_compiling_stops_at_its_limit_of_time(monkeypatch):
    monkeypatch.setattr("kimi_k3_vl.chat.grammar.budget.MAX_SECONDS", 0)
    with pytest.raises(RequestError, match="compiling takes more than its limit"):
        strictly(holding(STRING))


def test_a_long_chain_of_arrays_does_not_overflow_the_stack():
    schema = chain(1500, lambda reference: {"type": "array", "items": reference, "maxItems": 1})
    assert accepts(strictly(schema), "Done" + FINISH)


KEYWORDS = [field.alias for field in Keywords.model_fields.values()]
KEYWORDS += ["$id", "$anchor", "$defs", "not", "if", "then", "else"]
JUNK = [None, True, False, 0, -1, 2.5, 10**400, 1e308, 5e-324, "", "#", "#/required", "[", "\ud800"]
JUNK += ["http://[", [], [None], [1], ["a"], [[]], [{}], {}, {"a": None}, {"a": 1}, {"a": ["b"]}]


def mutated(value, rng):
    if isinstance(value, list):
        return [mutated(item, rng) for item in value]
    if not isinstance(value, dict):
        return value
    result = {key: mutated(item, rng) for key, item in value.items()}
    return result | ({rng.choice(KEYWORDS): rng.choice(JUNK)} if rng.random() < 0.4 else {})


def is_served(seed):
    rng = random.Random(seed)
    schema = mutated(rng.choice(list(SCHEMAS.values())), rng)
    try:
        rng.choice([strictly, formatted])(rng.choice([schema, holding({"not": schema})]))
    except RequestError:
        return False
    return True


def test_a_schema_with_junk_in_it_is_served_or_refused_and_raises_nothing_else():
    assert set(map(is_served, range(100))) == {True, False}
