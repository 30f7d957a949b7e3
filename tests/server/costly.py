"""Bodies of any size, in the shapes that cost a server the most for each of their bytes."""

import json
import math

from PIL import Image

from kimi_k3_vl.server.routes import COUNTING, GENERATING
from tests.chat.support import data_url, image_bytes, user

ROUTES = [*GENERATING, *COUNTING]

_HOLE = "@"  # The repeated text goes in place of this string.
_DOT = data_url(image_bytes(Image.new("L", (1, 1))))


def _dialect(path):
    """The route's key for a conversation, and its spellings of an image, a tool and a call."""
    if path == "/v1/responses":
        return (
            "input",
            lambda url: {"type": "input_image", "image_url": url},
            lambda schema: {"type": "function", "name": "f", "parameters": schema, "strict": True},
            lambda value: {
                "type": "function_call",
                "call_id": "c",
                "name": "f",
                "arguments": value,
            },
        )
    if path.startswith("/v1/messages"):
        use = {"type": "tool_use", "id": "c", "name": "f"}
        return (
            "messages",
            lambda url: {"type": "image", "source": {"type": "url", "url": url}},
            lambda schema: {"name": "f", "input_schema": schema, "strict": True},
            lambda value: {"role": "assistant", "content": [use | {"input": value}]},
        )
    function = {"name": "f", "strict": True}
    return (
        "messages",
        lambda url: {"type": "image_url", "image_url": {"url": url}},
        lambda schema: {"type": "function", "function": function | {"parameters": schema}},
        lambda value: {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "f", "arguments": value}}],
        },
    )


def asking(path, content):
    """The fields that put text, or a list of parts, before the model."""
    if path == "/v1/completions" or (path == "/tokenize" and isinstance(content, str)):
        return {"prompt": content}
    return {"tokens": content} if path == "/detokenize" else {_dialect(path)[0]: [user(content)]}


def looking(path, urls):
    return asking(path, [_dialect(path)[1](url) for url in urls])


def _shapes(path):
    """For each: fields with a hole, and the JSON that starts it, repeats in it and ends it."""
    key, image, tool, call = _dialect(path)
    text = asking(path, _HOLE)

    def items(item):
        return "[", f"{json.dumps(item)},", f"{json.dumps(item)}]"

    return {
        "bad stop ids": ({"stop_token_ids": _HOLE}, *items("")),
        "stop ids of many prompts": ({"stop_token_ids": _HOLE, "prompt": [[1]] * 60}, *items(300)),
        "stop strings": ({"stop": _HOLE}, *items("a")),
        "biases": ({"logit_bias": _HOLE}, "{", '"%d":"x",', '"0":0}'),
        "unknown keys": ({"last": _HOLE}, "0,", '"k%d":0,', '"k":0'),
        "empty lists": ({"metadata": _HOLE}, *items([])),
        "floats": ({"metadata": {"a": _HOLE}}, *items(0.5)),
        "nesting": ({"metadata": _HOLE}, "", "[", ""),
        "one number": ({"seed": _HOLE}, "1", "0", ""),
        "one name": ({"model": _HOLE}, '"', "/a", '"'),
        "words": (text, '"', "zq ", '"'),
        "one word": (text, '"', "e", '"'),
        "wide text": (text, '"🌊', "a ", '"'),
        "escapes": (text, '"', '\\"\\\\', '"'),
        "token ids": (text, *items(300)),
        "prompts": (text, *items([1])),
        "messages": ({key: _HOLE}, *items(user(""))),
        "empty parts": (text, *items({"type": "text", "text": ""})),
        "bad parts": (text, *items({"type": "x"})),
        "images": (text, *items(image(_DOT))),
        "one image": (looking(path, [_HOLE]), '"data:;base64,', "AAAA", '"'),
        "tools": ({"tools": _HOLE}, *items(tool({}))),
        "one schema": ({"tools": [tool({"properties": _HOLE})]}, "{", '"k%d":{},', '"k":{}}'),
        "arguments": ({key: [call(_HOLE), user()]}, '"{', '\\"k\\":0,', '\\"k\\":0}"'),
    }


SHAPES = list(_shapes(ROUTES[0]))


def costly_body(shape, path, size):
    """A body of at most `size` bytes, and nearly that many."""
    fields, start, unit, end = _shapes(path)[shape]
    plain = asking(path, [1] if path == "/detokenize" else "Hi") | {"max_tokens": 1}
    head, tail = json.dumps(plain | fields).split(json.dumps(_HOLE))
    head, tail = (head + start).encode(), (end + tail).encode()
    room = size - len(head) - len(tail)
    if "%d" not in unit:
        return head + unit.encode() * (room // len(unit)) + tail
    # Keys differ within each million, which is past every limit, and then they repeat.
    count = room // len(unit % 1_000_000)
    block = "".join(unit % (1_000_000 + n) for n in range(min(count, 1_000_000))).encode()
    repeated = block * math.ceil(count / 1_000_000)
    return head + repeated[: count * len(unit % 1_000_000)] + tail


def draw_size(rng, smallest, largest):
    """The sizes are log-uniform."""
    return round(2 ** rng.uniform(math.log2(smallest), math.log2(largest)))
