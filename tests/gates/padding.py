"""Checkpoints grown to divide by any layout, while computing the same function.

Added heads and expert columns are zero, and added experts have a bias that never wins.
"""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from kimi_k3_vl import demo
from tests import oracle
from tests.oracle.make_checkpoint import MX_BLOCK, shards

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "U8": torch.uint8}
FILL = {"e_score_correction_bias": -100, "weight_scale": 127}  # 127 is a scale of one


def checkpoint_for(case, mapping, scratch):
    source = demo.locate(case) if case == demo.NAME else oracle.checkpoint(case)
    config = json.loads((source / "config.json").read_text())
    text, (moe_tp, moe_ep) = config["text_config"], mapping.expert_split
    added = 0
    for section, key, step in (
        (text, "num_attention_heads", mapping.tp_size),
        (text, "num_key_value_heads", mapping.tp_size),
        (text["linear_attn_config"], "num_heads", mapping.tp_size),
        (text, "num_experts", moe_ep),
        (text, "moe_intermediate_size", MX_BLOCK * moe_tp),
    ):
        added += -section[key] % step
        section[key] += -section[key] % step
    if not added:
        return source
    folder = shutil.copytree(
        source, scratch / case, ignore=shutil.ignore_patterns("model*.safetensors*")
    )
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        k: t for file in source.glob("model*.safetensors") for k, t in load_file(file).items()
    }
    weight_map = {}
    for file, specs in shards(config).items():
        save_file({spec.name: pad(tensors.get(spec.name), spec) for spec in specs}, folder / file)
        weight_map |= {spec.name: file for spec in specs}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def pad(tensor, spec):
    fill = FILL.get(spec.name.rpartition(".")[2], 0)
    padded = torch.full(spec.shape, fill, dtype=DTYPES[spec.dtype])
    if tensor is not None:
        padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
