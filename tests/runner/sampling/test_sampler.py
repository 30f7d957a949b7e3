import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from kimi_k3_vl import SamplingParams
from kimi_k3_vl.errors import GenerationError
from kimi_k3_vl.runner.sampling.sampler import AsyncOutput, SamplingRow, choose
from tests.runner.support import make_request

PROBABILITIES = [0.1, 0.4, 0.2, 0.3]
LOGITS = torch.tensor(PROBABILITIES).log() + 5


def sample(logits, requests):
    choice = choose(logits, [request and SamplingRow(request) for request in requests])
    results = AsyncOutput(choice, requests).results
    return [next(results(row), None) for row in range(len(requests))]


def draw(request, count=1, logits=LOGITS):
    """The tokens of `count` requests that differ only in their seeds."""
    requests = [replace(request, seed=f"{request.seed}/{n}") for n in range(count)]
    return [token.id for token in sample(logits.expand(count, -1), requests)]


class Allow:
    def __init__(self, *tokens):
        self.tokens, self.seen = tokens, []

    def mask(self, logits):
        logits[[token for token in range(len(logits)) if token not in self.tokens]] = -math.inf

    def advance(self, token):
        self.seen.append(token)


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 0, "top_k": 3}, [0, 1, 0, 0]),
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"min_p": 0.3}, [0, 4, 2, 3]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 16, 0, 9]),
        ({"min_p": 0.6, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"min_p": 1}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"temperature": 1, "logit_bias": {0: math.log(5), 1: -100}}, [5, 0, 2, 3]),
        ({"temperature": 1, "min_tokens": 1, "end_ids": [1, 3]}, [1, 0, 2, 0]),
    ],
)
def test_tokens_follow_the_distribution_that_the_parameters_define(params, weights):
    draws = 2000
    counts = Counter(draw(make_request([0], seed=0, **params), draws))
    for token, weight in enumerate(weights):
        p = weight / sum(weights)
        assert abs(counts[token] - draws * p) <= 4 * math.sqrt(draws * p * (1 - p))


@pytest.mark.parametrize("params", [{"temperature": 1}, {"top_p": 0.999}])
def test_a_vocabulary_of_several_scan_blocks_keeps_its_distribution(params):
    logits, places = torch.full([700], -math.inf), [0, 255, 256, 699]
    logits[places] = LOGITS
    counts = Counter(draw(make_request([0], seed=0, **params), 2000, logits))
    assert sorted(counts) == places
    assert [counts[token] / 2000 for token in places] == pytest.approx(PROBABILITIES, abs=0.04)


def test_a_seeded_request_draws_anew_for_each_token_whatever_its_neighbours_are():
    def tokens(*neighbours):
        request = make_request([0], temperature=1, seed=7)
        for _ in range(50):
            batch = [*neighbours, request]
            request.tokens.append(sample(LOGITS.expand(len(batch), -1), batch)[-1].id)
        return request.tokens[1:]

    others = make_request([0], top_k=2), None, make_request([0], temperature=2, logit_bias={0: 9})
    assert tokens() == tokens(*others)
    assert set(tokens()) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("params", "logits", "winner"),
    [
        # Token 0 is in the prompt, token 1 was generated twice, and token 2 is new.
        ({"presence_penalty": 1}, [0, 5, 3.9], 1),
        ({"presence_penalty": 1}, [0, 5, 4.1], 2),
        ({"presence_penalty": 1}, [5, 0, 4.9], 0),
        ({"frequency_penalty": 1}, [0, 5, 2.9], 1),
        ({"frequency_penalty": 1}, [0, 5, 3.1], 2),
        ({"repetition_penalty": 2}, [5, 0, 2.4], 0),
        ({"repetition_penalty": 2}, [5, 0, 2.6], 2),
        ({"repetition_penalty": 2}, [-9, -1, -1.9], 2),
    ],
)
def test_penalties_move_a_logit_by_their_definition(params, logits, winner):
    request = make_request([0], **params)
    request.tokens += [1, 1]
    assert draw(request, logits=torch.tensor(logits)) == [winner]


def test_logprobs_and_logits_are_the_models_own_whatever_is_masked():
    request = make_request([0], temperature=0.1, logprobs=2, return_generation_logits=True)
    request.constraint = Allow(2)
    (token,) = sample(LOGITS[None].clone(), [request])
    assert [token.id] == request.constraint.seen == [2]
    assert token.logprobs.chosen == pytest.approx(math.log(0.2))
    assert token.logprobs.top == pytest.approx({1: math.log(0.4), 3: math.log(0.3)})
    assert torch.equal(token.logits, LOGITS)


def test_nan_logits_and_a_dead_or_broken_constraint_fail_only_their_own_request():
    logits = LOGITS.repeat(4, 1)
    logits[0, 2] = math.nan
    requests = [make_request([0]) for _ in range(4)]
    requests[1].constraint, requests[2].constraint = Allow(), Allow(1)
    requests[2].constraint.advance = lambda token: 1 / 0
    *failures, token = sample(logits, requests)
    assert token.id == 1
    for failure, reason in zip(failures, ["not finite", "no token", "division"], strict=True):
        assert isinstance(failure, GenerationError) and reason in str(failure)


@pytest.mark.parametrize(
    "params",
    [{"max_tokens": 0}, {"temperature": math.nan}, {"top_p": 2}, {"stop": ""}, {"beams": 2}],
)
def test_a_bad_parameter_is_named(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        SamplingParams(**params)
