"""Chooses each request's next token on the device, without waiting for it.

A draw depends only on the request's seed and the token's position, so it is the same in any batch
and after a preemption.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.runner.request import GenerationError, Logprobs, Request, SamplingParams, Token
from kimi_k3_vl.runner.transfer import Download, upload

_GREEDY_BELOW = 1e-5
_SCAN_BLOCK = 256


class Sample:
    """`logits` is fp32 [rows, vocab], and is left unchanged. A row without a request is only
    checked to be finite. `tokens` is on the device, and holds a valid id even for a failed row."""

    def __init__(self, logits: Tensor, requests: Sequence[Request | None]) -> None:
        self._requests = {row: request for row, request in enumerate(requests) if request}
        self._errors: dict[int, GenerationError] = {}
        best, self.tokens = logits.max(dim=-1)  # a NaN anywhere in a row becomes its maximum
        wanted = {"best": best, "tokens": self.tokens}
        scores = logits
        if rows := self._rows(_is_adjusted):
            scores = logits.clone()
            for row in rows:
                try:
                    _adjust(scores[row], self._requests[row])
                except GenerationError as error:
                    self._errors[row] = error
            best, self.tokens = scores.max(dim=-1)
            wanted |= {"allowed": best, "tokens": self.tokens}
        for form in ("whole", "truncated"):
            if rows := [row for row, r in self._requests.items() if _form(r.params) == form]:
                index = upload(rows, torch.int64, logits.device)
                shifted = (scores - best[:, None]).index_select(0, index)
                drawn = _draw(shifted, [self._requests[row] for row in rows], form == "truncated")
                self.tokens.index_copy_(0, index, drawn)
        if counts := [r.params.logprobs or 1 for r in self._requests.values() if _scored(r)]:
            logprobs = logits.log_softmax(-1)
            wanted["chosen"] = logprobs.gather(1, self.tokens[:, None])
            wanted["top"], wanted["top_ids"] = logprobs.topk(min(max(counts), logits.shape[1]))
        if self._rows(lambda request: request.params.return_generation_logits):
            wanted["logits"] = logits.clone()
        self._names, self._download = list(wanted), Download(list(wanted.values()))
        self._host: dict[str, Any] = {}

    def result(self, row: int) -> Token | GenerationError | None:
        """Waits for the device. Call it once for a row, since it advances the row's constraint."""
        if not self._host:
            tensors = zip(self._names, self._download.wait(), strict=True)
            self._host = {name: x if name == "logits" else x.tolist() for name, x in tensors}
        if not math.isfinite(self._host["best"][row]):
            return GenerationError("the model's logits are not finite")
        if row in self._errors or row not in self._requests:
            return self._errors.get(row)
        try:
            return self._token(row, self._requests[row])
        except GenerationError as error:
            return error

    def _token(self, row: int, request: Request) -> Token:
        host, params = {name: values[row] for name, values in self._host.items()}, request.params
        if not math.isfinite(host.get("allowed", 0)):
            raise GenerationError("the request's constraints allow no token")
        if request.constraint:
            _call(request.constraint.advance, host["tokens"])
        logprobs = None
        if params.logprobs is not None:
            top = zip(host["top_ids"][: params.logprobs], host["top"], strict=False)
            logprobs = Logprobs(host["chosen"][0], dict(top))
        logits = host["logits"].clone() if params.return_generation_logits else None
        return Token(host["tokens"], logprobs=logprobs, logits=logits)

    def _rows(self, test: Callable[[Request], object]) -> list[int]:
        return [row for row, request in self._requests.items() if test(request)]


def _call(method: Callable[[Any], None], argument: Any) -> None:
    try:
        method(argument)
    except Exception as error:
        raise GenerationError(f"the request's constraint failed: {error}") from error


def _scored(request: Request) -> bool:
    return request.params.logprobs is not None


def _temperature(params: SamplingParams) -> float:
    if params.temperature is not None:
        return params.temperature
    return 0.0 if params.top_p is None and params.top_k is None else 1.0


def _form(params: SamplingParams) -> str:
    if _temperature(params) < _GREEDY_BELOW:
        return "greedy"
    return "truncated" if (params.top_k or 0) > 0 or params.top_p not in (None, 1) else "whole"


def _is_adjusted(request: Request) -> bool:
    params = request.params
    penalties = params.repetition_penalty - 1, params.presence_penalty, params.frequency_penalty
    early = request.num_generated < params.min_tokens
    return any((*penalties, params.logit_bias, early, request.constraint))


def _adjust(scores: Tensor, request: Request) -> None:
    """Applies penalties, bias, `min_tokens` and the constraint to one row, in place."""
    params = request.params

    def ids(values: Iterable[int]) -> Tensor:
        return upload(list(values), torch.int64, scores.device)

    def add(amounts: dict[int, float]) -> None:
        values = upload(list(amounts.values()), scores.dtype, scores.device)
        scores.index_add_(0, ids(amounts), values)

    if (penalty := params.repetition_penalty) != 1:
        seen = ids(set(request.tokens))
        old = scores.index_select(0, seen)
        scores.index_copy_(0, seen, torch.where(old > 0, old / penalty, old * penalty))
    if request.num_generated and (params.presence_penalty or params.frequency_penalty):
        counts = Counter(request.tokens[request.prompt_len :]).items()
        add({t: -params.presence_penalty - params.frequency_penalty * n for t, n in counts})
    if params.logit_bias:
        add(params.logit_bias)
    if request.end_ids and request.num_generated < params.min_tokens:
        scores.index_fill_(0, ids(request.end_ids), -math.inf)
    if request.constraint:
        _call(request.constraint.mask, scores)


def _draw(scores: Tensor, requests: Sequence[Request], truncated: bool) -> Tensor:
    """Inverts the cumulative distribution that is left after top-k and then top-p.

    Each row of `scores` has a maximum of zero.
    """
    size = scores.shape[1]

    def settings(request: Request) -> tuple[float, ...]:
        params = request.params
        top_k = min(params.top_k, size) if params.top_k and params.top_k > 0 else size
        uniform = random.Random(f"{request.seed}/{len(request.tokens)}").random()
        return _temperature(params), top_k - 1, 1 if params.top_p is None else params.top_p, uniform

    columns = list(zip(*map(settings, requests), strict=True))
    temperature, last, top_p, uniform = upload(columns, torch.float64, scores.device)[..., None]
    if truncated:
        scores, order = scores.sort(descending=True, stable=True)
    cumulative = _cumulative((scores / temperature).exp())
    total = cumulative.gather(1, last.long())
    if truncated:
        last = torch.searchsorted(cumulative, total * top_p).clamp(max=size - 1)
        total = cumulative.gather(1, last)
    index = torch.searchsorted(cumulative, total * uniform, right=True).clamp(max=size - 1)
    return (order.gather(1, index) if truncated else index)[:, 0]


def _cumulative(weights: Tensor) -> Tensor:
    """Along each row, which is padded. In two levels, because a GPU scans a long row serially."""
    padded = F.pad(weights, (0, -weights.shape[1] % _SCAN_BLOCK))
    within = padded.unflatten(1, (-1, _SCAN_BLOCK)).cumsum(2)
    before = F.pad(within[:, :, -1].cumsum(1), (1, 0))[:, :-1, None]
    return (within + before).flatten(1)
