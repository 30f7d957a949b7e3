import json
import random
import re

import numpy as np
import pytest

from kimi_k3_vl.demo import tasks


def asked(case):
    return json.dumps(case.prompt, default=lambda image: hash(image.tobytes()))


@pytest.mark.parametrize("task", tasks.TASKS)
def test_held_out_prompts_are_distinct_repeatable_and_never_drawn_for_training(task):
    cases, rng = tasks.held_out_cases(task, 200), random.Random(0)
    prompts = list(map(asked, cases))
    assert len(set(prompts)) == 200
    assert list(map(asked, tasks.held_out_cases(task, 5))) == prompts[:5]
    assert sum(case.fields["reasoning_effort"] == "none" for case in cases) == 100
    assert not {asked(tasks.TASKS[task](rng, False)) for _ in range(2000)} & set(prompts)


def test_a_sum_and_its_steps_are_right():
    for case in tasks.held_out_cases("addition", 200):
        a, b = map(int, re.findall(r"\d+", case.prompt[0]["content"]))
        assert case.script[0]["content"] == f"{a} + {b} = {a + b}"
        *low, high = re.findall(r"=(\d+)", case.script[0]["reasoning_content"])
        assert int(high + "".join(column[-1] for column in reversed(low))) == a + b


def test_recall_asks_for_one_of_up_to_twenty_codes_in_the_same_turn_or_a_later_one():
    counts, turns = set(), set()
    for case in tasks.held_out_cases("recall", 200):
        key, code = re.fullmatch(
            r"The code for (\w+) is (\d+)\.", case.script[0]["content"]
        ).groups()
        assert re.search(rf" {key}( code is| is|:) {code}\.", case.prompt[0]["content"])
        assert key in re.findall(r"\w+", case.prompt[-1]["content"])[-2:]
        counts.add(len(re.findall(r"\d{4}", case.prompt[0]["content"])))
        turns.add(len(case.prompt))
    assert (counts, turns) == (set(range(1, 21)), {1, 3})


def test_a_picture_shows_the_colour_and_the_shape_that_it_is_labelled_with():
    strong_channels = {"red": [0], "green": [1], "blue": [2], "yellow": [0, 1]}
    share_of_box = {"square": 1, "circle": np.pi / 4, "triangle": 0.5}
    rng = random.Random(0)
    for _ in range(100):
        image, colour, shape = tasks.draw(rng, True)
        assert 56 <= min(image.size) <= max(image.size) <= 112
        ink = np.asarray(image).min(-1) < 160
        fill = np.median(np.asarray(image)[ink], 0)
        assert np.flatnonzero(fill > 115).tolist() == strong_channels[colour]
        box = ink.any(0).sum() * ink.any(1).sum()
        assert ink.sum() / box == pytest.approx(share_of_box[shape], abs=0.1)
