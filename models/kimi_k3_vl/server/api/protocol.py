"""What the API modules share: sampling fields, unsupported fields, usage and OpenAI's errors."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from pydantic import ConfigDict, ValidationError

from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.chat.validation import Model, refusal
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.runner.chat import DEFAULT_SAMPLING
from kimi_k3_vl.runner.request import Request, SamplingParams, Token
from kimi_k3_vl.server.errors import Failure
from kimi_k3_vl.server.service import Service

Json = dict[str, Any]

SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
SAMPLING_FIELDS.remove("return_generation_logits")

# Other servers implement these, and each would change the reply. Beside each are the values that
# ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "structural_tag", "json_schema", "regex", "ebnf"), ()),
    **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "prompt_embeds"), ()),
    **dict.fromkeys(("chat_template", "lora_path", "custom_logit_processor", "grammar"), ()),
    **dict.fromkeys(("bad", "bad_words", "bad_token_ids", "stop_regex"), ([],)),
    **dict.fromkeys(("logits_processors", "documents"), ([],)),
    **dict.fromkeys(("use_beam_search", "return_generation_logits"), (False,)),
    **dict.fromkeys(("length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("top_a", "no_repeat_ngram_size", "mirostat"), (0,)),
}
# OpenAI's APIs define these as hints and labels, so they are ignored without a word.
_HINTS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
_FIXED = {"top_p": 0.95, "presence_penalty": 0, "frequency_penalty": 0, "n": 1}
_UNBILLED_TOKENS = 3  # Moonshot's usage leaves out the tag that a chat prompt ends with.

# The other chat APIs give one reply without logprobs, and have their own names for the controls.
CHAT_ONLY: dict[str, tuple[Any, ...]] = {
    **{"n": (1,), "logprobs": (False,), "top_logprobs": (0,), "prompt_logprobs": ()},
    **dict.fromkeys(("response_format", "reasoning_effort", "enable_thinking"), ()),
    "chat_template_kwargs": ({},),
}


class Settings(Model):
    """Fields that say how to answer. Like the sampling fields, they may be sent as strings."""

    model_config = ConfigDict(strict=False)

    model: str | None = None
    stream: bool = False


class StreamOptions(Model):
    model_config = ConfigDict(strict=False)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generation(ABC):
    """Prepared requests, and how their tokens are rendered: whole, or as a stream of events."""

    named_events = False  # If true, each event has an `event:` line, and there is no [DONE].

    def __init__(self, service: Service, requests: list[Request], stream: bool) -> None:
        self.service, self.requests, self.stream = service, requests, stream
        self.echoed = 0  # The reply repeats this many prompt tokens and logprobs.
        self.output_tokens = self.reasoning_tokens = 0

    @abstractmethod
    def whole(self, replies: list[list[Token]]) -> Json: ...

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def events(self, index: int, tokens: list[Token]) -> Iterable[Json]: ...

    def closing(self) -> Iterable[Json]:
        return ()

    def failed(self, failure: Failure) -> Iterable[Json]:
        return [error_body(failure)]

    def count(self, tokens: Sequence[Token]) -> None:
        self.output_tokens += len(tokens)
        self.reasoning_tokens += sum(token.is_reasoning for token in tokens)

    def chat_input_tokens(self) -> tuple[int, int]:
        """The prompt's tokens as they are reported, and how many of them were reused."""
        billed = billed_tokens(self.requests[0].prompt_len)
        return billed, min(self.requests[0].cached_tokens or 0, billed)

    def usage(self, prompt_tokens: int, cached_tokens: int, **details: int) -> Json:
        """In the form of OpenAI's completions. `prediction_cycles` gives an acceptance length."""
        if self.service.engine.capacity.drafting:
            tallies = [request.acceptance for request in self.requests]
            details["accepted_prediction_tokens"] = sum(tally.accepted for tally in tallies)
            details["rejected_prediction_tokens"] = sum(tally.rejected for tally in tallies)
            details["prediction_cycles"] = sum(tally.cycles for tally in tallies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": prompt_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            **({"completion_tokens_details": details} if details else {}),
        }


def billed_tokens(prompt_length: int) -> int:
    return prompt_length - _UNBILLED_TOKENS


def screen(
    service: Service, fields: Json, known: Collection[str], unsupported: Mapping[str, Any]
) -> None:
    """Refuses unimplemented fields that would change the reply, and logs the unknown ones.

    `unsupported` adds to the common ones, with the values that are accepted for each.
    """
    unsupported = {**_UNSUPPORTED, **unsupported}
    for name, harmless in unsupported.items():
        if name in fields and fields[name] not in harmless:
            raise RequestError(f"{name} is not supported, and would change the reply", name)
    service.log_unknown(fields, {*known, *unsupported, *SAMPLING_FIELDS, *_HINTS})


def sampling_params(fields: Json, defaults: Json, **spellings: str) -> SamplingParams:
    """`spellings` gives an API's own name for a sampling field, which wins over the usual one."""
    names = {name: name for name in SAMPLING_FIELDS & fields.keys()}
    names |= {name: spelling for name, spelling in spellings.items() if spelling in fields}
    try:
        return SamplingParams(**defaults | {name: fields[key] for name, key in names.items()})
    except ValidationError as error:
        raise refusal(error, names=names) from None


def chat_params(service: Service, fields: Json, **spellings: str) -> SamplingParams:
    params = sampling_params(fields, DEFAULT_SAMPLING, **spellings)
    if service.settings.fixed_sampling:
        if (params.temperature or 0) > 1:
            raise RequestError("temperature must be from 0 to 1 on this server", "temperature")
        for name, value in _FIXED.items():
            if getattr(params, name) != value:
                raise RequestError(f"{name} must be {value} on this server", name)
    return params


def prompt_logprobs(request: Request, count: int, tokenizer: Tokenizer | None) -> list[Json | None]:
    """In vLLM's form. Each position maps its own token, then `count` likeliest ones, by id."""
    entries: list[Json | None] = [None]
    for token, logprobs in zip(request.tokens[1:], request.prompt_logprobs, strict=False):
        ranks = {other: rank for rank, other in enumerate(logprobs.top, 1)}
        values = {token: logprobs.chosen} | dict(list(logprobs.top.items())[:count])
        entry = {
            str(other): {
                "logprob": value,
                "rank": ranks.get(other),
                "decoded_token": tokenizer.decode([other]) if tokenizer else None,
            }
            for other, value in values.items()
        }
        entries.append(entry)
    return entries


def error_body(failure: Failure) -> Json:
    kind = "rate_limit_error" if failure.status == 429 else "invalid_request_error"
    kind = "server_error" if failure.status >= 500 else kind
    error = {"message": failure.message, "type": kind, "param": failure.param, "code": failure.code}
    return {"error": error}
