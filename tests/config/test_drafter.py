"""A drafter's config that cannot be run is refused with the key at fault."""

import json
import re

import pytest

from kimi_k3_vl import LLM, ConfigError
from kimi_k3_vl.weights.locate import locate

RAW = json.loads((locate("demo-dspark") / "config.json").read_text())


@pytest.mark.parametrize(
    ("changes", "messages"),
    [
        ({"hidden_act": "gelu"}, ['hidden_act is "gelu"; only "silu" is implemented']),
        ({"hidden_size": "8", "head_dim": 3}, ['hidden_size is "8"; it must', "head_dim is 3; it"]),
        ({"vocab_size": None}, ["vocab_size is missing"]),
        ({"layer_types": ["linear"]}, ['layer_types is ["linear"]; only "full_attention" or']),
        ({"rope_parameters": {"rope_type": "yarn"}}, ["rope_parameters.factor is missing"]),
        ({"rope_parameters": {"mscale": 1}}, ["rope_parameters.mscale is 1; only null"]),
        ({"dflash_config": {"target_layer_ids": [-1]}}, ["ids is [-1]; each item must be"]),
        ({"model_type": "k3_dspark"}, ["a drafter with MLA is not implemented"]),
    ],
)
def test_each_fault_is_named(tmp_path, changes, messages):
    (tmp_path / "config.json").write_text(json.dumps(RAW | changes))
    speculation = {"decoding_type": "DSpark", "speculative_model": str(tmp_path)}
    with pytest.raises(ConfigError, match="(?s)" + ".*".join(map(re.escape, messages))):
        LLM("demo", dtype="float32", speculative_config=speculation)
