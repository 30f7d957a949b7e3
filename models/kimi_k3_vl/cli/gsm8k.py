"""Problems in GSM8K's format: a JSON object a line, whose `answer` ends with `#### NUMBER`."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
)
# A Markdown heading such as "#### 2. Add them" is not an answer.
_MARKED = re.compile(rf"(?:#### *(?=\S+ *$)|\\boxed{{)({_NUMBER.pattern})", re.MULTILINE)


@dataclass(frozen=True)
class Problem:
    question: str
    answer: Decimal


def read_problems(path: Path) -> list[Problem]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text in UTF-8 or UTF-16: {error}") from None
    problems = []
    # `splitlines` would also cut at U+2028, which JSON allows inside a string.
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        try:
            if line := line.removeprefix("\ufeff").strip():
                problems.append(_problem(line))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not problems:
        raise ValueError(f"{path} holds no problems")
    return problems


def final_number(reply: str) -> Decimal | None:
    """The last number that follows `####` or `\\boxed{`, or else the reply's last number."""
    plain = reply.replace("−", "-").replace("{,}", ",").replace("\\$", "$")
    numbers = _MARKED.findall(plain) or _NUMBER.findall(plain)
    return Decimal(re.sub("[$,]", "", numbers[-1])) if numbers else None


def _problem(line: str) -> Problem:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"not valid JSON ({reason}); each line must be one object") from None
    if not isinstance(record, dict):
        raise ValueError("each line must be one object, with a question and an answer")
    question, answer = record.get("question"), record.get("answer")
    if not isinstance(question, str) or not question.strip():
        raise ValueError(f'"question" must be text; the keys here are {json.dumps(list(record))}')
    final = str(answer).rpartition("####")[2].strip().replace("−", "-")
    if not _NUMBER.fullmatch(final) or (value := final_number(final)) is None:
        found = json.dumps(answer)[-40:]
        raise ValueError(f'"answer" must be a number, or end with #### and a number, not {found}')
    return Problem(question, value)
