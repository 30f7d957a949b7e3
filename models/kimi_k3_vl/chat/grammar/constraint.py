"""Holds a reply to its request's `response_format`, `tool_choice` and strict tools."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np
from packaging.version import Version

from kimi_k3_vl.chat.conversation import Conversation, Located
from kimi_k3_vl.chat.grammar.budget import MAX_CHOICES, Budget, SchemaError
from kimi_k3_vl.chat.grammar.turn import turn_grammar
from kimi_k3_vl.chat.markup import Markup
from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A reply's masks may take the first of these CPU times on average, and run ahead by the second.
MASK_SECONDS, _BURST_SECONDS = 0.02, 0.25
_STEP_FUEL = 1_000_000  # This bounds the lexer's work on one mask, to about 50 ms.
_LEXER_STATES = 100_000  # Each takes about 1 kB.

# llguidance's compiler recurses, on up to 11 kB a rule, and a stack overflow would end the process.
_STACK_BYTES = 256 << 20
_PREFIX_CHUNK = 32  # The lexer is refuelled by a mask after this many tokens of a partial message.


@dataclass(frozen=True)
class _Vocabulary:
    tokenizer: Tokenizer
    whole: "LLTokenizer"
    single_bytes: "LLTokenizer"  # It has the same ids, but only the control tokens and the bytes.
    byte_ids: list[int]
    ordinary: np.ndarray

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int) -> "_Vocabulary":
        from llguidance.tiktoken import lltokenizer_from_encoding
        from tiktoken import Encoding

        ids = {bytes([b]): tokenizer.bpe.encode_single_token(bytes([b])) for b in range(256)}
        control = dict(tokenizer.control_ids)
        bytewise = Encoding("bytes", pat_str="(?s:.)", mergeable_ranks=ids, special_tokens=control)
        count, ends = max(size, tokenizer.vocab_size), list(tokenizer.eos_ids)
        return cls(
            tokenizer,
            lltokenizer_from_encoding(tokenizer.bpe, n_vocab=count, eos_token=ends),
            lltokenizer_from_encoding(bytewise, n_vocab=count, eos_token=ends, slices=[]),
            list(ids.values()),
            ~np.array(list(map(tokenizer.is_control, range(size)))),
        )


class Constraint:
    """Which tokens may come next in one reply.

    Two matchers follow the reply. The second knows only single bytes, so its masks are cheap. It
    takes over if the first runs past a limit, and the reply then goes on a byte at a time.
    """

    def __init__(self, grammar: str, vocabulary: _Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._bytewise = _matcher(
            vocabulary.single_bytes, grammar, 4 * _STEP_FUEL, 10 * _LEXER_STATES
        )
        whole = _matcher(vocabulary.whole, grammar, _STEP_FUEL, _LEXER_STATES)
        self._whole: LLMatcher | None = whole
        self._credit = _BURST_SECONDS
        self._free_mask: np.ndarray | None = None

    def fork(self) -> "Constraint":
        other = copy.copy(self)
        other._bytewise = self._bytewise.deep_copy()
        other._whole = self._whole and self._whole.deep_copy()
        return other

    def allowed(self) -> np.ndarray:
        """bool [vocabulary]. Raises a SchemaError if the grammar has no way to go on."""
        if self._free_mask is not None:
            return self._free_mask
        start = time.thread_time()
        # Computing a mask also refuels a lexer, so the second matcher needs it even when unused.
        mask = self._bytewise.compute_bitmask()
        whole_mask = self._whole and self._whole.compute_bitmask()
        spent = min(time.thread_time() - start, _BURST_SECONDS / 4)  # One pause decides nothing.
        self._credit = min(self._credit + MASK_SECONDS, _BURST_SECONDS) - spent
        if self._whole and (self._whole.is_error() or self._credit < 0):
            self._whole, self._credit = None, _BURST_SECONDS
        if self._whole and whole_mask:
            mask = whole_mask
        elif self._bytewise.is_error() or self._credit < 0:
            detail = self._bytewise.get_error().partition("\n")[0][:300] or "it is too costly"
            raise SchemaError("the grammar cannot go on", detail)
        bits, size = np.frombuffer(mask, np.uint8), len(self._vocabulary.ordinary)
        return np.unpackbits(bits, count=size, bitorder="little").view(bool)

    def advance(self, token: int) -> None:
        vocabulary = self._vocabulary
        if not vocabulary.ordinary[token]:
            self._free_mask = None
            self._bytewise.consume_token(token)
        elif self._free_mask is None:
            data = vocabulary.tokenizer.token_bytes(token)
            self._bytewise.consume_tokens([vocabulary.byte_ids[byte] for byte in data])
        if self._whole and self._free_mask is None:
            self._whole.consume_token(token)

    def leave_free(self) -> None:
        """Until its first tag, the channel may hold any bytes and costs the matchers nothing."""
        self._free_mask = self.allowed() | self._vocabulary.ordinary


class Grammars:
    """Compiles constraints while the caller waits. llguidance is imported for the first one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._vocabulary: _Vocabulary | None = None

    def compile(self, chat: Conversation) -> Constraint | None:
        """None if the request leaves the reply free."""
        if not chat.is_constrained:
            return None
        # The package also installs beside TensorRT-LLM, which pins an older llguidance.
        if Version(found := version("llguidance")) < Version("1.9"):
            raise RequestError(
                f"constrained output needs llguidance 1.9 or later, and this server has {found}"
            )
        with ThreadPoolExecutor(1) as pool:
            with self._lock:
                if self._vocabulary is None:
                    self._vocabulary = _Vocabulary.of(self._tokenizer, self._vocab_size)
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = pool.submit(self._compile, chat, self._vocabulary)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, chat: Conversation, vocabulary: _Vocabulary) -> Constraint:
        budget, form = Budget(), chat.response_format
        parts = chat.prefill.parts if chat.prefill and form else ()
        prefix = "".join(part for part in parts if isinstance(part, str))
        try:
            grammar = turn_grammar(chat, Markup.of(self._tokenizer), budget, "\n" in prefix)
            constraint = Constraint(grammar, vocabulary)
            constraint.allowed()
        except SchemaError as error:
            source = form.schema if form else Located(None, "tools")
            raise source.refusal(str(error), error.cause) from None
        if chat.prefill and prefix:
            budget.grant(len(prefix))
            try:
                self._follow(constraint, prefix, budget)
            except SchemaError as error:
                problem = f"no reply that begins like this meets response_format: {error.cause}"
                raise chat.prefill.refusal(problem) from None
        if chat.first_channel == "think" or not form:
            constraint.leave_free()
        return constraint

    def _follow(self, constraint: Constraint, text: str, budget: Budget) -> None:
        for count, token in enumerate(self._tokenizer.encode(text, allow_control=False), 1):
            constraint.advance(token)
            if count % _PREFIX_CHUNK == 0:
                budget.spend()
                constraint.allowed()
        constraint.allowed()


def _matcher(tokens: "LLTokenizer", grammar: str, fuel: int, states: int) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(
        max_items_in_row=5 * MAX_CHOICES,
        step_max_items=50 * MAX_CHOICES,
        initial_lexer_fuel=10 * _STEP_FUEL,
        step_lexer_fuel=fuel,
        max_lexer_states=states,
        precompute_large_lexemes=False,
        verbose_errors=False,
    )
    return LLMatcher(tokens, grammar, log_level=0, limits=limits)
