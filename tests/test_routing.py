import dataclasses
import json
import logging
import subprocess
import sys

import pytest

from kimi_k3_vl import routing
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.config import machine, requirements
from kimi_k3_vl.config.deployment import Deployment, Mapping
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.errors import ConfigError
from tests.oracle import HERE

MODEL = HERE / "heads128"
GENERIC = "KimiK3"


@pytest.fixture(autouse=True)
def tp16_targets_and_no_mode(monkeypatch):
    """A target added later must not turn one of these refusals into a match."""
    monkeypatch.setattr(routing, "TARGETS", ("tp16_moetp4ep4", "tp16_moetp16ep1"))
    monkeypatch.delenv(routing.MODE_VARIABLE, raising=False)


def deployment(**changes):
    """`heads128` on tp16_moetp4ep4 and sm_90, with any field of it, its mapping or its config."""

    def changed(value):
        fields = {field.name for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **{k: v for k, v in changes.items() if k in fields})

    config, mapping = changed(ModelConfig.load(MODEL)), changed(Mapping(16, 1, 4, 4))
    return changed(Deployment(config, mapping, "sm_90"))


@pytest.mark.parametrize(
    ("option", "variable", "mode"),
    [
        (None, None, "off"),
        (None, "", "off"),
        (None, " Require\n", "require"),
        ("AUTO", None, "auto"),
        ("off", "require", "off"),
        ("", "auto", "auto"),
    ],
)
def test_the_option_beats_the_variable_and_both_take_any_case(monkeypatch, option, variable, mode):
    if variable is not None:
        monkeypatch.setenv("TRTLLM_MODELING_V2", variable)
    assert routing.read_mode(option) == mode


@pytest.mark.parametrize("option", [None, "auto"])
@pytest.mark.parametrize("typo", ["required", "1", "on"])
def test_a_typo_never_means_off(monkeypatch, option, typo):
    monkeypatch.setenv("TRTLLM_MODELING_V2", typo)
    with pytest.raises(ValueError, match=f"TRTLLM_MODELING_V2 is '{typo}'.* off, auto, require"):
        routing.read_mode(option)


@pytest.mark.parametrize("mode", ["auto", "require"])
@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({}, "Tp16Moetp4Ep4"),
        ({"arch": "sm_100", "moe_tp_size": None}, "Tp16Moetp4Ep4"),
        ({"arch": "cpu", "dtype": "float32", "kda_head_dim": 16}, "Tp16Moetp4Ep4"),
        ({"vocab_size": 1001, "dense_width": 100, "hidden_size": 384}, "Tp16Moetp4Ep4"),
        ({"moe_tp_size": 16, "moe_ep_size": 1, "num_experts": 17}, "Tp16Moetp16Ep1"),
        ({"moe_tp_size": 16, "moe_ep_size": None, "speculation": "DSpark"}, "Tp16Moetp16Ep1"),
        ({"tp_size": 8, "pp_size": 2, "moe_tp_size": 8, "moe_ep_size": 1}, "Tp8Moetp8Ep1"),
    ],
)
def test_a_matching_deployment_gets_its_target(mode, changes, name, monkeypatch):
    monkeypatch.setattr(routing, "TARGETS", (*routing.TARGETS, "tp8_moetp8ep1"))
    assert routing.resolve(deployment(**changes), mode).__name__ == name
    assert routing.resolve(deployment(**changes), "off").__name__ == GENERIC


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"moe_tp_size": None, "moe_ep_size": None}, "expert split is unset; set moe_tensor"),
        ({"moe_tp_size": 2, "moe_ep_size": 8}, "moe_expert_parallel_size to 4"),
        ({"tp_size": 8, "moe_tp_size": 2}, "tensor_parallel_size is 8; set it to 16"),
        ({"num_experts": 34}, "num_experts is 34; use a checkpoint in which it is a multiple of 4"),
        ({"expert_width": 160}, "moe_intermediate_size is 160; .* a multiple of 128"),
    ],
)
def test_what_only_a_target_refuses_runs_the_generic_model_under_auto(changes, reason, caplog):
    requirements.check(deployment(**changes))
    with pytest.raises(ValueError, match=reason):
        routing.resolve(deployment(**changes), "require")
    with caplog.at_level(logging.WARNING):
        assert routing.resolve(deployment(**changes), "auto").__name__ == GENERIC
    assert reason.split(";")[0] in caplog.text


@pytest.mark.parametrize(
    ("changes", "reason", "on_cpu_too"),
    [
        ({"quantization": "none"}, "quantization is none; use an MXFP4", True),
        ({"pp_size": 5}, "pipeline_parallel_size is 5; set it to at most 4", True),
        ({"attention_dp": True}, "enable_attention_dp is true; set it to false", True),
        ({"kda_heads": 24}, "linear_attn_config.num_heads is 24; set tensor_parallel_size", True),
        ({"mla_heads": 8}, "num_attention_heads is 8; set tensor_parallel_size", True),
        ({"latent_size": 48}, "routed_expert_hidden_size is 48", True),
        ({"expert_width": 200}, "moe_intermediate_size is 200", True),
        ({"expert_width": 96}, "moe_tensor_parallel_size is 4; set it to at most 3", True),
        ({"num_experts": 2}, "moe_expert_parallel_size is 4; set it to at most 2", True),
        ({"moe_ep_size": 3}, "expert split is moe_tp 4, moe_ep 3; .* their product", True),
        ({"tokens_per_block": 32}, "tokens_per_block is 32; set it to 64", True),
        ({"kv_dtype": "nvfp4"}, "kv_cache_config.dtype is nvfp4; set it to auto", True),
        ({"state_dtype": "bfloat16"}, "mamba_ssm_cache_dtype is bfloat16; set it to float32", True),
        ({"dtype": "float16"}, "dtype is float16; set it to bfloat16", True),
        ({"dtype": "float32"}, "dtype is float32; set it to bfloat16", False),
        ({"arch": "sm_80"}, "device is sm_80; .* sm_90 or sm_100", False),
        ({"kda_head_dim": 64}, "head_dim is 64; the GPU kernels need 128", False),
        ({"conv_taps": 3}, "short_conv_kernel_size is 3", False),
        ({"kv_rank": 256}, "kv_lora_rank is 256", False),
        ({"nope_dim": 64}, "qk_nope_head_dim is 64", False),
        ({"rope_dim": 32}, "qk_rope_head_dim is 32", False),
        ({"v_dim": 64}, "v_head_dim is 64", False),
        ({"v_dim": 256}, "v_head_dim is 256; .* no wider than its keys", True),
        ({"decay_bound": -6.0}, "gate_lower_bound is -6.0; the GPU kernels need at least", False),
        ({"q_rank": 100}, "q_lora_rank is 100", False),
        ({"q_rank": 8200}, "q_lora_rank is 8200", False),
        ({"hidden_size": 576}, "hidden_size is 576", False),
        ({"hidden_size": 16512}, "hidden_size is 16512", False),
        ({"latent_size": 96}, "routed_expert_hidden_size is 96", False),
        ({"num_experts": 1028}, "num_experts is 1028", False),
        ({"num_experts": 64, "top_k": 33}, "num_experts_per_token is 33", False),
    ],
)
def test_routing_declines_whatever_the_model_refuses(changes, reason, on_cpu_too):
    with pytest.raises(ConfigError, match=reason):
        requirements.check(deployment(**changes))
    with pytest.raises(ValueError, match=reason):
        routing.resolve(deployment(**changes), "require")
    assert (routing.route(deployment(**changes | {"arch": "cpu"})).target is None) == on_cpu_too


def test_a_target_is_found_by_its_name():
    assert routing.target_mapping("tp16_moetp16ep1") == Mapping(16, 1, 16, 1)
    with pytest.raises(ValueError, match="no target 'tp16'; the targets are tp16_moetp4ep4, "):
        routing.target_class("tp16")


@pytest.mark.parametrize("text", ["9.0", "9", "90", "sm_90", " SM90a"])
def test_an_architecture_may_be_written_in_several_ways(text):
    assert machine.parse_arch(text) == "sm_90"
    assert machine.parse_arch(text.replace("9", "10")) == "sm_100"


@pytest.mark.parametrize(
    ("flags", "status", "line"),
    [
        ("--tp 16 --moe-tp 4 --ep 4 --sm 9.0", 0, "target: tp16_moetp4ep4"),
        ("--config YAML --sm 10.0", 0, "target: tp16_moetp16ep1"),
        ("--config YAML --moe-tp 4 --ep 4 --sm cpu", 0, "target: tp16_moetp4ep4"),
        ("--config YAML --sm 8.0", 1, "FAIL  device is sm_80"),
        ("--config YAML --sm 9.0 --pp 2", 0, "target: tp16_moetp16ep1"),
        ("--config YAML --sm 9.0 --pp 5", 1, "FAIL  pipeline_parallel_size is 5"),
        ("--config YAML --sm 9.0 --attention-dp", 1, "FAIL  enable_attention_dp is true"),
        ("--tp 16 --sm 9.0", 1, "for tp16_moetp16ep1: expert split is unset; set moe_tensor"),
        ("--tp 0 --sm 9.0", 1, "tensor_parallel_size is 0"),
        ("--tp 16 --sm hopper", 1, "'hopper' is not a compute capability"),
    ],
)
def test_explain_prints_the_criteria_and_exits_0_only_on_a_match(
    tmp_path, capsys, flags, status, line
):
    options = tmp_path / "k3.yaml"
    options.write_text("tensor_parallel_size: 16\nmoe_tensor_parallel_size: 16\n")
    arguments = [str(options) if flag == "YAML" else flag for flag in flags.split()]
    assert main(["explain", "--model", str(MODEL), *arguments]) == status
    assert line in "".join(capsys.readouterr())


def test_explain_declines_another_architecture(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]}))
    assert main(["explain", "--model", str(tmp_path), "--sm", "9.0"]) == 1
    assert "LlamaForCausalLM" in capsys.readouterr().err


def imported_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_explain_imports_no_torch():
    arguments = ["explain", "--model", str(MODEL), "--tp", "16", "--ep", "1", "--sm", "9.0"]
    modules = imported_by(f"from kimi_k3_vl.cli.main import main; assert not main({arguments})")
    assert "kimi_k3_vl.targets.tp16_moetp16ep1.requirements" in modules
    assert "torch" not in modules


def test_off_imports_no_target():
    modules = imported_by("from kimi_k3_vl import routing; routing.resolve(None, 'off')")
    assert "kimi_k3_vl.layers.model" in modules
    assert not [name for name in modules if name.startswith("kimi_k3_vl.targets.")]
