"""The offline Python API, with TensorRT-LLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.options import Options
from kimi_k3_vl.runner.engine import Engine
from kimi_k3_vl.runner.request import Logprobs, Request, SamplingParams, Token


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str  # empty if the checkpoint has no tokenizer
    token_ids: list[int]  # includes the token that ended the reply
    finish_reason: str | None
    stop_reason: int | str | None
    logprobs: list[Logprobs] | None
    generation_logits: Tensor | None  # fp32 [tokens, vocab] on the CPU, as the model gave them

    @classmethod
    def collect(cls, index: int, tokens: Sequence[Token]) -> Self:
        logits = [token.logits for token in tokens if token.logits is not None]
        return cls(
            index=index,
            text="".join(token.text for token in tokens),
            token_ids=[token.id for token in tokens],
            finish_reason=tokens[-1].finish_reason,
            stop_reason=tokens[-1].stop_reason,
            logprobs=[token.logprobs for token in tokens if token.logprobs] or None,
            generation_logits=torch.stack(logits) if logits else None,
        )


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]


class LLM:
    """Keyword arguments are the keys of the YAML file.

    Under `mpirun`, the constructor returns on rank 0 only, so the rest of a script runs once.
    """

    def __init__(self, model: str | Path, **options: Any) -> None:
        self.engine = Engine(model, Options.from_dict(options))
        self.tokenizer = self.engine.tokenizer

    def generate(
        self,
        inputs: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> Any:
        """A `RequestOutput` for one prompt, or a list of them for a list of prompts.

        A prompt is text, token ids, or a dict with `prompt` or `prompt_token_ids`.
        """
        inputs = inputs.tolist() if isinstance(inputs, Tensor | np.ndarray) else inputs
        single = not isinstance(inputs, list | tuple) or isinstance(next(iter(inputs), ""), Number)
        prompts = [_unwrap(prompt) for prompt in ([inputs] if single else inputs)]
        params = SamplingParams() if sampling_params is None else sampling_params
        params = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        if len(params) != len(prompts):
            raise RequestError(f"{len(prompts)} prompts came with {len(params)} sampling_params")
        groups = list(map(self.engine.prepare, prompts, params))
        tokens = self.run([request for group in groups for request in group])
        results = [
            RequestOutput(
                prompt=prompt if isinstance(prompt, str) else None,
                prompt_token_ids=group[0].tokens[: group[0].prompt_len],
                outputs=[CompletionOutput.collect(i, tokens[r]) for i, r in enumerate(group)],
            )
            for prompt, group in zip(prompts, groups, strict=True)
        ]
        return results[0] if single else results

    def run(self, requests: Sequence[Request]) -> dict[Request, list[Token]]:
        """Takes prepared requests to their ends. If one fails, the rest are abandoned."""
        tokens: dict[Request, list[Token]] = {request: [] for request in requests}
        try:
            for request in requests:
                self.engine.add(request)
            while not self.engine.scheduler.idle:
                for request, result in self.engine.step():
                    if not isinstance(result, Token):
                        raise result
                    tokens[request].append(result)
        finally:
            for request in requests:
                self.engine.abort(request)
        return tokens

    def shutdown(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _unwrap(prompt: Any) -> Any:
    if not isinstance(prompt, dict):
        return prompt
    if list(prompt) not in (["prompt"], ["prompt_token_ids"]):
        raise RequestError(
            f"a prompt dict must hold prompt or prompt_token_ids, not {list(prompt)}", "prompt"
        )
    return next(iter(prompt.values()))
