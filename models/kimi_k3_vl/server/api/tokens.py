"""The tokenizer's routes, in vLLM's form. With them a client needs no tokenizer of its own."""

from kimi_k3_vl.chat.conversation import Conversation, Located
from kimi_k3_vl.chat.openai_format import parse_conversation
from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.chat.validation import validate
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.server.api.chat import read_settings
from kimi_k3_vl.server.api.protocol import Json, Settings
from kimi_k3_vl.server.body import VALUE_BYTES
from kimi_k3_vl.server.service import Call, Service, check_counted

MAX_DECODED_BYTES = 16 << 20


async def tokenize(call: Call) -> Json:
    source = await call.parse(_read_source)
    if isinstance(source, str):
        tokens = await call.run(lambda: _encode(call, source))
    else:
        tokens, _ = await call.tokenize_chat(source)
    return {"tokens": tokens, "count": len(tokens)}


async def detokenize(call: Call) -> Json:
    text = await call.parse(_decode)
    call.prompts.take(len(text))
    return {"prompt": text}


def info(service: Service) -> Json:
    """K3's encoder adds no token at the start, and has no chat template."""
    tokenizer = _tokenizer(service, "model")
    return {"eos_token": tokenizer.decode(tokenizer.eos_ids[-1:]) or None, "bos_token": None}


def _tokenizer(service: Service, param: str) -> Tokenizer:
    if not service.engine.tokenizer:
        raise RequestError(f"{param} needs a tokenizer, and the checkpoint has none", param)
    return service.engine.tokenizer


def _read_source(service: Service, fields: Json) -> str | Conversation:
    prompt = fields.pop("prompt", None)
    read_settings(service, fields)
    if prompt is None:
        return parse_conversation(fields)
    if not isinstance(prompt, str) or "messages" in fields:
        raise RequestError("prompt must be text, and cannot come with messages", "prompt")
    return prompt


def _encode(call: Call, prompt: str) -> list[int]:
    tokens: list[int] = []
    for block in _tokenizer(call.service, "prompt").encode_blocks(prompt, allow_control=True):
        check_counted(len(tokens) + len(block))
        call.prompts.take(len(block) * VALUE_BYTES)
        tokens += block
    return tokens


def _decode(service: Service, fields: Json) -> str:
    service.log_unknown(fields, {"tokens", *Settings.model_fields})
    service.check_model(validate(Settings, fields).model)
    tokenizer, tokens = _tokenizer(service, "tokens"), Located(fields.get("tokens"), "tokens")
    ids, size = tokens.value, service.engine.config.vocab_size
    if not (isinstance(ids, list) and all(type(each) is int and 0 <= each < size for each in ids)):
        raise tokens.refusal(f"it must be a list of token ids from 0 to {size - 1}")
    data = bytearray()
    for token in ids:
        data += tokenizer.token_bytes(token)
        if len(data) > MAX_DECODED_BYTES:
            raise tokens.refusal(
                f"their text is longer than the limit of {MAX_DECODED_BYTES} bytes"
            )
    return data.decode(errors="replace")
