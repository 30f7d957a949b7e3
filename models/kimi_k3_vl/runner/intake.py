"""Checks a prompt and its parameters, and turns them into requests for the engine."""

import operator
import secrets
from collections.abc import Iterable
from pathlib import Path

from kimi_k3_vl.chat.detokenizer import Detokenizer
from kimi_k3_vl.chat.images.inputs import MultimodalInputs
from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.config.model import ModelConfig, read_json
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.errors import ConfigError, RequestError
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
        tokens = self._prompt_ids(
            prompt, multimodal.num_tokens - len(multimodal) if multimodal else 0, param
        )
        self._check_ids(params.stop_token_ids, "stop_token_ids")
        self._check_ids(params.logit_bias, "logit_bias")
        if params.stop and not self.tokenizer:
            raise RequestError("the checkpoint has no tokenizer: use stop_token_ids", "stop")
        longest = self.capacity.max_seq_len
        max_tokens = params.max_tokens or longest
        if params.min_tokens > max_tokens:
            raise RequestError(f"min_tokens must be at most {max_tokens}", "min_tokens")
        end_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.eos_ids)
        tokens, images = (
            self.images.place(tokens, multimodal, param) if multimodal else (tokens, [])
        )
        seed = secrets.token_hex() if params.seed is None else params.seed
        requests = [
            Request(
                tokens=list(tokens),
                prompt_len=len(tokens),
                max_len=min(len(tokens) + max_tokens, longest),
                params=params,
                end_ids=end_ids,
                seed=f"{seed}/{choice}",
                text=self._detokenizer(params),
                images=images,
            )
            for choice in range(params.n)
        ]
        for request in requests if self.capacity.snapshots else ():
            request.page_keys(len(tokens))  # here, so that no step waits for the hashing
        return requests

    def _detokenizer(self, params: SamplingParams) -> Detokenizer | None:
        return self.tokenizer and Detokenizer(
            self.tokenizer,
            params.stop,
            params.skip_special_tokens,
            params.include_stop_str_in_output,
        )

    def _prompt_ids(self, prompt: str | Iterable[int], growth: int, param: str) -> list[int]:
        """`growth` is how many tokens the prompt gains when its images are expanded."""
        most = self.capacity.max_seq_len - 1
        rule = f"max_seq_len is {most + 1}, and the reply needs at least one"
        if not self.options.enable_chunked_prefill and self.capacity.max_num_tokens < most:
            most = self.capacity.max_num_tokens
            rule = f"max_num_tokens is {most}, and enable_chunked_prefill is off"
        if not isinstance(prompt, str):
            tokens = self._check_ids(prompt, param)
        elif not self.tokenizer:
            raise RequestError("the checkpoint has no tokenizer: send token ids", "prompt")
        elif len(prompt) > most * self.tokenizer.longest_token:
            raise RequestError(f"the prompt has more than {most} tokens, but {rule}", "prompt")
        else:
            tokens = self._check_ids(self.tokenizer.encode(prompt), "prompt")
        if not tokens:
            raise RequestError("the prompt is empty", "prompt")
        if (length := len(tokens) + growth) > most:
            raise RequestError(f"the prompt has {length} tokens, but {rule}", param)
        return tokens

    def _check_ids(self, values: Iterable[int], param: str) -> list[int]:
        try:
            ids = list(map(operator.index, values))
        except TypeError as error:
            raise RequestError(f"{param} must hold token ids: {error}", param) from None
        size = self.config.vocab_size
        for token in ids:
            if not 0 <= token < size:
                raise RequestError(f"{param} has token id {token}, outside 0 to {size - 1}", param)
        return ids

    def _read_eos_ids(self) -> frozenset[int]:
        """The configs and the tokenizer name different ends, and each of them counts."""
        path = self.directory / "generation_config.json"
        listed = read_json(path).get("eos_token_id") if path.exists() else None
        ids = [*self.config.eos_token_ids, *(listed if isinstance(listed, list) else [listed])]
        ids += self.tokenizer.eos_ids if self.tokenizer else ()
        return frozenset(t for t in ids if isinstance(t, int) and 0 <= t < self.config.vocab_size)
