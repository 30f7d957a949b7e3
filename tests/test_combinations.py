"""Every feature with every other: a seeded pairwise covering array, against the plain path."""

import functools
import random
from itertools import combinations

import pytest
import torch

from kimi_k3_vl import LLM
from tests import oracle
from tests.chat.support import json_schema, user, write_vocabulary
from tests.oracle import drafters
from tests.runner import support
from tests.runner.cache_formats import FP8_LIMIT

FEATURES = {
    "target": ["off", *support.TARGETS],
    "stages": [1, 3],
    "drafter": [None, "dspark", "dflash"],
    "reuse": [False, True],
    "cache": ["auto", "fp8"],
    "shards": [1, 4],
    "image": [False, True],
    "grammar": [False, True],
    "chunk": [512, 70],
}
TOKENS = 3


def pairs_in(row):
    return set(combinations(row.items(), 2))


def covering_rows():
    """Greedily takes, of some random rows, the one that holds the most pairs not yet covered."""
    rng, rows = random.Random(0), []
    left = {
        ((a, x), (b, y))
        for a, b in combinations(FEATURES, 2)
        for x in FEATURES[a]
        for y in FEATURES[b]
    }
    while left:
        tries = [{k: rng.choice(values) for k, values in FEATURES.items()} for _ in range(200)]
        rows.append(max(tries, key=lambda row: len(pairs_in(row) & left)))
        left -= pairs_in(rows[-1])
    return rows


ROWS = covering_rows()


def name(row):
    return "-".join(f"{key}={value}" for key, value in row.items() if value != FEATURES[key][0])


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    sizes = {"tiny": 512, "heads128": 1024}
    return {case: write_vocabulary(tmp_path_factory.mktemp(case), n) for case, n in sizes.items()}


def ask(llm, image, grammar):
    parts = [{"type": "image", "image": oracle.HERE / "tiny" / "image0.png"}] * image
    messages = [user([*parts, {"type": "text", "text": "Is it the third or the ninth one? " * 3}])]
    form = {"response_format": json_schema({"type": "array", "minItems": 2})} if grammar else {}
    return llm.chat(messages, support.greedy(TOKENS), reasoning_effort="none", **form)


@functools.cache
def plain_reply(case, vocabulary, cache, image, grammar):
    options = {"tokenizer": vocabulary, "max_seq_len": 512, "kv_cache_config": {"dtype": cache}}
    with support.fp32_llm(case, **options) as llm:
        return ask(llm, image, grammar).outputs[0]


def replies(row, case, vocabularies, folder, **options):
    """The plain path's reply, this combination's, and the steps that it took."""
    vocabulary = vocabularies[case]
    options |= {"modeling_v2": "off", "tensor_parallel_size": 4}
    options |= support.target_options(row["target"]) if row["target"] != "off" else {}
    if row["drafter"]:
        options["speculative_config"] = drafters.fitted(row["drafter"], oracle.HERE / case, folder)
    cache = {"dtype": row["cache"], "enable_block_reuse": row["reuse"], "max_tokens": 2048}
    with LLM(
        oracle.checkpoint(case), tokenizer=vocabulary, max_batch_size=1, max_seq_len=512,
        max_num_tokens=row["chunk"], pipeline_parallel_size=row["stages"],
        decode_context_parallel_size=row["shards"],
        kv_cache_config=cache, **options,
    ) as llm:  # fmt: skip
        support.fill_with_nan(llm.engine.worker)
        for _ in range(1 + row["reuse"]):
            result = ask(llm, row["image"], row["grammar"])
        assert bool(result.cached_tokens) == row["reuse"]
        assert bool(result.outputs[0].acceptance.cycles) == bool(row["drafter"])
        steps = llm.engine.worker.steps
    want = plain_reply(case, vocabulary, row["cache"], row["image"], row["grammar"])
    return want, result.outputs[0], steps


@pytest.mark.parametrize("row", ROWS, ids=name)
def test_a_combination_gives_the_plain_paths_reply(row, vocabularies, tmp_path):
    want, got, _ = replies(row, "tiny", vocabularies, tmp_path, dtype="float32")
    assert got.token_ids == want.token_ids
    limit = FP8_LIMIT if row["cache"] == "fp8" else oracle.FP32_LIMIT
    oracle.assert_rows_within(*(finite(reply) for reply in (got, want)), limit)


@pytest.mark.gpu
@pytest.mark.parametrize("row", ROWS[:5], ids=name)
def test_a_combination_gives_the_plain_paths_logits_in_graphs(row, vocabularies, tmp_path):
    graphs = {"batch_sizes": [1], "num_tokens": [70]}
    want, got, steps = replies(row, "heads128", vocabularies, tmp_path, cuda_graph_config=graphs)
    assert steps["graph_cycle" if row["drafter"] else "graph"] and not steps["decode"]
    # Rows after a token that differs belong to another sequence.
    same = 1 + next((i for i in range(TOKENS) if got.token_ids[i] != want.token_ids[i]), TOKENS)
    oracle.assert_rows_within(finite(got)[:same], finite(want)[:same], 0.30, median=0.05)


def finite(reply):
    """A grammar may have masked some of the logits."""
    return torch.nan_to_num(reply.generation_logits, nan=torch.nan, neginf=0.0)
