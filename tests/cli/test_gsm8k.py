import json
from decimal import Decimal

import pytest

from kimi_k3_vl.cli.gsm8k import Problem, final_number, read_problems

ROWS = [
    {"question": "Zoë has 3\u2028eggs?", "answer": "3 - 1 = <<3-1=2>>2\n#### 2"},
    {"question": "Loss?", "answer": "#### -1,250.5"},
    {"question": "Bare?", "answer": 7},
]
PROBLEMS = [
    Problem(r["question"], Decimal(n)) for r, n in zip(ROWS, ("2", "-1250.5", "7"), strict=True)
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = "".join(json.dumps(row, ensure_ascii=False) + newline for row in ROWS)
    (tmp_path / "f").write_bytes(text.encode(encoding))
    assert read_problems(tmp_path / "f") == PROBLEMS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "holds no problems"),
        (b'{"question": "Zo\xeb"}', "not text in UTF-8"),
        (b'{"question": "a", "answer": 1}\n{"question": ', "line 2: not valid JSON"),
        (b'[{"question": "a", "answer": 1}]', "line 1: each line must be one object"),
        (b'{"problem": "a", "answer": 1}', 'the keys here are \\["problem", "answer"\\]'),
        (b'{"question": "a"}', '"answer" must be a number.*not null'),
        (b'{"question": "a", "answer": "3 or 4"}', '"answer" must be a number'),
        (b'{"question": "a", "answer": "#### 1,5"}', '"answer" must be a number'),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, content, cause):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_problems(tmp_path / "f")


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("She makes 9 * 2 = $18.", "18"),
        ("The total is **$1,234.50**", "1234.5"),
        ("It takes 3-4", "4"),
        ("The balance is −$20", "-20"),
        ("That leaves .5", "0.5"),
        ("So \\boxed{\\$70{,}000} after 2 years.", "70000"),
        ("#### 42\nI checked it 2 times.", "42"),
        ("#### 1. Add\nThere are 3 + 4.\n#### Answer\nWith 2 cats, that makes 7.", "7"),
        ("I do not know.", None),
    ],
)
def test_the_final_number_of_a_reply_is_found(reply, number):
    assert final_number(reply) == (number and Decimal(number))
