"""The accuracy half of a gate: the demo model's held-out tasks, scored through the HTTP API."""

import functools
import sys
from contextlib import contextmanager

from kimi_k3_vl import LLM, demo, routing
from kimi_k3_vl.cli.client import Client
from kimi_k3_vl.cli.eval import check_case, find_faults
from kimi_k3_vl.demo import tasks
from tests.gates.gate import layout_options
from tests.gates.padding import checkpoint_for
from tests.server.support import serving

FULL, BRIEF = 200, 2  # prompts a task; two have thinking on and off
LEAST_PERCENT, MOST_POINTS_FROM_OFF, LEAST_ACCEPTANCE_LENGTH = 95, 2, 3
# Prompts go in waves, so that few steps hold a prefill. 200 is three wide waves and a narrow one.
WAVE, NARROW = 64, 8


def check_briefly(target, scratch, names=tuple(tasks.TASKS), **fields):
    """On the CPU. With so few prompts, the bar means that every reply is right."""
    options = {"dtype": "float32", "max_batch_size": BRIEF * len(names)}
    cases = [case for name in names for case in tasks.held_out_cases(name, BRIEF)]
    with _target(target, scratch, options) as client:
        faults = find_faults(functools.partial(check_case, client, **fields), cases, len(cases))
    assert not faults, f"{len(faults)} of {len(cases)} replies are wrong: {faults}"


def check_fully(target, scratch):
    """In bf16, so on the kernels if there is a GPU."""
    with _target(target, scratch, _full_options()) as client:
        scores = _scores(target, client)
    reference = _scores_with_routing_off()
    for name, score in scores.items():
        assert min(score, reference[name]) >= LEAST_PERCENT, name
        assert abs(score - reference[name]) <= MOST_POINTS_FROM_OFF, name


def score(target, scratch, name, **options):
    """The percentage of one task's replies that are right, as `check_fully` finds it."""
    with _target(target, scratch, _full_options() | options) as client:
        return _scores(f"{target} {options}", client, [name])[name]


def check_drafter(drafter, count, target=None, **options):
    """Replies stay right, and cycles give enough of them. Without a target, on one rank."""
    kind = {"demo-dspark": "DSpark", "demo-dflash": "DFlash"}[drafter]
    options["speculative_config"] = {
        "decoding_type": kind, "speculative_model": drafter, "max_draft_len": 7
    }  # fmt: skip
    options = (layout_options(routing.target_mapping(target)) if target else {}) | options
    options |= {"modeling_v2": "require" if target else "off", "max_batch_size": NARROW}
    cases = [case for name in tasks.TASKS for case in tasks.held_out_cases(name, count)]
    with _served(demo.NAME, target or "generic", options) as client:
        faults = find_faults(functools.partial(check_case, client), cases, NARROW)
        length = client.take_acceptance_length()
    _report(f"{drafter}: {len(faults)} of {len(cases)} wrong, acceptance length {length:.2f}")
    assert 100 * (len(cases) - len(faults)) >= LEAST_PERCENT * len(cases), faults
    assert length >= LEAST_ACCEPTANCE_LENGTH
    return length


@functools.cache
def _scores_with_routing_off():
    with _served(demo.NAME, "generic", _full_options() | {"modeling_v2": "off"}) as client:
        return _scores("off", client)


def _full_options():
    graphs = {"batch_sizes": [NARROW, WAVE], "enable_padding": True}
    return {"dtype": "bfloat16", "max_batch_size": WAVE, "cuda_graph_config": graphs}


def _scores(label, client, names=tuple(tasks.TASKS)):
    check, scores = functools.partial(check_case, client), {}
    for name in names:
        cases = tasks.held_out_cases(name, FULL)
        waves = [cases[start : start + WAVE] for start in range(0, FULL, WAVE)]
        faults = [fault for wave in waves for fault in find_faults(check, wave, WAVE)]
        scores[name] = 100 * (FULL - len(faults)) / FULL
        _report(f"{label}, {name}: {scores[name]:.1f}% of {FULL}", *faults[:2])
    return scores


def _report(line, *more):
    print(f"\n{line}", *more, file=sys.stderr)  # pytest's workers have no stdout


def _target(target, scratch, options):
    mapping = routing.target_mapping(target)
    options = options | layout_options(mapping) | {"modeling_v2": "require"}
    return _served(checkpoint_for(demo.NAME, mapping, scratch), target, options)


@contextmanager
def _served(model, name, options):
    with LLM(model, max_seq_len=512, max_num_tokens=32768, **options) as llm:
        assert llm.engine.worker.name == name
        with serving(llm.engine) as http:
            yield Client(http.base_url.host, http.base_url.port)
