"""Seeded random schemas, patterns and ranges, each held to an independent validator."""

import json
import math
import random
import re
from fractions import Fraction
from itertools import product

from kimi_k3_vl.errors import RequestError
from tests.chat.grammar.schemas import holding
from tests.chat.grammar.support import (
    accepts,
    accepts_value,
    assert_calls_validate,
    assert_contents_validate,
    formatted,
    validator,
)
from tests.chat.support import FINISH

TYPES = ["string", "number", "integer", "boolean", "null", "object", "array"]
VALUES = [0, 1, -1, 2.5, 3, True, False, None, "", "a", "ab", 'b"', [], [1], {}, {"a": 1}]
KEYS = ["a", "b", "ab", '&"']
PATTERNS = ["^a", "b$", "^[ab]*$", "^(?!a)", "^.$"]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def some(items, most=3):
        return rng.sample(items, rng.randint(1, most))

    makers = {
        "type": lambda: some(TYPES),
        "enum": lambda: some(VALUES, 8),
        "const": lambda: rng.choice(VALUES),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "pattern": lambda: rng.choice(PATTERNS),
        "required": lambda: some(KEYS, 2),
        "dependentRequired": lambda: {rng.choice(KEYS): some(KEYS, 2)},
        "uniqueItems": lambda: True,
    }
    for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        makers[name] = lambda: rng.choice([-1, 0, 1, 2.5, 3])
    for end, name in product(("min", "max"), ("Length", "Items", "Properties")):
        makers[end + name] = lambda: rng.randint(0, 2)
    if depth > 0:
        makers |= dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), several)
        makers |= dict.fromkeys(("not", "items", "additionalProperties", "propertyNames"), inner)
        makers |= dict.fromkeys(("if", "then", "else"), inner)
        makers["properties"] = lambda: {key: inner() for key in some(KEYS)}
        makers["patternProperties"] = lambda: {p: inner() for p in some(PATTERNS, 2)}
        makers["dependentSchemas"] = lambda: {rng.choice(KEYS): inner()}
    if rng.random() < 0.1:
        return rng.choice([True, False, {"items": {"$ref": "#"}, "maxItems": 1}])
    names = some(list(makers), 4) + (some(list(makers)[18:], 2) if depth > 0 else [])
    return {name: makers[name]() for name in names} | (
        {"type": rng.choice(TYPES)} if rng.random() < 0.4 else {}
    )


def check_schema(seed):
    """Whether it was served."""
    rng = random.Random(seed)
    schema = random_schema(rng, 2)
    check = rng.choice([assert_calls_validate, assert_contents_validate])
    try:
        if check is assert_calls_validate and rng.random() < 0.5:
            check(holding(schema), walks=3)
        else:
            check({"allOf": [schema]}, walks=3)
    except RequestError as error:
        assert re.search("unsatisfiable|uniqueItems|minProperties|an object|limit", str(error))
        return False
    return True


def test_whatever_a_random_schema_allows_meets_it():
    assert sum(map(check_schema, range(80))) > 40


def random_pattern(rng, depth):
    def term():
        if depth and rng.random() < 0.4:
            opening = rng.choice(["(", "(?:", "(?=", "(?!"])
            return f"{opening}{random_pattern(rng, depth - 1)})" + "?" * rng.randint(0, 1)
        atom = rng.choice(["a", "b", ".", "[^a]", '[a"]', r"\w", r"\W", "(a|bb)"])
        return atom + rng.choice(["", "", "*", "+", "?", "{2}", "{1,2}?"])

    def option():
        return "".join(term() for _ in range(rng.randint(1, 2))) + "$" * rng.randint(0, 1)

    return "|".join(option() for _ in range(rng.randint(1, 2)))


TEXTS = ["".join(text) for size in range(4) for text in product('ab"', repeat=size)]


def check_pattern(seed):
    rng = random.Random(seed)
    pattern = "^" * rng.randint(0, 1) + random_pattern(rng, 2)
    for negated in (False, True):
        test = {"pattern": pattern}
        constraint = formatted({"anyOf": [{"type": "null"}, {"not": test} if negated else test]})
        for text in TEXTS:
            matches = bool(re.search(pattern, text))
            assert accepts_value(constraint, text) == (matches != negated), (pattern, text, negated)


def test_a_random_pattern_and_its_negation_allow_exactly_what_python_matches():
    for seed in range(12):
        check_pattern(seed)


def check_range(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 100, 10**6, 2**63])
    low, high = sorted(rng.randint(-size, size) for _ in range(2))
    if (kind := rng.choice(["integer", "number"])) == "number":
        low, high = low / 10_000, high / 10_000
    schema = {"type": [kind, "null"], rng.choice(["minimum", "exclusiveMinimum"]): low}
    schema[rng.choice(["maximum", "exclusiveMaximum"])] = high
    if size < 2**63 and rng.random() < 0.4:
        schema["multipleOf"] = rng.choice([2, 7, 60, 0.25, 0.01])
    constraint, judge = formatted(schema), validator(schema)
    step = Fraction(repr(schema.get("multipleOf", 1)))
    for center in (low, high, (low + high) / 2, 0):
        near = [int(center) + offset for offset in (-1, 0, 1)]
        if kind == "number":
            near += [center, round(center, 1), float(center // step * step)]
            near += [
                math.nextafter(center, way) for way in (-math.inf, math.inf) if abs(center) > 1
            ]
        for value in near:
            if "e" not in (text := json.dumps(value).removesuffix(".0")) and text != "-0":
                assert accepts(constraint, text + FINISH) == judge.is_valid(json.loads(text)), (
                    schema,
                    text,
                )
    assert_contents_validate(schema, walks=4)


def test_a_random_range_allows_exactly_the_numbers_in_it():
    for seed in range(25):
        check_range(seed)
