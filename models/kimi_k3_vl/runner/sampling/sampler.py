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
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.config.drafter import MOST_DRAFTS
from kimi_k3_vl.errors import GenerationError
from kimi_k3_vl.runner.request import Logprobs, Request, SamplingParams, Token, TokenConstraint
from kimi_k3_vl.runner.scheduler.output import SamplingMode
from kimi_k3_vl.runner.transfer import Download, upload

_GREEDY_BELOW = 1e-5
_SCAN_BLOCK = 256
_SETTINGS = 5  # `_settings` returns this many numbers.
# A speculative step that is scheduled behind another may draw at any of this many positions.
_RING = 2 * MOST_DRAFTS + 1
DRAWS_WIDTH = _SETTINGS + _RING


class SamplingRow(NamedTuple):
    """A request as one row of logits finds it: as if `drafts` had been generated too."""

    request: Request
    drafts: Sequence[int] = ()

    @property
    def position(self) -> int:
        return len(self.request.tokens) + len(self.drafts)


@dataclass(frozen=True)
class SamplerOutput:
    """On the device. `tokens` holds a valid id even for a failed row."""

    tokens: Tensor
    best: Tensor  # each row's largest logit, which is not finite if the row has a NaN
    logits: Tensor | None = None  # fp32 [rows, vocab], unless they were never gathered
    allowed: Tensor | None = None  # each row's largest logit after its adjustments
    errors: dict[int, GenerationError] = field(default_factory=dict)


def choose(logits: Tensor, rows: Sequence[SamplingRow | None]) -> SamplerOutput:
    """Leaves `logits` unchanged. A row without a turn is only checked to be finite."""
    turns, errors = {row: turn for row, turn in enumerate(rows) if turn}, {}
    scores, allowed = logits, None
    best, tokens = logits.max(dim=-1)
    if adjusted := [row for row, turn in turns.items() if _is_adjusted(turn.request)]:
        scores, forks = logits.clone(), dict[Request, TokenConstraint]()
        for row in adjusted:
            try:
                _adjust(scores[row], turns[row])
                _mask(scores[row], turns[row], forks)
            except GenerationError as error:
                errors[row] = error
        allowed, tokens = scores.max(dim=-1)
    if drawn := {row: turn for row, turn in turns.items() if not _is_greedy(turn.request.params)}:
        index = upload(list(drawn), torch.int64, logits.device)
        settings = [
            [*_settings(turn.request.params), _uniform(turn.request, turn.position)]
            for turn in drawn.values()
        ]
        shifted = (scores - (best if allowed is None else allowed)[:, None]).index_select(0, index)
        sorts = any(_is_truncated(turn.request.params) for turn in drawn.values())
        tokens.index_copy_(
            0, index, _draw(shifted, upload(settings, torch.float64, logits.device), sorts)
        )
    return SamplerOutput(tokens, best, logits, allowed, errors)


def sampling_mode(requests: Sequence[Request]) -> SamplingMode:
    """The quickest way that serves them all."""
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
    best = logits.amax(-1)
    return SamplerOutput(
        _draw(logits - best[:, None], settings.flatten(0, 1), sorts=True), best, logits
    )


def warm_up_sampler(vocab_size: int, device: torch.device) -> None:
    """Loads the kernels that sampling launches, which CUDA would do during a first request."""
    params = SamplingParams(top_p=0.9, logprobs=1, repetition_penalty=2)
    request = Request([0], 1, 2, params, frozenset(), "")
    choice = choose(torch.zeros(2, vocab_size, device=device), [SamplingRow(request), None])
    AsyncOutput(choice, [request, None])


class AsyncOutput:
    """A step's results on their way to the host. Each of the first `contexts` requests has one
    row. Each later one has `width` rows, of which `kept` says how many stand."""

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
        """One request's. Waits for the device. Each token that is taken advances its constraint."""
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


def _is_truncated(params: SamplingParams) -> bool:
    return (params.top_k or 0) > 0 or params.top_p not in (None, 1)


def _is_adjusted(request: Request) -> bool:
    params = request.params
    penalties = params.repetition_penalty - 1, params.presence_penalty, params.frequency_penalty
    early = request.end_ids and request.num_generated < params.min_tokens
    near = request.num_generated + _RING >= request.constrained_from
    return any((*penalties, params.logit_bias, early, near and request.constraint))


def _adjust(scores: Tensor, turn: SamplingRow) -> None:
    """Applies penalties, bias and `min_tokens` to one row, in place."""
    request, params = turn.request, turn.request.params

    def ids(values: Iterable[int]) -> Tensor:
        return upload(list(values), torch.int64, scores.device)

    def values(amounts: Iterable[float]) -> Tensor:
        return upload(list(amounts), scores.dtype, scores.device)

    # The lists in `params` can be as long as the vocabulary, so each is uploaded once.
    derived, reply = request.derived, [*request.tokens[request.prompt_len :], *turn.drafts]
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


def _mask(scores: Tensor, turn: SamplingRow, forks: dict[Request, TokenConstraint]) -> None:
    """A request's rows come in order. One after a forbidden draft fails, but is never kept."""
    if constraint := turn.request.constraint:
        with _constraining():
            if turn.drafts:
                constraint = forks[turn.request] = forks.get(turn.request) or constraint.fork()
                constraint.advance(turn.drafts[-1])
            constraint.mask(scores)


def _uniform(request: Request, position: int) -> float:
    return random.Random(f"{request.seed}/{position}").random()


def _settings(params: SamplingParams) -> tuple[float, ...]:
    """The temperature, top-k, top-p, min-p, and whether to draw from the sorted logits."""
    if _is_greedy(params):
        return 1, 1, 1, 0, True
    top_k = min(params.top_k, 2**31) if params.top_k and params.top_k > 0 else 2**31
    top_p = 1 if params.top_p is None else params.top_p
    return _temperature(params), top_k, top_p, params.min_p or 0, _is_truncated(params)


def _draw(scores: Tensor, settings: Tensor, sorts: bool) -> Tensor:
    """Inverts the cumulative distribution that is left after min-p, top-k and then top-p.

    Each row of `scores` has a maximum of zero. Without `sorts`, no row may be truncated.
    """
    size = scores.shape[1]
    temperature, top_k, top_p, min_p, truncated, uniform = settings.T[..., None]
    if sorts:
        ordered, order = scores.sort(descending=True, stable=True)
        scores = ordered.where(truncated > 0, scores)
    weights = (scores / temperature).exp()
    cumulative = _cumulative(weights.masked_fill_(weights < min_p, 0))
    total = cumulative.gather(1, top_k.clamp(max=size).long() - 1)
    if sorts:
        last = torch.searchsorted(cumulative, total * top_p).clamp(max=size - 1)
        total = cumulative.gather(1, last)
    index = torch.searchsorted(cumulative, total * uniform, right=True).clamp(max=size - 1)
    return (order.gather(1, index).where(truncated > 0, index) if sorts else index)[:, 0]


def _cumulative(weights: Tensor) -> Tensor:
    """Along each row, which is padded. In two levels, because a GPU scans a long row serially."""
    padded = F.pad(weights, (0, -weights.shape[1] % _SCAN_BLOCK))
    within = padded.unflatten(1, (-1, _SCAN_BLOCK)).cumsum(2)
    before = F.pad(within[:, :, -1].cumsum(1), (1, 0))[:, :-1, None]
    return (within + before).flatten(1)
