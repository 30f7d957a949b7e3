"""Turns a conversation into requests whose replies are constrained and parsed as they grow."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.chat.conversation import Conversation
from kimi_k3_vl.chat.grammar.constraint import Constraint, Grammars
from kimi_k3_vl.chat.images.inputs import MultimodalInputs
from kimi_k3_vl.chat.parser import ReplyParser
from kimi_k3_vl.chat.prompt import encode
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.runner.engine import Engine
from kimi_k3_vl.runner.request import Request, SamplingParams
from kimi_k3_vl.runner.transfer import upload

# Moonshot's. The limit counts reasoning, so a small one would give empty answers.
DEFAULT_SAMPLING: dict[str, Any] = {"max_tokens": 131_072, "temperature": 1.0, "top_p": 0.95}


class Chats:
    """Any thread may call these, so images and grammars are prepared off the decode loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._tokenizer = engine, engine.tokenizer
        self._grammars = engine.tokenizer and Grammars(engine.tokenizer, engine.config.vocab_size)

    def tokenize(
        self, conversation: Conversation, max_tokens: int
    ) -> tuple[list[int], MultimodalInputs]:
        """The prompt, with one placeholder for each image."""
        if not self._tokenizer:
            raise RequestError("messages need a tokenizer, and the checkpoint has none", "messages")
        multimodal = self._engine.images.multimodal()
        return encode(conversation, self._tokenizer, multimodal.add, max_tokens), multimodal

    def prepare(self, conversation: Conversation, params: SamplingParams) -> list[Request]:
        if params.max_tokens == 0:
            raise RequestError("max_tokens must be at least 1 in chat", "max_tokens")
        if params.include_stop_str_in_output:
            raise RequestError(
                "include_stop_str_in_output is not supported in chat", "include_stop_str_in_output"
            )
        tokens, multimodal = self.tokenize(conversation, self._engine.capacity.max_seq_len)
        assert self._tokenizer and self._grammars
        constraint = self._grammars.compile(conversation)
        if constraint and params.min_tokens:
            raise RequestError("min_tokens cannot hold back the end of a grammar", "min_tokens")
        requests = self._engine.prepare(tokens, params, multimodal, param="messages")
        for request in requests:
            request.reply = ReplyParser(self._tokenizer, conversation.first_channel, params.stop)
            request.constraint = _Masking(constraint.fork()) if constraint else None
        return requests


@dataclass(frozen=True)
class _Masking:
    constraint: Constraint

    def mask(self, logits: Tensor) -> None:
        forbidden = upload(~self.constraint.allowed(), torch.bool, logits.device)
        logits.masked_fill_(forbidden, -math.inf)

    def advance(self, token: int) -> None:
        self.constraint.advance(token)

    def fork(self) -> "_Masking":
        return _Masking(self.constraint.fork())
