"""A checkpoint's byte-level BPE, read from its data files. Runs no checkpoint code."""

import base64
import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import tiktoken

from kimi_k3_vl.config.model import read_json
from kimi_k3_vl.errors import ConfigError

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    (
        r"[\p{Han}]+",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
)

# Moonshot cuts long text at these lengths before BPE, and the cuts change the ids.
_BLOCK_CHARS = 400_000
_RUN_CHARS = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_RUN_CHARS + 1},}}|(?<!\S)\S{{{_RUN_CHARS + 1},}}")


class Tokenizer:
    """Ordinary tokens are the entries of `tiktoken.model`. Every other id is a control token."""

    def __init__(self, ranks: dict[bytes, int], names: Mapping[int, str], eos_token: str) -> None:
        self.vocab_size = max(*ranks.values(), *names) + 1
        self.longest_token = max(map(len, ranks))  # in bytes
        self._bytes = {token: data for data, token in ranks.items()}
        self.control_ids = {
            names.get(token, _reserved_name(token)): token
            for token in range(self.vocab_size)
            if token not in self._bytes
        }
        self._names = {token: name for name, token in self.control_ids.items()}
        ends = dict.fromkeys(("<|end_of_msg|>", eos_token))
        self.eos_ids = tuple(self.control_ids[name] for name in ends if name in self.control_ids)
        self.bpe = tiktoken.Encoding(
            "kimi-k3", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=self.control_ids
        )

    @classmethod
    def load(cls, directory: str | Path) -> "Tokenizer | None":
        """The tokenizer in a checkpoint's folder, or None if it has no `tiktoken.model`."""
        model, path = Path(directory, "tiktoken.model"), Path(directory, "tokenizer_config.json")
        if not model.exists():
            return None
        ranks, config = _read_ranks(model), read_json(path)
        try:
            names = {int(id_): v["content"] for id_, v in config["added_tokens_decoder"].items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ConfigError(
                f'{path}: added_tokens_decoder must map each control id to {{"content": NAME}}'
            ) from None
        if taken := sorted(names.keys() & ranks.values()):
            raise ConfigError(f"{path}: control id {taken[0]} is an ordinary token in {model.name}")
        eos = config.get("eos_token") or "[EOS]"
        return cls(ranks, names, eos.get("content", "") if isinstance(eos, dict) else eos)

    def encode(self, text: str, allow_control: bool = True) -> list[int]:
        """Without `allow_control`, the names of control tokens are ordinary characters."""
        return [token for ids in self.encode_blocks(text, allow_control) for token in ids]

    def encode_blocks(self, text: str, allow_control: bool) -> Iterator[list[int]]:
        """`encode` in bounded steps, so that a caller can give up on text that is too long."""
        for piece in _cut(text):
            if allow_control:
                yield self.bpe.encode(piece, allowed_special="all")
            else:
                yield self.bpe.encode_ordinary(piece)

    def is_control(self, token: int) -> bool:
        return token not in self._bytes

    def token_bytes(self, token: int) -> bytes:
        """An ordinary token's bytes, or a control token's name."""
        return self._bytes.get(token) or self._names.get(token, _reserved_name(token)).encode()

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def stream(self) -> "StreamDecoder":
        return StreamDecoder(self)


class StreamDecoder:
    """Decodes one token at a time, holding back an unfinished character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        return self._utf8.decode(self._tokenizer.token_bytes(token))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


def _reserved_name(token: int) -> str:
    return f"<|reserved_token_{token}|>"


def _read_ranks(path: Path) -> dict[bytes, int]:
    try:
        lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    ranks = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            data, rank = line.split()
            ranks[base64.b64decode(data, validate=True)] = int(rank)
        except ValueError:
            raise ConfigError(
                f"{path}, line {number}: expected a token in base64 and its id "
                "(is the file a Git LFS pointer?)"
            ) from None
    if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
        raise ConfigError(f"{path} has no token for the byte {missing[0]:#04x}")
    if len(set(ranks.values())) != len(ranks) or min(ranks.values()) < 0:
        raise ConfigError(f"{path} must give each token its own id, from 0 up")
    return ranks


def _cut(text: str) -> Iterator[str]:
    for offset in range(0, len(text), _BLOCK_CHARS):
        block, start = text[offset : offset + _BLOCK_CHARS], 0
        for run in _LONG_RUN.finditer(block) if len(block) > _RUN_CHARS else ():
            for end in range(run.start() + _RUN_CHARS, run.end(), _RUN_CHARS):
                yield block[start:end]
                start = end
        yield block[start:]
