"""`kv_cache_config.dtype: fp8`, against attention that rounds its latents by itself."""

import pytest
import torch

from kimi_k3_vl import LLM
from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.ops.core.check import cell_arguments
from kimi_k3_vl.ops.core.op import Cell
from kimi_k3_vl.ops.mla.mla_append import mla_append
from tests import oracle
from tests.gates import accuracy
from tests.runner import support
from tests.runner.cache_formats import FP8, FP8_LIMIT, logits_with_rounded_latents
from tests.targets.support import CPU, GPU


def test_the_cache_changes_nothing_but_the_rounding_of_latents():
    layout = support.target_options("tp8_moetp8ep1")
    with support.fp32_llm(max_num_tokens=79, **layout, **FP8) as llm:
        support.fill_with_nan(llm.engine.worker)
        (result,) = llm.generate([support.prompt_ids("tiny", "long")], support.greedy(3))
        for cache in llm.engine.worker.stages[0].caches[0]:
            if isinstance(cache, KdaCache):
                assert cache.state.dtype == cache.conv.dtype == torch.float32
            else:
                assert cache.pages.element_size() == 1
    got, plain = result.outputs[0].generation_logits, oracle.expected("tiny")["long.greedy_logits"]
    oracle.assert_rows_within(got, logits_with_rounded_latents("tiny", "long")[149:152], FP8_LIMIT)
    assert oracle.row_errors(got, plain[:3]).min() > 2 * FP8_LIMIT


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
def test_appending_saturates_and_makes_no_nan(device):
    given = cell_arguments(mla_append, Cell("", lengths=[1], q_rank=8, ranks=1, fp8=True), device)
    keys = [448, 465, -480, 1e30, torch.inf, -torch.inf, 2**-10, 17]
    given["inbox"].parts[0, 0, 520:528] = torch.tensor(keys)
    mla_append(**given)
    row = given["cache"].pages[1, 0].float()
    assert row[512:520].tolist() == [448, 448, -448, 448, 448, -448, 0, 16]
    assert row.isfinite().all()


@pytest.mark.gpu
def test_the_kernels_keep_the_bf16_limits_against_that_reference():
    options = support.target_options("tp8_moetp8ep1") | support.SMALL_CACHE | FP8
    with LLM(oracle.checkpoint("heads128"), max_num_tokens=79, **options) as llm:
        for name in ("short", "long"):
            ids, want = support.prompt_ids("heads128", name), oracle.expected("heads128")
            params = support.greedy(8)
            (result,) = llm.generate([ids], params)
            reply = result.outputs[0]
            same = (torch.tensor(reply.token_ids) == want[f"{name}.greedy_ids"][:8]).cumprod(0)
            got = reply.generation_logits[: 1 + same.sum()]
            rounded = logits_with_rounded_latents("heads128", name)[len(ids) - 1 :][: len(got)]
            for label, rows in ("reference", rounded), ("oracle", want[f"{name}.greedy_logits"]):
                errors = oracle.row_errors(got, rows[: len(got)])
                print(f"{name}, against the {label}: {errors.median():.4f} / {errors.max():.4f}")
            oracle.assert_rows_within(got, rounded, 0.30, median=0.02)


@pytest.mark.gpu
def test_the_demos_recall_stays_within_two_points(tmp_path):
    plain, rounded = (accuracy.score("tp8_moetp8ep1", tmp_path, "recall", **o) for o in ({}, FP8))
    assert rounded >= max(accuracy.LEAST_PERCENT, plain - accuracy.MOST_POINTS_FROM_OFF)
