"""Chooses each request's next token on the device, without waiting for it.

A draw depends only on the request's seed and the token's position, so it is the same in any batch
and after a preemption, and with drafts or without.
"""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_k3_vl.config.drafter import MOST_DRAFTS
from kimi_k3_vl.errors import GenerationError
from kimi_k3_vl.ops.sampling.sample import sample
from kimi_k3_vl.runner.request import Logprobs, Request, SamplingParams, Token, TokenConstraint
from kimi_k3_vl.runner.scheduler.output import SamplingMode
from kimi_k3_vl.runner.transfer import Download, upload

_GREEDY_BELOW = 1e-5
_GREEDY = (1.0, 1.0, 1.0, 0.0)  # These are the `_settings` that keep only the best token.
_SETTINGS = len(_GREEDY)
# A speculative step that is scheduled behind another may draw at any of this many positions.
_RING = 2 * MOST_DRAFTS + 1
DRAWS_WIDTH = _SETTINGS + _RING


class SamplingRow(NamedTuple):
    """The request behind one row of logits, and the draft tokens that come before that row."""

    request: Request
    drafts: Sequence[int] = ()

    @property
    def position(self) -> int:
        return len(self.request.tokens) + len(self.drafts)


@dataclass(frozen=True)
class SamplerOutput:
    """It is on the device. `tokens` holds a valid id even for a failed row."""

    tokens: Tensor
    best: Tensor  # This is each row's largest logit, which is not finite if the row has a NaN.
    logits: Tensor | None = None  # They are fp32 [rows, vocab], unless they were never gathered.
    allowed: Tensor | None = None  # This is each row's largest logit after penalties and masks.
    errors: dict[int, GenerationError] = field(default_factory=dict)


def choose(logits: Tensor, rows: Sequence[SamplingRow | None]) -> SamplerOutput:
    """Leaves `logits` unchanged. A row without a request is only checked to be finite."""
    active, errors = {index: row for index, row in enumerate(rows) if row}, {}
    scores, allowed = logits, None
    best, tokens = logits.max(dim=-1)
    if adjusted := [index for index, row in active.items() if _is_adjusted(row.request)]:
        scores, forks = logits.clone(), dict[Request, TokenConstraint]()
        for index in adjusted:
            try:
                _adjust(scores[index], active[index])
                _mask(scores[index], active[index], forks)
            except GenerationError as error:
                errors[index] = error
        allowed, tokens = scores.max(dim=-1)
    if not all(_is_greedy(row.request.params) for row in active.values()):
        settings: list[tuple[float, ...]] = [(*_GREEDY, 0.0)] * len(logits)
        for index, row in active.items():
            settings[index] = *_settings(row.request.params), _uniform(row.request, row.position)
        tokens = sample(scores, upload(settings, torch.float64, logits.device))
    return SamplerOutput(tokens, best, logits, allowed, errors)


def sampling_mode(requests: Sequence[Request]) -> SamplingMode:
    """The cheapest mode in which a speculative step can sample for all these requests."""
    if any(map(_is_adjusted, requests)):
        return SamplingMode.GUIDED
    params = [request.params for request in requests]
    if all(_is_greedy(p) and p.logprobs is None and not p.return_generation_logits for p in params):
        return SamplingMode.GREEDY
    return SamplingMode.SAMPLED


def draws_ahead(request: Request, last: int) -> list[float]:
    """What `draw_ahead` needs to choose any of the request's next tokens, up to position `last`."""
    ring = [0.0] * _RING
    for position in range(max(len(request.tokens), last + 1 - _RING), last + 1):
        ring[position % _RING] = _uniform(request, position)
    return [*_settings(request.params), *ring]


def draw_ahead(logits: Tensor, draws: Tensor, starts: Tensor) -> SamplerOutput:
    """As `choose`, in a graph. Each request's rows are at positions from its entry of `starts`."""
    rows = len(logits) // len(starts)
    positions = starts[:, None] + torch.arange(1, rows + 1, device=starts.device)
    uniforms = draws[:, _SETTINGS:].gather(1, positions % _RING)
    settings = torch.cat([draws[:, None, :_SETTINGS].expand(-1, rows, -1), uniforms[..., None]], 2)
    return SamplerOutput(sample(logits, settings.flatten(0, 1)), logits.amax(-1), logits)


def warm_up_sampler(vocab_size: int, device: torch.device) -> None:
    """Loads the kernels that sampling launches, which CUDA would do during a first request."""
    params = SamplingParams(top_p=0.9, logprobs=1, repetition_penalty=2)
    request = Request([0], 1, 2, params, frozenset(), "")
    choice = choose(torch.zeros(2, vocab_size, device=device), [SamplingRow(request), None])
    AsyncOutput(choice, [request, None])


class AsyncOutput:
    """A step's results on their way to the host. Each of the first `contexts` requests has one
    row. Each later one has `width` rows, of which `kept` says how many were accepted."""

    def __init__(
        self, choice: SamplerOutput, requests: Sequence[Request | None], width: int = 1,
        kept: Tensor | None = None, contexts: int = 0,
    ) -> None:  # fmt: skip
        self._contexts = contexts
        self._requests, self._width, self._errors = requests, width, choice.errors
        wanted = {"best": choice.best, "tokens": choice.tokens, "allowed": choice.allowed}
        params, logits = [request.params for request in requests if request], choice.logits
        if counts := [p.logprobs or 1 for p in params if p.logprobs is not None]:
            assert logits is not None
            logprobs = logits.log_softmax(-1)
            wanted["chosen"] = logprobs.gather(1, choice.tokens[:, None])
            wanted["top"], wanted["top_ids"] = logprobs.topk(min(max(counts), logits.shape[1]))
        if logits is not None and any(p.return_generation_logits for p in params):
            wanted["logits"] = logits.clone()
        tensors = {name: x for name, x in (wanted | {"kept": kept}).items() if x is not None}
        self._names, self._download = list(tensors), Download(list(tensors.values()))
        self._host: dict[str, Any] = {}
        self._kept: list[int] | None = None

    def results(self, index: int) -> Iterator[Token | GenerationError]:
        """Waits for one request's tokens. Each that is taken advances its constraint."""
        if not self._host:
            tensors = zip(self._names, self._download.wait(), strict=True)
            self._host = {name: x if name == "logits" else x.tolist() for name, x in tensors}
            self._kept = self._host.pop("kept", None)
        first, count = index, 1
        if self._kept and (later := index - self._contexts) >= 0:
            first, count = self._contexts + later * self._width, self._kept[later]
        try:
            for row in range(first, first + count):
                if not math.isfinite(self._host["best"][row]):
                    raise GenerationError("the model's logits are not finite")
                if row in self._errors:
                    raise self._errors[row]
                if request := self._requests[index]:
                    yield self._token(row, request)
        except GenerationError as error:
            yield error

    def _token(self, row: int, request: Request) -> Token:
        host, params = {name: values[row] for name, values in self._host.items()}, request.params
        if not math.isfinite(host.get("allowed", 0)):
            raise GenerationError("the request's constraints allow no token")
        if request.constraint:
            with _constraining():
                request.constraint.advance(host["tokens"])
        logprobs = None
        if params.logprobs is not None:
            top = zip(host["top_ids"][: params.logprobs], host["top"], strict=False)
            logprobs = Logprobs(host["chosen"][0], dict(top))
        logits = host["logits"].clone() if params.return_generation_logits else None
        return Token(host["tokens"], logprobs=logprobs, logits=logits)


@contextmanager
def _constraining() -> Iterator[None]:
    try:
        yield
    except GenerationError:
        raise
    except Exception as error:
        raise GenerationError(f"the request's constraint failed: {error}") from error


def _temperature(params: SamplingParams) -> float:
    if params.temperature is not None:
        return params.temperature
    return 0.0 if (params.top_p, params.top_k, params.min_p) == (None, None, None) else 1.0


def _is_greedy(params: SamplingParams) -> bool:
    return _temperature(params) < _GREEDY_BELOW


def _is_adjusted(request: Request) -> bool:
    params = request.params
    penalties = params.repetition_penalty - 1, params.presence_penalty, params.frequency_penalty
    early = request.end_ids and request.num_generated < params.min_tokens
    near = request.num_generated + _RING >= request.constrained_from
    return any((*penalties, params.logit_bias, early, near and request.constraint))


def _adjust(scores: Tensor, row: SamplingRow) -> None:
    """Applies penalties, bias and `min_tokens` to one row, in place."""
    request, params = row.request, row.request.params

    def ids(values: Iterable[int]) -> Tensor:
        return upload(list(values), torch.int64, scores.device)

    def values(amounts: Iterable[float]) -> Tensor:
        return upload(list(amounts), scores.dtype, scores.device)

    # The lists in `params` can be as long as the vocabulary, so each is uploaded once.
    derived, reply = request.derived, [*request.tokens[request.prompt_len :], *row.drafts]
    if (penalty := params.repetition_penalty) != 1:
        in_prompt = upload(request.distinct_prompt_ids, torch.int64, scores.device)
        seen = torch.cat([in_prompt, ids(set(reply))])  # A repeated id gets the same value twice.
        old = scores.index_select(0, seen)
        scores.index_copy_(0, seen, torch.where(old > 0, old / penalty, old * penalty))
    if reply and (params.presence_penalty or params.frequency_penalty):
        counts = Counter(reply)
        amounts = (params.presence_penalty + params.frequency_penalty * n for n in counts.values())
        scores.index_add_(0, ids(counts), values(amounts), alpha=-1)
    if params.logit_bias:
        if "bias" not in derived:
            derived["bias"] = ids(params.logit_bias), values(params.logit_bias.values())
        scores.index_add_(0, *derived["bias"])
    if request.end_ids and len(reply) < params.min_tokens:
        if "ends" not in derived:
            derived["ends"] = ids(request.end_ids)
        scores.index_fill_(0, derived["ends"], -math.inf)


def _mask(scores: Tensor, row: SamplingRow, forks: dict[Request, TokenConstraint]) -> None:
    """A request's rows come in order. A row after a forbidden draft fails, but is never kept."""
    if constraint := row.request.constraint:
        with _constraining():
            if row.drafts:
                constraint = forks[row.request] = forks.get(row.request) or constraint.fork()
                constraint.advance(row.drafts[-1])
            constraint.mask(scores)


def _uniform(request: Request, position: int) -> float:
    return random.Random(f"{request.seed}/{position}").random()


def _settings(params: SamplingParams) -> tuple[float, ...]:
    """The temperature, top-k, top-p and min-p, as the `sample` op takes them."""
    if _is_greedy(params):
        return _GREEDY
    top_k = min(params.top_k, 2**31) if params.top_k and params.top_k > 0 else 2**31
    top_p = 1 if params.top_p is None else params.top_p
    return _temperature(params), top_k, top_p, params.min_p or 0
