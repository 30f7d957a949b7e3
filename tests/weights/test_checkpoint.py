"""Loading: what is refused and how it is named, and what a rank reads."""

import copy
import json
import math
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kimi_k3_vl import LLM, routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.config.deployment import Deployment, Mapping
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.weights.checkpoint import Checkpoint
from kimi_k3_vl.weights.manifest import text_tensors
from kimi_k3_vl.weights.safetensors import CheckpointError
from kimi_k3_vl.weights.synthetic import SyntheticWeights
from tests import oracle
from tests.targets.support import CPU, Cluster, every_kind_of_step

TINY = ModelConfig.load(oracle.HERE / "tiny")
LAYER = "language_model.model.layers.1"
EXPERT = f"{LAYER}.block_sparse_moe.experts"
SHARD = "model-00002-of-000013.safetensors"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(oracle.checkpoint("tiny"), tmp_path / "model")


def load(folder):
    LLM(folder, dtype="float32", max_seq_len=64).shutdown()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{EXPERT}.15.w2.weight_scale", None, "missing tensors: "),
        (f"{LAYER}.self_attn.dt_bias", None, "missing tensors: "),
        (f"{EXPERT}.16.w1.weight_packed", lambda _: torch.zeros(4).byte(), "unknown tensors: "),
        (f"{LAYER}.self_attn.o_proj.bias", lambda _: torch.zeros(4), "unknown tensors: "),
        (f"{LAYER}.self_attn.o_proj.weight", lambda x: x.T.contiguous(), ""),
        (f"{LAYER}.block_sparse_moe.gate.e_score_correction_bias", torch.Tensor.bfloat16, ""),
        (f"{LAYER}.self_attn.A_log", lambda x: x + 1, ""),
    ],
    ids=["expert", "vector", "extra expert", "bias", "transposed", "rounded", "A_log's tail"],
)
def test_a_wrong_tensor_stops_the_load_and_is_named(folder, name, change, message):
    tensors = {key: value.clone() for key, value in load_file(folder / SHARD).items()}
    original = tensors.pop(name, None)
    save_file(tensors | ({name: change(original)} if change else {}), folder / SHARD)
    with pytest.raises(CheckpointError, match=re.escape(message + name)):
        load(folder)


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100_000)])
def test_a_missing_or_cut_shard_is_named(folder, damage):
    damage(folder / SHARD)
    with pytest.raises(CheckpointError, match=SHARD):
        load(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_act", "silu"),
        ("mla_use_nope", False),
        ("mla_use_output_gate", False),
        ("linear_attn_config.use_full_rank_gate", False),
        ("linear_attn_config.gate_lower_bound", None),
        ("linear_attn_config.kda_layers", [0, 1]),
        ("latent_moe_use_norm", False),
        ("moe_renormalize", False),
        ("moe_router_activation_func", "softmax"),
        ("num_expert_group", 8),
        ("num_experts_per_token", 17),
        ("tie_word_embeddings", True),
        ("hidden_size", "128"),
        ("quantization_config.config_groups.group_0.weights.group_size", 16),
    ],
)
def test_a_config_that_is_not_implemented_is_refused_by_name(key, value):
    raw = section = copy.deepcopy(TINY.raw)
    *path, last = f"text_config.{key}".split(".")
    for part in path:
        section = section[part]
    section[last] = value
    with pytest.raises(ConfigError, match=re.escape(f"text_config.{key} is ")):
        ModelConfig.from_dict(raw)


@pytest.mark.parametrize("target", ["tp16_moetp4ep4", "tp16_moetp16ep1"])
def test_a_rank_reads_only_its_own_part_of_each_large_tensor(target):
    source, read = Checkpoint(oracle.checkpoint("tiny"), TINY), {}
    read_stack = source.read_stack

    def counting(names, *arguments):
        parts = read_stack(names, *arguments)
        read.update({name: read.get(name, 0) + parts[0].numel() for name in names})
        return parts

    source.read_stack = counting
    deployment = Deployment(TINY, routing.target_mapping(target), "cpu")
    routing.target_class(target)(deployment, source, Loopback(16, rank=6), CPU)
    sizes = {name: math.prod(shape) for name, shape, _ in text_tensors(TINY)}
    for part in (".experts.", "q_proj", "o_proj", "kv_b_proj", "shared_experts", "lm_head"):
        names = [name for name in sizes if part in name]
        assert 16 * sum(read.get(name, 0) for name in names) == sum(sizes[name] for name in names)


def test_synthetic_weights_are_one_model_however_they_are_split():
    def logits(mapping, mode, seed=0):
        deployment = Deployment(TINY, mapping, "cpu", "float32")
        cluster = Cluster(deployment, SyntheticWeights(TINY, seed), mode=mode)
        return cluster.step(next(every_kind_of_step("tiny"))[1])

    whole = logits(Mapping(), "off")
    oracle.assert_rows_within(logits(Mapping(8, moe_tp_size=4), "off"), whole, oracle.FP32_LIMIT)
    assert oracle.row_errors(logits(Mapping(), "off", seed=1), whole).min() > 1


@pytest.mark.outside_data("KIMI_K3_DATA")
def test_the_real_size_config_gives_the_published_tensors():
    data = Path(os.environ["KIMI_K3_DATA"], "kimi-k3")
    config = ModelConfig.load(REAL_SIZE)
    assert config == ModelConfig.load(data)
    dtypes = {"BF16": torch.bfloat16, "F32": torch.float32, "U8": torch.uint8}
    published = json.loads((data / "tensors.json").read_text())["tensors"]
    wanted, found = {}, {}
    for name, entry in published.items():
        if name.startswith("language_model."):
            key = re.sub(r"\{\w+\}", "N", name), tuple(entry["shape"]), dtypes[entry["dtype"]]
            wanted[key] = wanted.get(key, 0) + entry["count"]
    for name, *form in text_tensors(config):
        key = re.sub(r"\.\d+\.", ".N.", name), *form
        found[key] = found.get(key, 0) + 1
    assert found == wanted
