"""The offline Python API, with TensorRT-LLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from kimi_k3_vl.chat.conversation import Located
from kimi_k3_vl.chat.openai_format import CONVERSATION_FIELDS, assemble, parse_conversation
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.runner.chat import DEFAULT_SAMPLING, Chats
from kimi_k3_vl.runner.engine import Engine
from kimi_k3_vl.runner.request import Logprobs, Request, SamplingParams, Token, generated
from kimi_k3_vl.runner.spec.acceptance import Acceptance


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str  # empty if the checkpoint has no tokenizer
    token_ids: list[int]  # includes the token that ended the reply
    finish_reason: str | None
    stop_reason: int | str | None
    logprobs: list[Logprobs] | None
    generation_logits: Tensor | None  # fp32 [tokens, vocab] on the CPU, as the model gave them
    message: dict[str, Any] | None  # in chat, the assistant's message; `text` is its content
    acceptance: Acceptance  # of its drafts
    # There is an entry for each prompt token after the first, if they were asked for.
    prompt_logprobs: list[Logprobs] | None = None

    @classmethod
    def collect(cls, index: int, request: Request, results: Sequence[Token]) -> Self:
        chat, tokens = bool(request.reply), generated(results)
        scored = request.params.prompt_logprobs is not None
        logits = [token.logits for token in tokens if token.logits is not None]
        return cls(
            index=index,
            text="".join(token.text for token in tokens),
            token_ids=[token.id for token in tokens],
            finish_reason=results[-1].finish_reason,
            stop_reason=results[-1].stop_reason,
            logprobs=[token.logprobs for token in tokens if token.logprobs] or None,
            generation_logits=torch.stack(logits) if logits else None,
            message=assemble(e for token in tokens for e in token.events) if chat else None,
            acceptance=request.acceptance,
            prompt_logprobs=request.prompt_logprobs if scored else None,
        )


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    cached_tokens: int  # of the prompt, which were reused and not prefilled

    @property
    def prompt_logprobs(self) -> list[Logprobs] | None:
        return self.outputs[0].prompt_logprobs


class LLM:
    """Keyword arguments are the keys of the YAML file.

    Under `mpirun`, the constructor returns on rank 0 only, so the rest of a script runs once.
    """

    def __init__(self, model: str | Path, **options: Any) -> None:
        self.engine = Engine(model, Options.from_dict(options))
        self.tokenizer = self.engine.tokenizer
        self._chats = Chats(self.engine)

    def generate(
        self,
        inputs: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> Any:
        """A `RequestOutput` for one prompt, or a list of them for a list of prompts.

        A prompt is text, token ids, or a dict with `prompt` or `prompt_token_ids`. The dict may
        add `multi_modal_data={"image": [...]}`, with one placeholder in the prompt for each image.
        """
        inputs = inputs.tolist() if isinstance(inputs, Tensor | np.ndarray) else inputs
        single = not isinstance(inputs, list | tuple) or isinstance(next(iter(inputs), ""), Number)
        prompts = [_unwrap(prompt) for prompt in ([inputs] if single else inputs)]
        params = _for_each(
            prompts, SamplingParams() if sampling_params is None else sampling_params
        )
        groups = []
        for (prompt, images), settings in zip(prompts, params, strict=True):
            multimodal = self.engine.images.multimodal()
            for image in images:
                multimodal.add(image)
            groups.append(self.engine.prepare(prompt, settings, multimodal))
        results = self._outputs(
            [text if isinstance(text, str) else None for text, _ in prompts], groups
        )
        return results[0] if single else results

    def chat(
        self,
        messages: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        **fields: Any,
    ) -> Any:
        """A `RequestOutput` for one list of messages, or a list of them for a list of such lists.

        `fields` are those of a chat request, such as `tools` and `reasoning_effort`.
        """
        if unknown := sorted(fields.keys() - CONVERSATION_FIELDS):
            raise RequestError(f"{unknown[0]} is not a field of a conversation", unknown[0])
        single = not (isinstance(messages, list) and messages and isinstance(messages[0], list))
        chats = [
            parse_conversation({"messages": each, **fields})
            for each in ([messages] if single else messages)
        ]
        if sampling_params is None:
            sampling_params = SamplingParams(**DEFAULT_SAMPLING)
        groups = list(map(self._chats.prepare, chats, _for_each(chats, sampling_params)))
        results = self._outputs([None] * len(groups), groups)
        return results[0] if single else results

    def _outputs(self, texts: list[str | None], groups: list[list[Request]]) -> list[RequestOutput]:
        tokens = self.run([request for group in groups for request in group])
        return [
            RequestOutput(
                prompt=text,
                prompt_token_ids=group[0].tokens[: group[0].prompt_len],
                outputs=[
                    CompletionOutput.collect(index, request, tokens[request])
                    for index, request in enumerate(group)
                ],
                cached_tokens=group[0].cached_tokens or 0,
            )
            for text, group in zip(texts, groups, strict=True)
        ]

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


def _for_each(
    prompts: list[Any], params: SamplingParams | Sequence[SamplingParams]
) -> Sequence[SamplingParams]:
    if isinstance(params, SamplingParams):
        return [params] * len(prompts)
    if len(params) != len(prompts):
        raise RequestError(f"{len(prompts)} prompts came with {len(params)} sampling_params")
    return params


def _unwrap(prompt: Any) -> tuple[Any, list[Located]]:
    """The text or ids, and the images."""
    if not isinstance(prompt, dict):
        return prompt, []
    keys = [key for key in prompt if key != "multi_modal_data"]
    if keys not in (["prompt"], ["prompt_token_ids"]):
        raise RequestError(
            f"a prompt dict must hold prompt or prompt_token_ids, not {keys}", "prompt"
        )
    data = prompt.get("multi_modal_data") or {}
    if not isinstance(data, dict) or data.keys() - {"image"}:
        raise Located(data, "multi_modal_data").refusal("its only key is image")
    images, path = data.get("image"), "multi_modal_data.image"
    if not isinstance(images, list | None):
        return prompt[keys[0]], [Located(images, path)]
    return prompt[keys[0]], [Located(each, f"{path}[{n}]") for n, each in enumerate(images or ())]
