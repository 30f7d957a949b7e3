"""Chooses each request's next token.

A request draws one number a token from its own generator, so a seed gives the same tokens
whatever else is in the batch.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.runner.request import GenerationError, Logprobs, Request, SamplingParams, Token

_GREEDY_BELOW = 1e-5


def sample(logits: Tensor, requests: Sequence[Request]) -> list[Token | GenerationError]:
    """One token for each row of `logits`, fp32 [requests, vocab], which is left unchanged."""
    best, choices = logits.max(dim=-1)  # a NaN anywhere in a row becomes its maximum
    tokens = torch.where(best.isfinite(), choices, -1).tolist()
    results: list[Token | GenerationError] = []
    for row, token, request in zip(logits, tokens, requests, strict=True):
        try:
            if token < 0:
                raise GenerationError("the model's logits are not finite")
            results.append(_choose(row, token, request))
        except GenerationError as error:
            results.append(error)
    return results


def _choose(row: Tensor, likeliest: int, request: Request) -> Token:
    params, constraint = request.params, request.constraint
    scores = _adjusted(row, request)
    if constraint:
        scores = scores.clone()
        _call(constraint.mask, scores)
    token = likeliest
    if scores is not row:
        best, choice = scores.max(dim=0)
        if not best.isfinite():
            raise GenerationError("the request's constraints allow no token")
        token = int(choice)
    if (temperature := _temperature(params)) >= _GREEDY_BELOW:
        token = _draw(scores.double() / temperature, params, request.rng.random())
    if constraint:
        _call(constraint.advance, token)
    return Token(
        id=token,
        logprobs=None if params.logprobs is None else _logprobs(row, token, params.logprobs),
        logits=row.to("cpu", copy=True) if params.return_generation_logits else None,
    )


def _call(method: Callable[[Any], None], argument: Any) -> None:
    try:
        method(argument)
    except Exception as error:
        raise GenerationError(f"the request's constraint failed: {error}") from error


def _temperature(params: SamplingParams) -> float:
    if params.temperature is not None:
        return params.temperature
    return 0.0 if params.top_p is None and params.top_k is None else 1.0


def _adjusted(scores: Tensor, request: Request) -> Tensor:
    """With penalties, bias and `min_tokens` applied. The same tensor if there are none."""
    params = request.params

    def ids(values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int64, device=scores.device)

    def add(amounts: dict[int, float]) -> Tensor:
        return scores.index_add(0, ids(amounts), scores.new_tensor(list(amounts.values())))

    if (penalty := params.repetition_penalty) != 1:
        seen = ids(set(request.tokens))
        old = scores[seen]
        scores = scores.index_copy(0, seen, torch.where(old > 0, old / penalty, old * penalty))
    if params.presence_penalty or params.frequency_penalty:
        counts = Counter(request.tokens[request.prompt_len :]).items()
        scores = add(
            {t: -params.presence_penalty - params.frequency_penalty * n for t, n in counts}
        )
    if params.logit_bias:
        scores = add(params.logit_bias)
    if request.num_generated < params.min_tokens:
        scores = scores.index_fill(0, ids(request.end_ids), -math.inf)
    return scores


def _draw(scores: Tensor, params: SamplingParams, uniform: float) -> int:
    """Inverts the cumulative distribution that is left after top-k and then top-p."""
    top_k = params.top_k if params.top_k and params.top_k > 0 else len(scores)
    top_p = 1.0 if params.top_p is None else params.top_p
    order = None
    if top_k < len(scores) or top_p < 1:
        scores, order = scores.sort(descending=True, stable=True)
    cumulative = scores[:top_k].softmax(0).cumsum(0)
    kept = cumulative[torch.searchsorted(cumulative, cumulative[-1:] * top_p)]
    index = torch.searchsorted(cumulative, kept * uniform, right=True)
    index = index.clamp(max=len(cumulative) - 1)
    return int(index if order is None else order[index])


def _logprobs(row: Tensor, token: int, count: int) -> Logprobs:
    logprobs = row.log_softmax(0)
    values, ids = logprobs.topk(min(count, len(row)))
    return Logprobs(float(logprobs[token]), dict(zip(ids.tolist(), values.tolist(), strict=True)))
