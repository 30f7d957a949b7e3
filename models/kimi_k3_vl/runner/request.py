"""What a caller asks for, a request's progress, and the tokens that come back."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, Protocol

import numpy as np
import pydantic
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WrapValidator,
    field_validator,
)

from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE
from kimi_k3_vl.errors import GenerationError as GenerationError
from kimi_k3_vl.runner.spec.acceptance import Acceptance

if TYPE_CHECKING:
    from torch import Tensor

    from kimi_k3_vl.chat.detokenizer import Detokenizer
    from kimi_k3_vl.chat.events import Event
    from kimi_k3_vl.chat.images.preprocess import Picture
    from kimi_k3_vl.chat.parser import ReplyParser

MAX_LISTED_IDS = 1 << 18  # `stop_token_ids` and `logit_bias` can each list K3's whole vocabulary.
NO_TOKEN = -1  # This is the id of the one result of a request whose `max_tokens` is 0.

_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Bias = dict[int, Annotated[float, Field(ge=-100, le=100)]]
_StopIds = Annotated[list[int], Field(max_length=MAX_LISTED_IDS, fail_fast=True)]
_Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else [] if stop is None else stop),
]


def _check_bias(bias: Any, validate: Callable[[Any], dict[int, float]]) -> dict[int, float]:
    """Validates in batches, because pydantic would build an error for every bad entry of a dict."""
    rule = f"it must map at most {MAX_LISTED_IDS} token ids to numbers from -100 to 100"
    if not isinstance(bias, Mapping) or len(bias) > MAX_LISTED_IDS:
        raise ValueError(rule)
    entries, checked = iter(bias.items()), dict[int, float]()
    try:
        while batch := dict(islice(entries, 256)):
            checked |= validate(batch)
    except pydantic.ValidationError:
        raise ValueError(rule) from None
    return checked


@pydantic.dataclasses.dataclass(
    frozen=True, kw_only=True, config=ConfigDict(extra="forbid", allow_inf_nan=False)
)
class SamplingParams:
    """As in TensorRT-LLM, decoding is greedy unless temperature, top_p, top_k or min_p is given."""

    prompt_logprobs: _Alternatives | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = 32  # None runs to the end of the context.
    min_tokens: Annotated[int, Field(ge=0)] = 0
    n: Annotated[int, Field(ge=1, le=128)] = 1
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # 0 and -1 keep every token.
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[_Bias, WrapValidator(_check_bias)] = field(default_factory=dict)
    stop: _Stops = field(default_factory=list)
    stop_token_ids: _StopIds = field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: _Alternatives | None = None
    return_generation_logits: bool = False

    @field_validator("max_tokens")
    @classmethod
    def _asks_for_something(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value == 0 and info.data.get("prompt_logprobs") is None:
            raise ValueError("it can be 0 only when the prompt is scored or echoed")
        return value


class TokenConstraint(Protocol):
    """Restricts what one request may generate. An exception from it fails that request alone."""

    def mask(self, logits: Tensor) -> None:
        """Set the forbidden entries of `logits`, fp32 [vocab] on the model's device, to -inf.

        The step is still running, so waiting for the device here delays the next one.
        """

    def advance(self, token: int) -> None:
        """Takes each token that was chosen, in order."""

    def fork(self) -> TokenConstraint:
        """An independent copy, which is led through drafts. Only speculation calls this."""


@dataclass(frozen=True)
class Logprobs:
    """These come from the model's own distribution, before penalties, masks and temperature."""

    chosen: float
    top: dict[int, float]  # likeliest first


@dataclass(frozen=True)
class Token:
    id: int
    text: str = ""  # what this token releases, which may include text held back before it
    logprobs: Logprobs | None = None
    logits: Tensor | None = None
    finish_reason: str | None = None  # "stop", "length" or, in chat, "tool_calls"
    stop_reason: int | str | None = None  # the stop id or string; None for the end of sequence
    events: Sequence[Event] = ()  # In chat, these are what the token adds to the reply.
    is_reasoning: bool = False


def generated(results: Iterable[Token]) -> list[Token]:
    """Drops the result that only reports the end of a request whose `max_tokens` is 0."""
    return [token for token in results if token.id != NO_TOKEN]


@dataclass
class PlacedImage:
    """An image and its place in a prompt. The choices of that prompt share it."""

    start: int  # the position of its first token
    picture: Picture
    digest: bytes  # of its shape and all its pixels
    embeddings: Tensor | None = None  # [tokens, hidden] on the CPU, once it has been encoded


@dataclass(eq=False)
class Request:
    """One continuation of a prompt. A call with `n` above 1 makes that many."""

    # The prompt comes first, then what has been generated. The choices of a prompt share one list
    # until each gets its first token (copy-on-write).
    tokens: list[int]
    prompt_len: int
    max_len: int
    params: SamplingParams
    end_ids: frozenset[int]
    seed: str
    text: Detokenizer | None = None
    constraint: TokenConstraint | None = None
    constrained_from: int = 0  # The constraint forbids nothing before this many generated tokens.
    reply: ReplyParser | None = None  # In chat, this takes the place of `text`.
    images: Sequence[PlacedImage] = ()
    cached_tokens: int | None = None  # how much of the prompt was reused; None until it first runs
    acceptance: Acceptance = field(default_factory=Acceptance)
    # If `params.prompt_logprobs` is set, the engine adds an entry for each prompt token after the
    # first, before it returns the request's first result.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    # The sampler keeps what it derives from `params` here. The requests of a call share the dict.
    derived: dict[str, Any] = field(default_factory=dict)
    _keys: list[bytes] = field(default_factory=list)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    @cached_property
    def distinct_prompt_ids(self) -> np.ndarray:
        return np.fromiter(set(self.tokens[: self.prompt_len]), np.int64)

    def choice(self, seed: str, text: Detokenizer | None) -> Request:
        """Another request for this prompt, which shares its tokens, images and page hashes."""
        return replace(self, seed=seed, text=text, acceptance=Acceptance(), prompt_logprobs=[])

    def append(self, token: int) -> None:
        if self.num_generated:
            self.tokens.append(token)
        else:
            self.tokens, self._keys = [*self.tokens, token], list(self._keys)

    def page_keys(self, length: int) -> list[bytes]:
        """For each whole page of the first `length` tokens, a hash of all input up to its end."""
        keys, count = self._keys, length // TOKENS_PER_PAGE
        for page in range(len(keys), count):
            start, stop = page * TOKENS_PER_PAGE, (page + 1) * TOKENS_PER_PAGE
            digest = hashlib.sha256(keys[-1] if keys else bytes(32))
            digest.update(array("I", self.tokens[start:stop]))
            for image in self.images:
                if start <= image.start < stop:
                    digest.update(image.start.to_bytes(8) + image.digest)
            keys.append(digest.digest())
        return keys[:count]
