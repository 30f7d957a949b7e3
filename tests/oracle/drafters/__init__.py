"""Synthetic drafters, and what their authors' code computes from them."""

import functools
import json
from pathlib import Path

from filelock import FileLock
from safetensors.torch import load_file

from kimi_k3_vl.config.model import ModelConfig
from tests.oracle import CACHE
from tests.oracle.make_drafter import digest, make_weights, write_checkpoint

HERE = Path(__file__).parent
CASES = ("dflash", "dspark", "dspark_speculators")


def config(case):
    return json.loads((HERE / case / "config.json").read_text())


@functools.cache
def checkpoint(case):
    """The folder of a case's drafter, written on first use. Tests must not change it."""
    recorded = json.loads((HERE / case / "case.json").read_text())
    folder, done = CACHE / case, CACHE / f"{case}.{recorded['weights_sha256']}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{case}.lock"):
        if not done.exists():
            weights = make_weights(config(case), recorded["seed"])
            assert digest(weights) == recorded["weights_sha256"]
            write_checkpoint(config(case), weights, folder)
            done.touch()
    return folder


def fitted(case, target, folder):
    """An untrained drafter like a case's, for the model in `target`. Returns its options."""
    model, raw = ModelConfig.load(target), config(case)
    body, fields = raw.get("transformer_layer_config", raw), raw.get("dflash_config", raw)
    body |= {"hidden_size": model.hidden_size, "vocab_size": model.vocab_size}
    body |= {"intermediate_size": 256, "num_attention_heads": 16}
    taps = [0, model.attn_res_block_size - 1, model.num_layers - 1]
    if body is raw:
        fields["target_layer_ids"] = taps
    else:
        raw["aux_hidden_state_layer_ids"] = [tap + 1 for tap in taps]
        raw["draft_vocab_size"] = model.vocab_size
    write_checkpoint(raw, make_weights(raw, 0), folder)
    return {"decoding_type": case.partition("_")[0], "speculative_model": str(folder)}


@functools.cache
def expected(case):
    return load_file(HERE / case / "expected.safetensors")
