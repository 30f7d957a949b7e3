"""Turns a conversation into requests whose replies are constrained and parsed as they grow."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.chat.budget import ThinkingBudget
from kimi_k3_vl.chat.conversation import Conversation
from kimi_k3_vl.chat.grammar.constraint import Constraint, Grammars
from kimi_k3_vl.chat.images.inputs import MultimodalInputs
from kimi_k3_vl.chat.parser import ReplyParser
from kimi_k3_vl.chat.prompt import encode
from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.runner.engine import Engine
from kimi_k3_vl.runner.request import Request, SamplingParams
from kimi_k3_vl.runner.transfer import upload

# These are Moonshot's defaults. The limit counts reasoning, so a small one gives empty answers.
DEFAULT_SAMPLING: dict[str, Any] = {"max_tokens": 131_072, "temperature": 1.0, "top_p": 0.95}


class Chats:
    """Any thread may call these, so images and grammars are prepared off the decode loop.

    `prepare` takes all three steps. A server takes them one by one, each on suitable threads.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._grammars = engine.tokenizer and Grammars(engine.tokenizer, engine.config.vocab_size)

    @property
    def tokenizer(self) -> Tokenizer:
        if not self._engine.tokenizer:
            raise RequestError("messages need a tokenizer, and the checkpoint has none", "messages")
        return self._engine.tokenizer

    def prepare(self, chat: Conversation, params: SamplingParams) -> list[Request]:
        check_sampling(chat, params)
        multimodal = self._engine.images.multimodal()
        tokens = self.tokenize(chat, multimodal)
        return self.requests(chat, params, tokens, multimodal, self.compile(chat))

    def tokenize(self, chat: Conversation, multimodal: MultimodalInputs) -> list[int]:
        """The prompt, with one placeholder for each image, which is added to `multimodal`."""
        check = partial(self._engine.intake.check_length, param=chat.path)
        tokens = encode(chat, self.tokenizer, multimodal.add, partial(check, exact=False))
        check(len(tokens) + multimodal.extra_tokens)
        return tokens

    def compile(self, chat: Conversation) -> Constraint | None:
        assert self._grammars
        return self._grammars.compile(chat)

    def requests(
        self,
        chat: Conversation,
        params: SamplingParams,
        tokens: list[int],
        multimodal: MultimodalInputs,
        grammar: Constraint | None,
    ) -> list[Request]:
        """Decodes the images, and gives each choice its own parser and constraint."""
        requests = self._engine.prepare(tokens, params, multimodal, chat.path)
        constraint: Constraint | ThinkingBudget | None = grammar
        budget, vocab_size = chat.thinking_budget, self._engine.config.vocab_size
        if budget is not None and chat.first_channel == "think":
            constraint = ThinkingBudget(budget, self.tokenizer, vocab_size, grammar)
        for request in requests:
            request.reply = ReplyParser(self.tokenizer, chat.first_channel, params.stop)
            request.constraint = _Masking(constraint.fork()) if constraint else None
            request.constrained_from = 0 if grammar else budget or 0
        return requests


def check_sampling(chat: Conversation, params: SamplingParams) -> None:
    """Refuses the settings that only a plain completion can honour."""
    if params.max_tokens == 0:
        raise RequestError("max_tokens must be at least 1 in chat", "max_tokens")
    if params.include_stop_str_in_output:
        raise RequestError(
            "include_stop_str_in_output is not supported in chat", "include_stop_str_in_output"
        )
    if chat.is_constrained and params.min_tokens:
        raise RequestError("min_tokens cannot hold back the end of a grammar", "min_tokens")


@dataclass(frozen=True)
class _Masking:
    constraint: Constraint | ThinkingBudget

    def mask(self, logits: Tensor) -> None:
        forbidden = upload(~self.constraint.allowed(), torch.bool, logits.device)
        logits.masked_fill_(forbidden, -math.inf)

    def advance(self, token: int) -> None:
        self.constraint.advance(token)

    def fork(self) -> "_Masking":
        return _Masking(self.constraint.fork())
