"""What the reply parser reports. Each API renders these in its own format."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from kimi_k3_vl.chat.conversation import Call


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int  # A reply's calls are numbered from 0.
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of the JSON text of the latest call's arguments."""

    index: int
    text: str
    # Inside a string argument, these are its key and the same piece without JSON's escapes.
    key: str | None = None
    unescaped: str = ""


Event = Reasoning | Text | CallStart | CallArguments


@dataclass(frozen=True)
class Reply:
    """A whole assistant turn."""

    reasoning: str
    text: str
    calls: list[Call]

    @classmethod
    def of(cls, events: Iterable[Event]) -> Self:
        reasoning, text = [], []
        calls: list[tuple[CallStart, list[str]]] = []
        for event in events:
            match event:
                case Reasoning():
                    reasoning.append(event.text)
                case Text():
                    text.append(event.text)
                case CallStart():
                    calls.append((event, []))
                case CallArguments():
                    calls[-1][1].append(event.text)
        whole = [Call(start.id, start.name, "".join(pieces)) for start, pieces in calls]
        return cls("".join(reasoning), "".join(text), whole)
