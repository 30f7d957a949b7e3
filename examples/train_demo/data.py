"""Training conversations, the vocabulary that spells them, and batches of fixed shape."""

import base64
import itertools
import random
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import IterableDataset, get_worker_info

from kimi_k3_vl.chat.conversation import Located
from kimi_k3_vl.chat.images.preprocess import Preprocessor
from kimi_k3_vl.chat.openai_format import parse_conversation
from kimi_k3_vl.chat.prompt import encode
from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.demo import phrases, tasks

LENGTH = 448  # tokens in a row; 20 facts and a question fit, with thinking on
GRID = 8  # patches on the side of the largest picture
IGNORED = -100

Request = dict[str, Any]
Batch = dict[str, np.ndarray]

_SYSTEM = ("You are a helpful assistant.", "You are Kimi.", "Be brief.", "Answer the question.")
_PREPROCESSOR = Preprocessor(patch=14, max_patches=GRID * GRID, max_patches_a_side=GRID)
# The tokenizer's split, as it falls on ASCII text, without the numbers.
_PIECE = re.compile(r"[^\n\dA-Za-z]?(?:[A-Z]*[a-z]+(?:'s)?|[A-Z]+)| ?[^\s\dA-Za-z]+\n*")


def conversation(rng: random.Random) -> Request:
    """Turns of mixed tasks, enough to fill a row."""
    theme = rng.choices(("recall", "tools", "plain", "forced"), (27, 24, 47, 2))[0]
    if theme == "forced":
        return _forced_call(rng)
    effort = "none" if rng.random() < 0.55 else rng.choice(("low", "high", "max", "max"))
    request: Request = {"messages": [], "reasoning_effort": effort}
    odds = {"addition": 66, "picture": 14, "other": 16, "recall": 2, "weather": 2}
    if theme == "tools":
        request["tools"] = [tasks.weather_tool(rng)]
        odds["weather"] = 200
    if rng.random() < 0.1:
        text = rng.choice((*_SYSTEM, tasks.other(rng, False).prompt[0]["content"]))
        request["messages"].append({"role": "system", "content": text})
    facts: dict[str, int] = {}
    for _ in range(9 if effort == "none" else 5):
        name = rng.choices(list(odds), list(odds.values()))[0]
        if theme == "recall" and rng.random() < 0.85:
            name = "recall"
        if name == "recall" and facts:
            case = rng.choice((_ask_codes, tasks.ask_code))(rng, facts)
        else:
            case = tasks.TASKS[name](rng, False)
        if name == "weather" and theme != "tools":
            case = tasks.Case(case.prompt, tasks.other(rng, False).script)
        question = case.prompt[-1]["content"]
        if name == "other" and facts and "code" in question:
            continue
        if name in ("addition", "recall", "weather") and rng.random() < 0.2:
            case.prompt[-1]["content"] = _typed_hastily(rng, question)
        facts |= case.facts
        request["messages"] += case.prompt + case.script
    return request


def _forced_call(rng: random.Random) -> Request:
    """The notice of `tool_choice` ends a prompt, so it cannot be part of a longer conversation."""
    case = tasks.weather(rng, False)
    choice = {"tool_choice": "required", "reasoning_effort": rng.choice(("none", "max"))}
    return {"messages": case.prompt + case.script[:1], **case.fields, **choice}


def _typed_hastily(rng: random.Random, text: str) -> str:
    text = rng.choice((text, text[0].lower() + text[1:]))
    text = rng.choice((text, text.replace("'", "")))
    return rng.choice((text, text.rstrip("?.")))


def _ask_codes(rng: random.Random, facts: dict[str, int]) -> tasks.Case:
    """Several look-ups a turn, so that recall is learnt early."""
    keys = rng.sample(list(facts), min(len(facts), rng.randint(2, 6)))
    answer = " ".join(tasks.state_code(key, facts) for key in keys)
    question = f"What are the codes for {', '.join(keys)}?"
    return tasks.Case([tasks.user(question)], [tasks.assistant("I will look.", answer)])


def write_vocabulary(folder: Path, size: int) -> None:
    """All bytes, then the commonest words. Numbers and cities stay spelt out, to be copied."""

    def write(words: list[str]) -> None:
        tokens = [bytes([byte]) for byte in range(256)] + [word.encode() for word in words]
        lines = (f"{base64.b64encode(token).decode()} {n}\n" for n, token in enumerate(tokens))
        (folder / "tiktoken.model").write_text("".join(lines))

    write([])
    speller, rng = Encoder(folder), random.Random(0)
    counts = Counter({'="': 1000})
    for _ in range(1000):
        text = speller.tokenizer.decode(speller.tokens(conversation(rng), rng)[0])
        counts.update(set(_PIECE.findall(re.sub(r'<\|\w+\|>|="', "0", text))))
    names = {word for city in phrases.CITIES for word in city.split()}
    words = [word for word, count in counts.items() if count >= 6 and len(word) > 1]
    write(sorted(word for word in words if word.strip(' "') not in names)[: size - 256])


class Encoder:
    def __init__(self, folder: Path) -> None:
        tokenizer = Tokenizer.load(folder)
        assert tokenizer
        self.tokenizer = tokenizer
        self._pad, self._end = (
            tokenizer.control_ids[f"<|{n}|>"] for n in ("media_pad", "end_of_msg")
        )
        self._reply = tokenizer.encode('<|open|>message role="assistant"<|sep|>')

    def tokens(self, request: Request, rng: random.Random) -> tuple[list[int], list[Image.Image]]:
        """Whole messages, as the server encodes them, and the images of their placeholders."""
        images = []

        def measure(source: Located) -> tuple[int, int]:
            images.append(source.value)
            # A large picture is shrunk to fit, while the prompt gives its first size.
            zoom = rng.uniform(1, 12) if rng.random() < 0.2 else 1
            return int(source.value.width * zoom), int(source.value.height * zoom)

        def encoded(**changes: Any) -> list[int]:
            return encode(parse_conversation(request | changes), self.tokenizer, measure)

        ids = encoded(tool_choice=None)
        if "tool_choice" in request:
            asked = request["messages"][:-1]
            ids = encoded(messages=asked) + ids[len(encoded(messages=asked, tool_choice=None)) :]
        return ids[: len(ids) - ids[::-1].index(self._end)], images

    def batch(self, requests: list[Request], slots: int, rng: random.Random) -> Batch:
        """The first half of the picture slots is for the rows. The rest have labels instead."""
        ids, targets = np.full((2, len(requests), LENGTH + 1), IGNORED)
        features = np.full((len(requests), LENGTH), -1)  # a picture's token, in place of the id's
        pictures: list[Image.Image] = []
        for row, request in enumerate(requests):
            tokens, images = self.tokens(request, rng)
            line: list[int] = []
            for token in tokens:
                if token != self._pad:
                    line.append(token)
                    continue
                if len(line) + GRID * GRID // 4 > LENGTH or len(pictures) == slots // 2:
                    break
                across, down = (-(-side // 28) for side in images[0].size)
                for y, x in itertools.product(range(down), range(across)):
                    features[row, len(line)] = (len(pictures) * GRID // 2 + y) * GRID // 2 + x
                    line.append(token)
                pictures.append(images.pop(0))
            line = line[: LENGTH + 1]
            ids[row, : len(line)] = line
            for span in self._replies(line):
                targets[row, span] = line[span]
        labels = np.full(slots, IGNORED)
        while len(pictures) < slots:
            image, colour, shape = tasks.draw(rng, False)
            labels[len(pictures)] = 3 * list(phrases.COLOURS).index(colour)
            labels[len(pictures)] += phrases.SHAPES.index(shape)
            pictures.append(image)
        text = {"ids": ids[:, :-1].clip(0), "targets": targets[:, 1:], "features": features}
        return text | {"labels": labels} | _patches(pictures)

    def _replies(self, line: list[int]) -> Iterator[slice]:
        """What the model generates: from the end of a generation prompt to its message's end."""
        edges = [0, *(n + 1 for n, token in enumerate(line) if token == self._end), len(line)]
        for start, stop in itertools.pairwise(edges):
            if line[start : start + len(self._reply)] == self._reply:
                yield slice(min(start + len(self._reply) + 3, stop), stop)


def _patches(images: list[Image.Image]) -> Batch:
    patches = np.zeros((len(images), GRID, GRID, 3, 14, 14), np.uint8)
    grids = np.zeros((len(images), 2), np.int64)
    for slot, image in enumerate(images):
        cut = _PREPROCESSOR.prepare(image).patches
        rows, columns = grids[slot] = cut.shape[:2]
        patches[slot, :rows, :columns] = cut
    return {"patches": patches, "grids": grids}


class Batches(IterableDataset):
    def __init__(self, folder: Path, rows: int, seed: int) -> None:
        self.folder, self.rows, self.seed = folder, rows, seed

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        rng = random.Random(f"{self.seed}/{worker.id if worker else 0}")
        encoder = Encoder(self.folder)
        while True:
            yield encoder.batch([conversation(rng) for _ in range(self.rows)], 3 * self.rows, rng)


def held_out_batch(encoder: Encoder, task: str, count: int) -> Batch:
    cases = tasks.held_out_cases(task, count, seed=1)
    requests = [{"messages": case.prompt + case.script, **case.fields} for case in cases]
    return encoder.batch(requests, 2 * count if task == "picture" else 2, random.Random(0))
