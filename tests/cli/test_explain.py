"""`kimi-k3 explain` at the real size: the example files, others' files, and its advice."""

import json
import logging
import os
import re
from pathlib import Path

import pytest

from kimi_k3_vl import LLM, routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.cli.main import main
from tests import oracle

CONFIGS, EXAMPLES = Path(__file__).with_name("configs"), Path(__file__).parents[2] / "examples"
DATA = os.environ.get("KIMI_K3_DATA")
# The published config has the vision tower too.
MODEL = Path(DATA, "kimi-k3") if DATA else REAL_SIZE
DRAFTER = Path(DATA, "drafters", "SpecForge--kimi-k3-dspark") if DATA else REAL_SIZE / "drafter"


@pytest.fixture
def explain(capsys, monkeypatch):
    monkeypatch.setattr(routing, "TARGETS", routing.TARGETS[:3])
    monkeypatch.delenv(routing.MODE_VARIABLE, raising=False)

    def run(flags, model=MODEL):
        status = main(["explain", "--model", str(model), "--sm", "9.0", *flags.split()])
        return status, "".join(capsys.readouterr())

    return run


def as_flags(advice):
    """Turns `set A to 1, B to 2` and `A is 3; set it to 4` into flags."""
    pairs = re.findall(r"(\w+_size) to (\d+)", advice)
    pairs += re.findall(r"([\w.]+) is \S+; set it to (\w+)", advice)
    return "".join(f" --set {option}={value}" for option, value in pairs)


@pytest.mark.parametrize(
    ("example", "gpu", "stages", "tokens"),
    [
        ("h200_2x8", "--gpu-memory 143771MiB", 2, 2_000_000),
        ("h200_2x8", "--gpu-memory 141", 2, 2_000_000),
        ("h200_2x8", "--gpu-memory 180 --sm 10.0", 2, 2_000_000),
        ("h200_2x8_long_context", "--gpu-memory 143771MiB", 2, 25_000_000),
        ("h100_4x8", "--gpu-memory 80", 4, 2**20),
        ("b300_1x8", "--gpu-memory 270 --sm 10.3", 1, 2**20),
        ("tp16_moetp4ep4", "--gpu-memory 186 --sm 10.0 --gpus_per_node 4", 1, 2**20),
        ("tp16_moetp16ep1", "--gpu-memory 186 --sm 10.0 --gpus_per_node 4", 1, 2**20),
    ],
)
def test_the_real_model_fits_each_cluster_at_its_whole_context(
    explain, example, gpu, stages, tokens
):
    status, output = explain(f"--config {EXAMPLES / example}.yaml {gpu}")
    assert status == 0 and "warning" not in output
    cached = re.search(r"it fits, with max_seq_len 1048576 and (\d+) cached tokens", output)
    assert int(cached[1]) >= tokens
    weights = list(map(float, re.findall(r"weights +(\S+) GB", output)))
    assert len(weights) == stages
    ranks = 16 if example.startswith("tp16") else 8
    assert sum(weights) * ranks == pytest.approx(1561, rel=0.03)  # The checkpoint has 1,561 GB.


@pytest.mark.parametrize("name", ["host_keys", "reuse", "dspark"])
def test_a_file_written_for_the_other_host_routes_to_its_target(explain, name):
    drafter = f"--set speculative_config.speculative_model={DRAFTER}" * (name == "dspark")
    status, output = explain(f"--config {CONFIGS / name}.yaml --gpu-memory 150 {drafter}")
    assert status == 0 and "target: tp16_moetp4ep4" in output
    assert ("drafter: DSpark" in output) == (name == "dspark")
    assert ("print_iter_log" in output) == (name == "host_keys")
    snapshots = int(re.search(r"(\d+) KDA states", output)[1]) > 32
    assert snapshots == (name == "reuse")


def test_a_drafters_block_size_may_be_repeated_but_not_changed(explain):
    config = json.loads((DRAFTER / "config.json").read_text())
    flags = f"--config {CONFIGS}/dspark.yaml --set speculative_config.speculative_model={DRAFTER}"
    flags += " --set speculative_config.block_size="
    assert explain(f"{flags}{config['block_size']}")[0] == 0
    status, output = explain(f"{flags}3")
    assert status == 1 and "block_size is 3" in output


def test_attention_data_parallelism_and_its_expert_split_are_named_together(explain):
    status, output = explain(f"--config {CONFIGS}/attention_dp.yaml")
    assert status == 1 and "no target matches" in output
    assert "enable_attention_dp is true" in output
    assert "expert split is moe_tp 1, moe_ep 16" in output
    assert "the generic path would not serve this either" in output


def test_every_obstacle_is_reported_at_once(explain, monkeypatch):
    monkeypatch.setenv(routing.MODE_VARIABLE, "yes")
    status, output = explain(
        "--tp 8 --ep 8 --gpu-memory 80 --set max_bach_size=1 --set kv_cache_config.dtyp=auto "
        "--set kv_cache_config.tokens_per_block=32 --set speculative_config.decoding_type=DSpark "
        "--set speculative_config.speculative_model=/absent"
    )
    assert status == 1
    for obstacle in (
        "did you mean max_batch_size", "did you mean kv_cache_config.dtype", "/absent",
        "tokens_per_block is 32", "TRTLLM_MODELING_V2 is 'yes'", "expert split is moe_tp 1",
        "it does not fit",
    ):  # fmt: skip
        assert obstacle in output


def test_a_limit_that_no_memory_would_allow_is_refused_without_a_plan(explain):
    status, output = explain("--tp 16 --ep 4 --max_seq_len 2000000")
    assert status == 1 and "max_position_embeddings is 1048576" in output


@pytest.mark.parametrize(
    ("layout", "advice"),
    [
        ("--tp 16 --ep 16", "run `kimi-k3 new-target tp16_moetp1ep16`\n"),
        ("--tp 12", "new-target tp12_moetp12ep1`, and set moe_tensor_parallel_size to 12"),
    ],
)
def test_a_layout_that_fits_without_a_target_is_offered_one(explain, layout, advice):
    status, output = explain(f"{layout} --gpu-memory 192")
    assert status == 1 and advice in output
    assert "the generic path would serve this layout" in output
    assert "new-target" not in explain(f"{layout} --gpu-memory 80")[1]


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 32 --gpu-memory 80",
        "--tp 8 --ep 8 --gpu-memory 141",
        "--tp 32 --set decode_context_parallel_size=32",
        "--tp 7 --attention-dp --gpu-memory 288",
        "--tp 4 --pp 2 --gpu-memory 180 --max_seq_len 1000000",
    ],
)
def test_following_the_advice_for_a_target_reaches_it(explain, flags):
    advice = re.findall(r"^  for (\w+): (.*)", explain(flags)[1], re.MULTILINE)
    assert advice
    for target in dict(advice):
        changes = as_flags(" ".join(line for name, line in advice if name == target))
        status, output = explain(flags + changes)
        assert status == 0 and f"target: {target}" in output


def test_following_any_layout_that_is_advised_for_memory_works(explain):
    flags = "--tp 8 --moe-tp 8 --ep 1 --gpu-memory 141"
    lines = re.findall(r"^  \w+_parallel_size \d.*", explain(flags)[1], re.MULTILINE)
    assert len(lines) == 2
    for line in lines:
        settings = re.findall(r"(\w+_size) (\d+)", line)
        assert explain(flags + "".join(f" --set {k}={v}" for k, v in settings))[0] == 0


def test_a_target_that_cannot_split_the_model_is_not_advised(explain, tmp_path):
    config = json.loads((oracle.HERE / "heads128" / "config.json").read_text())
    config["text_config"] |= {"num_attention_heads": 24, "num_key_value_heads": 24}
    (tmp_path / "config.json").write_text(json.dumps(config))
    _, output = explain("--tp 4", tmp_path)
    assert "tp16_moetp4ep4 cannot split this model: num_attention_heads is 24" in output
    assert "set it to 16" not in output and "set it to 8" in output


@pytest.mark.parametrize(
    ("gpu", "stages"),
    [("9.0", 2), ("10.0 --set decode_context_parallel_size=16", 2), ("9.0 --gpu-memory 80", 3)],
)
def test_a_group_that_spans_nodes_is_told_its_cost_and_a_layout_that_works(explain, gpu, stages):
    flags = f"--tp 16 --ep 4 --gpus_per_node 8 --sm {gpu}"
    warning = re.search("warning: .*", explain(flags)[1])[0]
    # A sharded cache adds two exchanges to each of the 24 MLA layers. Each takes 27 to 42 µs.
    trips = 395 + 48 * ("decode_context" in gpu)
    cost = f"{trips} times, which adds about {trips * 0.027:.1f} to {trips * 0.042:.1f} ms"
    assert f"crosses the network {cost}" in warning
    assert f"tensor_parallel_size to 8, pipeline_parallel_size to {stages}" in warning
    status, output = explain(flags + as_flags(warning))
    assert status == 0 and "warning" not in output


def test_hopper_nodes_of_four_are_advised_a_new_target(explain):
    _, output = explain("--tp 16 --ep 4 --gpus_per_node 4")
    assert re.search("warning: .*new-target tp4_moetp4ep1.*pipeline_parallel_size to 4", output)


def test_the_start_up_log_warns_of_a_group_that_spans_nodes(caplog):
    for ranks, stages in (2, 2), (4, 1):
        layout = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages}
        with caplog.at_level(logging.WARNING):
            LLM(oracle.checkpoint("tiny"), dtype="float32", gpus_per_node=2, **layout).shutdown()
        assert ("spans nodes of 2 GPUs" in caplog.text) == (ranks == 4)
    assert "tensor_parallel_size to 2, pipeline_parallel_size to 2" in caplog.text
