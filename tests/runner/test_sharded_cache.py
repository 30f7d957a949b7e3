"""`decode_context_parallel_size`, through `LLM`, against the oracle."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from kimi_k3_vl import LLM, SamplingParams
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.layers import mla, mla_sharded
from tests import oracle
from tests.gates import gate
from tests.oracle import drafters
from tests.runner import support
from tests.runner.cache_formats import FP8_LIMIT, logits_with_rounded_latents
from tests.runner.support import assert_continues_as_the_oracle, greedy, prompt_ids

TP8 = support.target_options("tp8_moetp8ep1")
WANT, SHORT, LONG = oracle.expected("tiny"), prompt_ids("tiny", "short"), prompt_ids("tiny", "long")


def sharded(size, **options):
    return support.fp32_llm(decode_context_parallel_size=size, **options)


@pytest.mark.parametrize(
    ("size", "layout"),
    [(2, TP8), (4, TP8 | {"allreduce_strategy": "nccl"}), (3, {"tensor_parallel_size": 6})],
    ids=["four groups", "two groups, without peer memory", "uneven shares of a page"],
)
def test_chunks_appends_and_decode_match_the_oracle_on_memory_full_of_nan(
    size, layout, monkeypatch
):
    # The long prompt's last chunk is an append, and the one before it gathers two spans.
    monkeypatch.setattr(mla_sharded, "EXPANDED_AT_ONCE", 64)
    with sharded(size, max_num_tokens=80, **layout) as llm:
        support.fill_with_nan(llm.engine.worker)
        plans = support.record_plans(llm.engine)
        # Most ranks hold nothing of a prompt of one token.
        results = llm.generate([SHORT, LONG, SHORT[:1]], [greedy(3), greedy(2), greedy(1)])
        pages = llm.engine.worker.stages[0].caches[0][3].pages
    chunks = [(len(row.tokens), row.cached) for plan in plans for row in plan.contexts]
    assert {mla.absorbs(*chunk) for chunk in chunks if chunk[1] >= 64} == {True, False}
    assert pages.shape[1] == -(-64 // size)
    short, long, first = (result.outputs[0] for result in results)
    assert_continues_as_the_oracle(short, "tiny", "short")
    assert_continues_as_the_oracle(long, "tiny", "long")
    oracle.assert_rows_within(first.generation_logits, WANT["short.logits"][:1], oracle.FP32_LIMIT)


def test_it_composes_with_fp8_stages_a_drafter_reuse_and_prompt_logprobs(tmp_path, monkeypatch):
    want = logits_with_rounded_latents("tiny", "long")
    script = support.script_drafts(monkeypatch, 200)
    support.write_script(script, LONG + WANT["long.greedy_ids"].tolist(), wrong=[153])
    options = {
        "pipeline_parallel_size": 2,
        "speculative_config": drafters.fitted("dspark", oracle.HERE / "tiny", tmp_path),
        "kv_cache_config": {"dtype": "fp8", "enable_block_reuse": True},
    }
    with sharded(8, **TP8, **options) as llm:
        (cold,) = llm.generate([LONG], SamplingParams(max_tokens=1, prompt_logprobs=0))
        (warm,) = llm.generate([LONG], greedy(6))
    scored = torch.tensor([each.chosen for each in cold.prompt_logprobs])
    assert torch.allclose(scored, want.log_softmax(1)[range(149), LONG[1:]], atol=0.02)
    assert warm.cached_tokens == 128 and warm.outputs[0].acceptance.accepted
    oracle.assert_rows_within(warm.outputs[0].generation_logits, want[149:155], FP8_LIMIT)


def test_it_composes_with_images_and_preemption():
    images = {"image": sorted((oracle.HERE / "tiny").glob("image*.png"))}
    pictured = {"prompt_token_ids": prompt_ids("tiny", "image"), "multi_modal_data": images}
    options = {"tensor_parallel_size": 2, "kv_cache_config": {"max_tokens": 192}}
    with sharded(2, **options) as llm:
        _, second = llm.generate([LONG[:127], pictured], greedy(3))
        assert llm.engine.scheduler.preemptions
    assert_continues_as_the_oracle(second.outputs[0], "tiny", "image")


def test_a_size_that_does_not_divide_the_stage_is_refused():
    with pytest.raises(ConfigError, match=r"decode_context_parallel_size is 3; .* divisor .*\(8\)"):
        sharded(3, **TP8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "layout"),
    [(8, TP8), (2, TP8), (4, TP8 | {"allreduce_strategy": "nccl"})],
    ids=["a whole stage", "four groups", "without peer memory"],
)
def test_the_kernels_keep_the_oracles_limits_in_graphs(size, layout, monkeypatch):
    monkeypatch.setattr(mla_sharded, "EXPANDED_AT_ONCE", 128)
    options = support.SMALL_CACHE | {"decode_context_parallel_size": size, "max_num_tokens": 130}
    with LLM(oracle.checkpoint("heads128"), **layout, **options) as llm:
        support.fill_with_nan(llm.engine.worker)
        prompts = [prompt_ids("heads128", name) for name in ("long", "short")]
        results = llm.generate(prompts, greedy(gate.TOKENS))
    for name, result in zip(("long", "short"), results, strict=True):
        reply = result.outputs[0]
        gate.compare(reply.token_ids, reply.generation_logits, "heads128", name, "bfloat16")


@pytest.mark.whole_gpu
def test_a_real_size_rank_holds_25_million_tokens_and_decodes_from_its_last_pages(tmp_path):
    """The model is cut to the example's first stage, since both stages do not fit one GPU."""
    if torch.cuda.get_device_properties(0).total_memory < 150e9:
        pytest.skip("this is the plan of an H200")
    config = json.loads((REAL_SIZE / "config.json").read_text())
    config["text_config"]["num_hidden_layers"] = 48
    (tmp_path / "config.json").write_text(json.dumps(config))
    example = Path(__file__).parents[2] / "examples" / "h200_2x8_long_context.yaml"
    options = yaml.safe_load(example.read_text()) | {
        "pipeline_parallel_size": 1,
        "loopback": True,
        "load_format": "dummy",
        "modeling_v2": "require",
        "cuda_graph_config": {"batch_sizes": [1], "num_tokens": []},
    }
    prompt = list(range(20_001))
    with LLM(tmp_path, **options) as llm:
        pages, capacity = llm.engine.scheduler.pages, llm.engine.capacity
        print(f"{64 * capacity.pages} tokens, {torch.cuda.memory_allocated() / 1e9:.1f} GB in use")
        assert 64 * capacity.pages >= 25_000_000
        (early,) = llm.generate([prompt], greedy(3))
        for key in list(pages.by_key):
            pages.evict(key)
        for page in range(1, capacity.pages - 400):
            pages.share(page)
        (late,) = llm.generate([prompt], greedy(3))
        assert not late.cached_tokens and min(pages.key_of) >= capacity.pages - 400
    logits = [result.outputs[0].generation_logits for result in (early, late)]
    assert logits[0].isfinite().all() and torch.equal(*logits)
