import codecs
import hashlib
import random

import pytest

from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.errors import ConfigError
from tests.chat.support import (
    BOS,
    CONTROL,
    END,
    EOS,
    OPEN,
    each_case,
    needs_real_tokenizer,
    real_tokenizer,
    small_tokenizer,
    write_vocabulary,
)


@needs_real_tokenizer
@each_case("text")
def test_plain_text_gets_moonshots_ids(case):
    text = "".join(piece * count for piece, count in case["pieces"])
    ids = real_tokenizer().encode(text, allow_control=False)
    assert len(ids) == case["count"]
    assert hashlib.sha256(",".join(map(str, ids)).encode()).hexdigest() == case["sha256"]


@needs_real_tokenizer
def test_the_real_vocabulary_has_two_end_tokens():
    assert real_tokenizer().eos_ids == (163586, 163585)
    assert real_tokenizer().vocab_size == 163840


def test_control_ids_come_from_the_config():
    tokenizer = small_tokenizer()
    assert tokenizer.eos_ids == (END, EOS)
    assert tokenizer.encode("<|open|>a<|reserved_token_490|>") == [OPEN, ord("a"), 490]


def test_control_names_are_text_unless_allowed():
    text = "".join(CONTROL.values())
    ids = small_tokenizer().encode(text, allow_control=False)
    assert max(ids) < BOS
    assert small_tokenizer().decode(ids) == text


def test_a_stream_holds_back_an_unfinished_character():
    stream = small_tokenizer().stream()
    assert [stream.push(byte) for byte in "🌊".encode()] == ["", "", "", "🌊"]
    assert [stream.push(0xF0), stream.flush()] == ["", "\ufffd"]


def test_any_ids_decode_alike_streamed_and_whole():
    rng, tokenizer = random.Random(0), small_tokenizer()
    for _ in range(500):
        ids, stream = rng.choices(range(600), k=12), tokenizer.stream()
        assert "".join(map(stream.push, ids)) + stream.flush() == tokenizer.decode(ids)


def test_a_lone_surrogate_becomes_a_replacement_character():
    assert small_tokenizer().decode(small_tokenizer().encode("a\ud83c", False)) == "a\ufffd"


def test_a_folder_without_a_tiktoken_file_has_no_tokenizer(tmp_path):
    assert Tokenizer.load(tmp_path) is None


def test_files_with_a_byte_order_mark_and_crlf_load(tmp_path):
    for path in write_vocabulary(tmp_path).iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Tokenizer.load(tmp_path).encode("think[EOS]") == small_tokenizer().encode("think[EOS]")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tiktoken.model", "version https://git-lfs.github.com/spec/v1", "line 1.*LFS pointer"),
        ("tiktoken.model", "YQ== 0", "no token for the byte 0x00"),
        ("tokenizer_config.json", "{}", "added_tokens_decoder"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"7": {"content": "x"}}}', "id 7"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    (write_vocabulary(tmp_path) / name).write_text(content)
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        Tokenizer.load(tmp_path)
