"""Random walks through a grammar, and the independent validator that judges them."""

import functools
import json
from fractions import Fraction

import numpy as np
import pytest
import regex

from kimi_k3_vl.chat.grammar.constraint import Grammars
from kimi_k3_vl.chat.openai_format import assemble, parse_conversation
from kimi_k3_vl.chat.parser import ReplyParser
from tests.chat.support import (
    CLOSE,
    END,
    EOS,
    FINISH,
    OPEN,
    json_schema,
    real_tokenizer,
    small_tokenizer,
    tool,
    user,
)

jsonschema = pytest.importorskip("jsonschema")

VOCABULARY = 520  # A model's may be larger than its tokenizer's.


@functools.cache
def grammars(real=False):
    return Grammars(real_tokenizer(), 163840) if real else Grammars(small_tokenizer(), VOCABULARY)


def constrain(real=False, **fields):
    return grammars(real).compile(parse_conversation({"messages": [user()], **fields}))


def strictly(parameters, **fields):
    tools = [tool(parameters=parameters, strict=True)]
    return constrain(tools=tools, reasoning_effort="none", **fields)


def formatted(schema, **fields):
    return constrain(response_format=json_schema(schema), reasoning_effort="none", **fields)


def accepts(constraint, text, tokenizer=None):
    constraint = constraint.fork()
    for token in (tokenizer or small_tokenizer()).encode(text):
        if not constraint.allowed()[token]:
            return False
        constraint.advance(token)
    return True


def accepts_value(constraint, value):
    return accepts(constraint, json.dumps(value, ensure_ascii=False) + FINISH)


def wander(constraint, rng):
    """A model that picks at random among the allowed tokens, with a taste for closing things."""
    constraint, parser = constraint.fork(), ReplyParser(small_tokenizer(), "response")
    weights = np.ones(VOCABULARY)
    weights[128:256] = 0.1
    weights[[*b'"]},/@:.py', OPEN, CLOSE, END]] = 60, 20, 20, 5, 3, 30, 10, 30, 30, 30, 60, 60, 200
    events, token = [], None
    for count in range(5000):
        if count == 100:  # One of zod's patterns can end only on ".py".
            weights[[*b'.py"]}', CLOSE]] = 1000
        odds = np.cumsum(weights * constraint.allowed())
        token = int(np.searchsorted(odds, rng.random() * odds[-1], "right"))
        constraint.advance(token)
        events += parser.push(token)
        if token in (END, EOS):
            return assemble(events)
    raise AssertionError(f"the reply does not end: {assemble(events)!s:.500}")


def _multiple_of(validator, step, value, schema):
    """The library divides doubles, and so takes 0.07 for no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def _pattern(validator, pattern, value, schema):
    """The library's engine has no Unicode properties."""
    if validator.is_type(value, "string") and not regex.search(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern}")


@functools.cache
def _validator_class(draft):
    return jsonschema.validators.extend(draft, {"multipleOf": _multiple_of, "pattern": _pattern})


def validator(schema):
    latest = jsonschema.Draft202012Validator
    draft = _validator_class(jsonschema.validators.validator_for(schema, latest))
    return draft(schema, format_checker=latest.FORMAT_CHECKER)


def assert_calls_validate(schema, walks, seed=0):
    constraint = strictly(schema, tool_choice="required", parallel_tool_calls=False)
    rng = np.random.default_rng(seed)
    for _ in range(walks):
        (call,) = wander(constraint, rng)["tool_calls"]
        validator(schema).validate(json.loads(call["function"]["arguments"]))


def assert_contents_validate(schema, walks, seed=0):
    constraint, rng = formatted(schema), np.random.default_rng(seed)
    for _ in range(walks):
        content = wander(constraint, rng)["content"]
        validator(schema).validate(json.loads(content))
        assert not set(content) & set("\n\t")
