"""A small generated vocabulary, the real one, and shorthand for requests and replies."""

import base64
import functools
import io
import json
import os
import string
import struct
import tempfile
import zlib
from itertools import product
from pathlib import Path

import pytest
from PIL import Image

from kimi_k3_vl.chat.tokenizer import Tokenizer
from tests.oracle import HERE

CASES = json.loads((HERE / "chat_cases.json").read_bytes())
needs_real_tokenizer = pytest.mark.outside_data("KIMI_K3_DATA")

# Where the oracle's tiny checkpoint expects its control tokens.
BOS, EOS, END, OPEN, CLOSE, SEP = range(480, 486)
IMAGE, PAD = 501, 511
CONTROL = {
    BOS: "[BOS]",
    EOS: "[EOS]",
    END: "<|end_of_msg|>",
    OPEN: "<|open|>",
    CLOSE: "<|close|>",
    SEP: "<|sep|>",
    498: "<|media_begin|>",
    499: "<|media_content|>",
    500: "<|media_end|>",
    IMAGE: "<|media_pad|>",
    PAD: "[PAD]",
}


def write_vocabulary(folder, size=512):
    """The control tokens keep their places from the vocabulary's end."""
    shift = size - 512
    words = 'think response message tools call argument string role user assistant =" "} ": "]'
    tokens = [bytes([byte]) for byte in range(256)]
    tokens += [word[:n].encode() for word in words.split() for n in range(2, len(word) + 1)]
    tokens += ["".join(pair).encode() for pair in product(" etaoinsrh", string.ascii_lowercase)]
    tokens += ["".join(pair).encode() for pair in product(string.ascii_letters, repeat=2)]
    lines = [
        f"{base64.b64encode(token).decode()} {rank}\n"
        for rank, token in enumerate(list(dict.fromkeys(tokens))[: BOS + shift])
    ]
    (folder / "tiktoken.model").write_text("".join(lines))
    names = {token + shift: {"content": name} for token, name in CONTROL.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": names}))
    return folder


@functools.cache
def small_tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        return Tokenizer.load(write_vocabulary(Path(folder)))


def real_tokenizer_folder():
    return Path(os.environ["KIMI_K3_DATA"], "tokenizer")


@functools.cache
def real_tokenizer():
    return Tokenizer.load(real_tokenizer_folder())


def each_case(kind):
    return pytest.mark.parametrize("case", CASES[kind], ids=lambda case: case.get("name", "text"))


def tag(name):
    """An opening tag, or a closing one for `/name`."""
    return f"<|close|>{name[1:]}<|sep|>" if name.startswith("/") else f"<|open|>{name}<|sep|>"


def argument(key, kind, body):
    return tag(f'argument key="{key}" type="{kind}"') + body + tag("/argument")


def call(name, *arguments):
    return tag(f'call tool="{name}" index="1"') + "".join(arguments) + tag("/call")


def calls(*elements):
    """The rest of a turn from inside its response."""
    section = tag("tools") + "".join(elements) + tag("/tools")
    return tag("/response") + section + tag("/message") + "<|end_of_msg|>"


ANSWER = tag("/think") + tag("response")
FINISH = tag("/response") + tag("/message") + "<|end_of_msg|>"


def user(content="Hi"):
    return {"role": "user", "content": content}


def tool(name="f", parameters=None, **more):
    function = {"name": name, **({} if parameters is None else {"parameters": parameters}), **more}
    return {"type": "function", "function": function}


def json_schema(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, **more}}


def image_bytes(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png_declaring(width, height):
    """A valid header of that size, with the pixels of a 1x1 image behind it."""
    data = image_bytes(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}
