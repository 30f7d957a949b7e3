"""Checks a prompt and its parameters, and turns them into requests for the engine."""

import contextlib
import operator
import secrets
from array import array
from collections.abc import Callable, Iterable, Sized
from pathlib import Path
from typing import Any

import numpy as np

from kimi_k3_vl.chat.detokenizer import Detokenizer
from kimi_k3_vl.chat.images.inputs import MultimodalInputs
from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.config.model import ModelConfig, read_json
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.errors import ConfigError, ContextLengthError, RequestError
from kimi_k3_vl.runner.images import ImageIntake
from kimi_k3_vl.runner.request import Request, SamplingParams
from kimi_k3_vl.runner.scheduler.output import Capacity


class Intake:
    """It is built before the weights load, so that a bad tokenizer shows at once. Any thread may
    call `prepare`."""

    capacity: Capacity  # The engine sets this once the caches have their size.

    def __init__(self, directory: Path, config: ModelConfig, options: Options) -> None:
        self.directory, self.config, self.options = directory, config, options
        self.tokenizer = Tokenizer.load(options.tokenizer or directory)
        if options.tokenizer and not self.tokenizer:
            raise ConfigError(f"option tokenizer is {options.tokenizer}: it has no tiktoken.model")
        self.eos_ids = self._read_eos_ids()
        self.images = ImageIntake(directory, config, options)

    def prepare(
        self,
        prompt: str | Iterable[int],
        params: SamplingParams,
        multimodal: MultimodalInputs | None = None,
        param: str = "prompt",
    ) -> list[Request]:
        """Checks a prompt and makes its `params.n` requests, which are not yet queued.

        The prompt has one placeholder for each image of `multimodal`. Errors call it `param`.
        """
        return self.preparer(params)(prompt, multimodal, param)

    def preparer(self, params: SamplingParams) -> Callable[..., list[Request]]:
        """`prepare` for many prompts, whose requests share all that follows from `params`."""
        self._check_ids(params.stop_token_ids, "stop_token_ids")
        self._check_ids(params.logit_bias, "logit_bias")
        if params.stop and not self.tokenizer:
            raise RequestError("the checkpoint has no tokenizer: use stop_token_ids", "stop")
        longest = self.capacity.max_seq_len
        max_tokens = longest if params.max_tokens is None else params.max_tokens
        if params.min_tokens > max_tokens:
            raise RequestError(f"min_tokens must be at most {max_tokens}", "min_tokens")
        end_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.eos_ids)
        derived: dict[str, Any] = {}

        def prepare(
            prompt: str | Iterable[int],
            multimodal: MultimodalInputs | None = None,
            param: str = "prompt",
        ) -> list[Request]:
            tokens = self._prompt_ids(prompt, param)
            self.check_length(len(tokens) + (multimodal.extra_tokens if multimodal else 0), param)
            tokens, images = (
                self.images.place(tokens, multimodal, param) if multimodal else (tokens, [])
            )
            # The engine samples one token even if `max_tokens` is 0, and `append_token` hides it.
            max_len = min(len(tokens) + max(max_tokens, 1), longest)
            first = Request(
                tokens, len(tokens), max_len, params, end_ids, "", images=images, derived=derived
            )
            if self.capacity.snapshots:
                first.page_keys(len(tokens))  # No step should have to wait for the hashing.
            seed = secrets.token_hex() if params.seed is None else params.seed
            return [first.choice(f"{seed}/{n}", self._detokenizer(params)) for n in range(params.n)]

        return prepare

    def check_length(self, length: int, param: str, exact: bool = True) -> None:
        """Refuses a prompt that is too long. Unless `exact`, it may be longer still."""
        limit = self.capacity.max_seq_len
        # Agents drop as much as the error says is too much, so counting goes a little further.
        slack = 0 if exact else limit // 4
        if length >= limit + slack:
            rule = f"max_seq_len is {limit}, and the reply needs at least one"
            raise ContextLengthError(length, exact, limit, rule, param)
        limit = self.capacity.max_num_tokens
        if not self.options.enable_chunked_prefill and length > limit + slack:
            rule = f"max_num_tokens is {limit}, and enable_chunked_prefill is off"
            raise ContextLengthError(length, exact, limit, rule, param)

    def _detokenizer(self, params: SamplingParams) -> Detokenizer | None:
        if self.tokenizer is None:
            return None
        return Detokenizer(
            self.tokenizer,
            params.stop,
            params.skip_special_tokens,
            params.include_stop_str_in_output,
        )

    def _prompt_ids(self, prompt: str | Iterable[int], param: str) -> list[int]:
        if isinstance(prompt, str):
            if not self.tokenizer:
                raise RequestError("the checkpoint has no tokenizer: send token ids", param)
            blocks, prompt = self.tokenizer.encode_blocks(prompt, allow_control=True), []
            for block in blocks:
                prompt += block
                self.check_length(len(prompt), param, exact=False)
        elif isinstance(prompt, Sized):
            self.check_length(len(prompt), param)
        if not (tokens := self._check_ids(prompt, param)):
            raise RequestError("the prompt is empty", param)
        return tokens

    def _check_ids(self, values: Iterable[int], param: str) -> list[int]:
        size = self.config.vocab_size
        try:
            ids = list(values)
            # An agent sends its whole history each turn, so valid ids get no loop in Python.
            with contextlib.suppress(OverflowError):
                packed = array("I", ids)
                if np.asarray(packed).max(initial=0) < size:
                    return packed.tolist()
            token = next(n for n in map(operator.index, ids) if not 0 <= n < size)
        except TypeError as error:
            raise RequestError(f"{param} must hold token ids: {error}", param) from None
        cause = f"{param} has a token id outside 0 to {size - 1}"
        raise RequestError(f"{param} has token id {token}, outside 0 to {size - 1}", param, cause)

    def _read_eos_ids(self) -> frozenset[int]:
        """The configs and the tokenizer name different ends, and each of them counts."""
        path = self.directory / "generation_config.json"
        listed = read_json(path).get("eos_token_id") if path.exists() else None
        ids = [*self.config.eos_token_ids, *(listed if isinstance(listed, list) else [listed])]
        ids += self.tokenizer.eos_ids if self.tokenizer else ()
        return frozenset(t for t in ids if isinstance(t, int) and 0 <= t < self.config.vocab_size)
