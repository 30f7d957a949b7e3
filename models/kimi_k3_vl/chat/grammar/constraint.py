"""Holds a reply to its request's `response_format`, `tool_choice` and strict tools."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
from packaging.version import Version

from kimi_k3_vl.chat.conversation import Conversation, Located, ResponseFormat, Tool
from kimi_k3_vl.chat.grammar.rules import TEXT, Rules, literal
from kimi_k3_vl.chat.grammar.schema import Inexpressible, for_compiler, measure, types_of
from kimi_k3_vl.chat.markup import Markup
from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_PROPERTIES = 5000  # in all of a request's strict schemas; compiling takes quadratic time
MAX_REFERENCE_DEPTH = 10_000

# The compiler recurses, on up to 9 kB a level, and a stack overflow would end the process.
_STACK_BYTES = 256 << 20
_WAY_OUT = "A schema with strict set to false is not enforced"
_INDENTATION = r"[ \t\r\n]{1,64}"


class Constraint:
    """Which tokens may come next in one reply."""

    def __init__(self, matcher: "LLMatcher", ordinary: np.ndarray, free: bool) -> None:
        self._matcher = matcher
        self._ordinary = ordinary
        # Until its first tag, a free channel may hold any bytes and costs the matcher nothing.
        self._free_mask = self._compute() | ordinary if free else None

    def fork(self) -> "Constraint":
        other = Constraint(self._matcher.deep_copy(), self._ordinary, free=False)
        other._free_mask = self._free_mask
        return other

    def allowed(self) -> np.ndarray:
        """bool [vocabulary]. Raises a RequestError if the grammar has no way to go on."""
        return self._compute() if self._free_mask is None else self._free_mask

    def advance(self, token: int) -> None:
        if self._free_mask is None or not self._ordinary[token]:
            self._free_mask = None
            self._matcher.consume_token(token)

    def _compute(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise RequestError(f"the grammar cannot go on: {_summary(self._matcher.get_error())}")
        return np.unpackbits(bits, count=len(self._ordinary), bitorder="little").view(bool)


class Grammars:
    """Compiles constraints while the caller waits. llguidance is imported for the first one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._tables: tuple[LLTokenizer, np.ndarray] | None = None

    def compile(self, chat: Conversation) -> Constraint | None:
        """None if the request leaves the reply free."""
        if not chat.is_constrained:
            return None
        _check_sizes(chat)
        with ThreadPoolExecutor(1) as pool:
            with self._lock:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = pool.submit(self._compile, chat)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, chat: Conversation) -> Constraint:
        rules = Rules(Markup.of(self._tokenizer))
        prefix = (
            "".join(p for p in chat.prefill.parts if isinstance(p, str)) if chat.prefill else ""
        )
        content = None
        if chat.response_format:
            content = self._content(rules, chat.response_format, indented="\n" in prefix)
        calls = [rules.call(t.name, self._arguments(rules, t)) for t in chat.callable_tools]
        matcher = self._matcher(rules.grammar(_turn(rules, chat, content, calls)))
        if matcher.is_error():
            raise Located(None, "tools").refusal(_summary(matcher.get_error()))
        if content and chat.prefill:
            matcher.consume_tokens(self._tokenizer.encode(prefix, allow_control=False))
            if matcher.is_error():
                raise chat.prefill.refusal("no reply that begins like this meets response_format")
        free = chat.first_channel == "think" or content is None
        return Constraint(matcher, self._load()[1], free)

    def _content(self, rules: Rules, form: ResponseFormat, indented: bool) -> str:
        if form.strict:
            schema = for_compiler(form.schema.value)
            self._check(form.schema, Rules.json, schema)
        else:
            schema = {"type": "object"} if form.schema.value.get("type") == "object" else {}
        return rules.json(schema, _INDENTATION) if indented else rules.json(schema)

    def _arguments(self, rules: Rules, tool: Tool) -> str:
        if not tool.strict:
            return rules.typed_elements({})
        if tool.parameters.value is None:
            return '""'
        schema = for_compiler(tool.parameters.value)
        self._check(tool.parameters, Rules.json, schema)
        if "object" not in types_of([schema]):
            raise tool.parameters.refusal("a tool's arguments are an object")
        try:
            self._check(tool.parameters, Rules.typed_elements, schema)
            return rules.typed_elements(schema)
        except (Inexpressible, RequestError):
            self._check(tool.parameters, Rules.json_element, schema)
            return rules.json_element(schema)

    def _check(self, source: Located, form: Callable[..., str], schema: dict[str, Any]) -> None:
        """Compiles one schema alone, so that a refusal can say which."""
        from llguidance import LLMatcher

        rules = Rules(Markup.of(self._tokenizer))
        grammar = rules.grammar(form(rules, schema))
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, self._load()[0])
        if failed:
            raise source.refusal(f"{_summary(messages[0])}. {_WAY_OUT}")

    def _matcher(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._load()[0], grammar, log_level=0, limits=limits)

    def _load(self) -> "tuple[LLTokenizer, np.ndarray]":
        """The library's view of the vocabulary, and which of its tokens are ordinary."""
        from llguidance.tiktoken import lltokenizer_from_encoding

        # The package also installs beside TensorRT-LLM, which pins an older llguidance.
        if Version(found := version("llguidance")) < Version("1.9"):
            raise RequestError(
                f"constrained output needs llguidance 1.9 or later, and this server has {found}"
            )
        with self._lock:
            if self._tables is None:
                tokenizer, size = self._tokenizer, self._vocab_size
                tokens = lltokenizer_from_encoding(
                    tokenizer.bpe,
                    n_vocab=max(size, tokenizer.vocab_size),
                    eos_token=list(tokenizer.eos_ids),
                )
                self._tables = tokens, ~np.array(list(map(tokenizer.is_control, range(size))))
            return self._tables


def _check_sizes(chat: Conversation) -> None:
    schemas = [tool.parameters for tool in chat.callable_tools if tool.strict]
    if chat.response_format and chat.response_format.strict:
        schemas.append(chat.response_format.schema)
    total = 0
    for schema in schemas:
        properties, depth = measure(schema.value)
        if (total := total + properties) > MAX_PROPERTIES:
            raise schema.refusal(
                f"the request's strict schemas have more than the limit of {MAX_PROPERTIES} "
                f"properties. {_WAY_OUT}"
            )
        if depth > MAX_REFERENCE_DEPTH:
            raise schema.refusal(
                f"the depths of its references add up to more than the limit of "
                f"{MAX_REFERENCE_DEPTH} levels. {_WAY_OUT}"
            )


def _turn(rules: Rules, chat: Conversation, content: str | None, calls: list[str]) -> str:
    """The turn after the text of a free first channel. An end token may follow any match.

    Closing tags are optional wherever the parser does not need them.
    """
    end = f"{rules.close('message')}?"
    leave_response = f"{rules.close('response')}?"
    tools = []
    if calls:
        repeated = rules.rule(*calls) + ("+" if chat.parallel_calls else "")
        tools = [
            rules.rule(f"{rules.open(literal('tools'))} {repeated} {rules.close('tools')}? {end}")
        ]
    endings = tools if chat.tool_choice == "required" else [*tools, end]
    response = rules.rule(
        f"{content or rules.terminal(TEXT)} {leave_response} {rules.rule(*endings)}",
        *(f"{leave_response} {section}" for section in tools),
    )
    if chat.first_channel == "response":
        return response
    answer = f"{rules.open(literal('response'))} {response}"
    return f"{rules.close('think')}? {rules.rule(answer, *(tools if content else endings))}"


def _summary(message: str) -> str:
    """The library's first line, without places and options that the client never saw."""
    line = message.partition("\n")[0][:300]
    return re.sub(r"^at \d+\(\d+\): |\. Enable '.*", "", line)
