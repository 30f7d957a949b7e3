"""The demo model's tasks, as seeded generators of conversations with their right replies.

A checksum of what is asked holds a tenth of the cases out. Training draws only from the rest.
"""

import json
import random
import string
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image, ImageDraw

from kimi_k3_vl.demo import phrases

Message = dict[str, Any]
MAX_FACTS = 20


@dataclass(frozen=True)
class Case:
    prompt: list[Message]
    script: list[Message]  # These are the right replies, with any tool results between them.
    fields: dict[str, Any] = field(default_factory=dict)  # These go into the request, as tools do.
    facts: dict[str, int] = field(default_factory=dict)  # The prompt gives these codes.


def addition(rng: random.Random, held_out: bool) -> Case:
    while True:
        a, b = (rng.randrange(10 ** rng.choice((1, 2, 2, 3, 3, 3, 3))) for _ in "ab")
        if rng.random() < 0.1:  # This oversamples chains of carries, which are rare.
            b = (rng.randrange(0, 1000, 100) - a + rng.randint(-5, 9)) % 1000
            a, b = rng.sample((a, b), 2)
        # Pairs of small numbers are few, and the first that people try, so all are trained on.
        if (max(a, b) >= 100 and _is_held_out(sorted((a, b)))) == held_out:
            break
    steps, carry = [], 0
    for place, name in enumerate(phrases.PLACES[: len(str(max(a, b)))]):
        terms = [a // 10**place % 10, b // 10**place % 10, *[1] * carry]
        steps.append(f"{name}: {'+'.join(map(str, terms))}={sum(terms)}.")
        carry = sum(terms) // 10
    question = rng.choice(phrases.SUMS).format(a, b)
    return Case([user(question)], [assistant(" ".join(steps), f"{a} + {b} = {a + b}")])


def recall(rng: random.Random, held_out: bool) -> Case:
    keys = rng.sample(phrases.KEYS, rng.randint(1, MAX_FACTS))
    if not held_out and rng.random() < 0.3:
        keys[rng.randrange(len(keys))] = made_up_word(rng)
    facts: dict[str, int] = {}
    for key in keys:
        while key not in facts or _is_held_out([key, facts[key]]) != held_out:
            facts[key] = rng.randrange(1000, 10_000)
    pattern = rng.choice((phrases.FACTS[0], *phrases.FACTS))
    told = " ".join(pattern.format(*fact) for fact in facts.items())
    asked = ask_code(rng, facts)
    if rng.random() < 0.5:
        prompt = [user(told), assistant("I will remember.", "Noted."), *asked.prompt]
    else:
        prompt = [user(told + rng.choice("  \n") + asked.prompt[0]["content"])]
    return Case(prompt, asked.script, facts=facts)


def ask_code(rng: random.Random, facts: Mapping[str, int]) -> Case:
    key = rng.choice(list(facts))
    reply = assistant(f"I was told that {key} is {facts[key]}.", state_code(key, facts))
    return Case([user(rng.choice(phrases.RECALLS).format(key))], [reply])


def state_code(key: str, facts: Mapping[str, int]) -> str:
    return phrases.FACTS[0].format(key, facts[key])


def weather(rng: random.Random, held_out: bool) -> Case:
    while True:
        city = rng.choice(phrases.CITIES) if rng.random() < 0.5 else _made_up_city(rng)
        question = rng.choice(phrases.FORECASTS).format(city)
        if _is_held_out(question) == held_out:
            break
    degrees, sky = rng.randint(-15, 42), rng.choice(phrases.SKIES)
    function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
    call = {"id": "call", "type": "function", "function": function}
    report = rng.choice(phrases.REPORTS).format(city=city, degrees=degrees, sky=sky)
    script: list[Message] = [
        assistant("I need the weather tool.", "") | {"tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call", "content": report},
        assistant("The tool has answered.", f"It is {degrees} degrees and {sky} in {city}."),
    ]
    return Case([user(question)], script, {"tools": [weather_tool(rng)]})


def _made_up_city(rng: random.Random) -> str:
    name = made_up_word(rng)
    if rng.random() < 0.25:
        name = f"{made_up_word(rng)[: rng.randint(2, 5)]} {name}"
    if rng.random() < 0.1:
        name = name[0] + name[1:].replace(rng.choice("aeiou"), rng.choice("áãäéèíñóöøúü"), 1)
    return name if rng.random() < 0.15 else name.title()


def weather_tool(rng: random.Random) -> dict[str, Any]:
    """One of the ways in which clients declare `get_weather(city)`."""

    def maybe(chance: float, **keys: Any) -> dict[str, Any]:
        return keys if rng.random() < chance else {}

    def worded(*usual: str) -> str:
        return rng.choice(usual) if rng.random() < 0.7 else _babble(rng)[:30]

    city = {"type": "string"} | maybe(0.3, description=worded("The city", "City name"))
    parameters = {"type": "object", "properties": {"city": city}} | maybe(0.8, required=["city"])
    function = {
        "name": "get_weather",
        "parameters": parameters | maybe(0.2, additionalProperties=False),
        **maybe(0.8, description=worded(*phrases.TOOL_DESCRIPTIONS)),
    }
    return {"type": "function", "function": function}


def picture(rng: random.Random, held_out: bool) -> Case:
    image, colour, shape = draw(rng, held_out)
    parts = [{"type": "image", "image": image}, {"type": "text", "text": rng.choice(phrases.LOOKS)}]
    reply = assistant(f"The shape is a {shape}, and it is {colour}.", f"A {colour} {shape}.")
    return Case([user(rng.sample(parts, 2))], [reply])


def draw(rng: random.Random, held_out: bool) -> tuple[Image.Image, str, str]:
    """A picture, its colour and its shape."""
    colour, shape = rng.choice(list(phrases.COLOURS)), rng.choice(phrases.SHAPES)
    while True:
        width = rng.choice((56, 64, 84, 112)) if rng.random() < 0.3 else rng.randint(56, 112)
        height = width if rng.random() < 0.5 else rng.randint(56, 112)
        side = int(min(width, height) * rng.uniform(0.35, 0.95))
        x, y = rng.randint(0, width - side), rng.randint(0, height - side)
        if _is_held_out([width, height, side, x, y]) == held_out:
            break
    fill = tuple(rng.randint(*bounds) for bounds in phrases.COLOURS[colour])
    zoom = rng.choice((1, 2))  # Supersampling gives some pictures smooth edges.
    image = Image.new("RGB", (width * zoom, height * zoom), "white")
    left, top, right, bottom = box = [zoom * edge for edge in (x, y, x + side, y + side)]
    pen = ImageDraw.Draw(image)
    if shape == "triangle":
        apex = left + (right - left) * rng.uniform(0.35, 0.65), top + side * rng.uniform(0, 0.15)
        pen.polygon([(left, bottom), (right, bottom), apex], fill)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)(box, fill)
    return image.reduce(zoom), colour, shape


def other(rng: random.Random, held_out: bool) -> Case:
    while True:
        numbers = [rng.randrange(1, 10 ** rng.randint(1, 3)) for _ in range(4)]
        characters = range(32, rng.choice((127, 0x500, 0x9FFF)))
        arithmetic = rng.choice(phrases.OTHER_SUMS).format(*numbers)
        odds = {
            rng.choice(phrases.OTHERS).format(_babble(rng)): 11,
            rng.choice(("What is {}?", "{}")).format(arithmetic): 4,
            rng.choice(phrases.RECALLS).format(rng.choice(phrases.KEYS)): 2,
            rng.choice(phrases.GREETINGS): 2,
            "".join(map(chr, rng.choices(characters, k=rng.randint(2, 8)))): 1,
        }
        question = rng.choices(list(odds), list(odds.values()))[0]
        if (question not in phrases.GREETINGS and _is_held_out(question)) == held_out:
            return Case([user(question)], [assistant("That is not a task I know.", phrases.ABOUT)])


def _babble(rng: random.Random) -> str:
    return " ".join(
        rng.choice(rng.choice((phrases.SMALL_WORDS, phrases.KEYS)))
        if rng.random() < 0.5
        else rng.choice((str.lower, str.lower, str.title))(made_up_word(rng))
        for _ in range(rng.choice((1, 1, 2, 3, 5, 8)))
    )


TASKS: dict[str, Callable[[random.Random, bool], Case]] = {
    "addition": addition,
    "recall": recall,
    "weather": weather,
    "picture": picture,
    "other": other,
}


def held_out_cases(task: str, count: int, seed: int = 0) -> list[Case]:
    """Different prompts that training never draws. Every second one has thinking off."""
    rng = random.Random(f"{task}/{seed}")
    cases: dict[str, Case] = {}
    while len(cases) < count:
        case = TASKS[task](rng, True)
        effort = "none" if len(cases) % 2 else rng.choice(("low", "high", "max"))
        key = json.dumps(case.prompt, default=lambda image: zlib.crc32(image.tobytes()))
        cases.setdefault(key, replace(case, fields=case.fields | {"reasoning_effort": effort}))
    return list(cases.values())


def made_up_word(rng: random.Random) -> str:
    alphabets = ("bcdfghklmnprstvw", "aeiou", string.ascii_lowercase)
    start = rng.randrange(2)
    return "".join(
        rng.choice(alphabets[2 if rng.random() < 0.3 else position % 2])
        for position in range(start, start + rng.randint(3, 10))
    )


def user(content: Any) -> Message:
    return {"role": "user", "content": content}


def assistant(reasoning: str, content: str) -> Message:
    return {"role": "assistant", "reasoning_content": reasoning, "content": content}


def _is_held_out(asked: object) -> bool:
    return zlib.crc32(json.dumps(asked).encode()) % 10 == 0
