"""What a caller asks for, a request's progress, and the tokens that come back."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Protocol

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field

from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE
from kimi_k3_vl.errors import GenerationError as GenerationError
from kimi_k3_vl.runner.spec.acceptance import Acceptance

if TYPE_CHECKING:
    from torch import Tensor

    from kimi_k3_vl.chat.detokenizer import Detokenizer
    from kimi_k3_vl.chat.images.preprocess import Picture
    from kimi_k3_vl.chat.parser import Delta, ReplyParser


_Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else [] if stop is None else stop),
]


@pydantic.dataclasses.dataclass(
    frozen=True, kw_only=True, config=ConfigDict(extra="forbid", allow_inf_nan=False)
)
class SamplingParams:
    """As in TensorRT-LLM, decoding is greedy unless temperature, top_p or top_k is given."""

    max_tokens: Annotated[int, Field(ge=1)] | None = 32  # None runs to the end of the context
    min_tokens: Annotated[int, Field(ge=0)] = 0
    n: Annotated[int, Field(ge=1, le=128)] = 1
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # 0 and -1 keep every token
    seed: int | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = field(default_factory=dict)
    stop: _Stops = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None  # how many alternatives
    return_generation_logits: bool = False


class TokenConstraint(Protocol):
    """Capacity what one request may generate. An exception from it fails that request alone."""

    def mask(self, logits: Tensor) -> None:
        """Set the forbidden entries of `logits`, fp32 [vocab] on the model's device, to -inf.

        The step is still running, so waiting for the device here delays the next one.
        """

    def advance(self, token: int) -> None:
        """Told each token that was chosen, in order."""

    def fork(self) -> TokenConstraint:
        """An independent copy, which is led through drafts. Only speculation calls this."""


@dataclass(frozen=True)
class Logprobs:
    """Under the model's own distribution: before penalties, masks and temperature."""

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
    deltas: Sequence[Delta] = ()  # in chat, what this token adds to the message
    is_reasoning: bool = False


@dataclass
class PlacedImage:
    """Shared by the choices of one prompt."""

    start: int  # the position of its first token
    picture: Picture
    digest: bytes  # of its shape and all its pixels
    embeddings: Tensor | None = None  # [tokens, hidden] on the CPU, once it has been encoded


@dataclass(eq=False)
class Request:
    """One continuation of a prompt. A call with `n` above 1 makes that many."""

    tokens: list[int]  # the prompt, then what has been generated
    prompt_len: int
    max_len: int
    params: SamplingParams
    end_ids: frozenset[int]
    seed: str
    text: Detokenizer | None = None
    constraint: TokenConstraint | None = None
    reply: ReplyParser | None = None  # in chat, takes the place of `text`
    images: Sequence[PlacedImage] = ()
    cached_tokens: int | None = None  # how much of the prompt was reused; None until it first runs
    acceptance: Acceptance = field(default_factory=Acceptance)
    _keys: list[bytes] = field(default_factory=list, init=False)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    def page_keys(self, length: int) -> list[bytes]:
        """For each whole page of the first `length` tokens, a hash of all input up to its end."""
        keys, count = self._keys, length // TOKENS_PER_PAGE
        for page in range(len(keys), count):
            start, stop = page * TOKENS_PER_PAGE, (page + 1) * TOKENS_PER_PAGE
            digest = hashlib.sha256(keys[-1] if keys else bytes(32))
            digest.update(array("i", self.tokens[start:stop]))
            for image in self.images:
                if start <= image.start < stop:
                    digest.update(image.start.to_bytes(8) + image.digest)
            keys.append(digest.digest())
        return keys[:count]
