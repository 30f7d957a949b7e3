"""Which model the host gets for its settings. No weights are loaded."""

import re

import pytest
import torch
from tensorrt_llm import _models, _ranks, _settings

from kimi_k3_vl import routing
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.trtllm import OWN_MODE_VARIABLE, factory, settings
from kimi_k3_vl.trtllm.model import TrtllmModel
from tests.trtllm.engine import Engine, read_config, text_only

BUILT_IN = _models.KimiK3ForConditionalGeneration
UNSET = {"moe_tensor_parallel_size": -1, "moe_expert_parallel_size": -1}
PIECEWISE = _settings.PrefillCudaGraphBackend.PIECEWISE
OTHER_MATHS = text_only(read_config("tiny")) | {"hidden_act": "silu"}


def cache(**options):
    return {"kv_cache_config": options}


DECLINED = {
    "expert split is unset": UNSET,
    "tensor_parallel_size is 4": UNSET | {"tensor_parallel_size": 4},
    "pipeline_parallel_size is 2": {"pipeline_parallel_size": 2},
    "context_parallel_size is 2": {"context_parallel_size": 2},
    "enable_attention_dp is true": {"enable_attention_dp": True},
    "dtype is float16": {"dtype": torch.float16},
    "quant_algo is nvfp4": {"quant_algo": "NVFP4"},
    'hidden_act is "silu"': {"config": OTHER_MATHS},
    "kv_cache_config.dtype is nvfp4": cache(dtype="nvfp4"),
    "kv_cache_config.dtype is mixed_nvfp4_bfloat16": cache(dtype="mixed_nvfp4_bfloat16"),
    "mamba_ssm_cache_dtype is bfloat16": cache(mamba_ssm_cache_dtype="bfloat16"),
    "tokens_per_block is 32": cache(tokens_per_block=32),
    "enable_kv_pool_rebalance is true": cache(enable_kv_pool_rebalance=True),
    "speculative_config is set": {"speculative_config": _settings.DecodingConfig("DSpark")},
    "attn_backend is flashinfer": {"attn_backend": "FLASHINFER"},
    "allreduce_strategy is lowprecision": {"allreduce_strategy": "LOWPRECISION"},
    "load_format is gms": {"load_format": _settings.LoadFormat.GMS},
    "max_beam_width is 2": {"max_beam_width": 2},
    "prefill_cuda_graph_backend is piecewise": {"prefill_cuda_graph_backend": PIECEWISE},
    "lora_config is set": {"lora_config": {}},
    "sparse_attention_config is set": {"sparse_attention_config": {}},
    "torch_compile_config is set": {"torch_compile_config": {}},
    "cache_transceiver_config is set": {"cache_transceiver_config": {}},
}


@pytest.fixture(autouse=True)
def mode(monkeypatch):
    monkeypatch.delenv(routing.MODE_VARIABLE, raising=False)
    monkeypatch.setenv(OWN_MODE_VARIABLE, "require")
    _ranks.logger.lines.clear()
    return lambda value: monkeypatch.setenv(OWN_MODE_VARIABLE, value)


@pytest.mark.parametrize("target", routing.TARGETS[:3])
def test_a_match_gives_a_shell_under_meta_init_that_holds_no_memory(target):
    engine = Engine(target)
    model = engine.models[5]
    assert engine.meta_init
    assert isinstance(model, TrtllmModel)
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    assert model.config.model_type == "kimi_linear"
    assert f"kimi-k3: rank 5 runs the target {target}" in _ranks.logger.lines


def test_the_retry_after_a_failed_meta_init_gives_the_same_model(monkeypatch):
    def allocating(**arguments):
        torch.empty(1).zero_()
        return _ranks.AllReduce(**arguments)

    monkeypatch.setattr("kimi_k3_vl.trtllm.model.AllReduce", allocating)
    engine = Engine()
    assert not engine.meta_init
    assert isinstance(engine.models[0], TrtllmModel)
    assert engine.models[0].config.model_type == "kimi_linear"


@pytest.mark.parametrize("reason", DECLINED)
def test_what_is_declined_is_an_error_under_require_and_falls_back_under_auto(reason, mode):
    with pytest.raises(ConfigError, match=f"modeling_v2 is require(?s:.*){re.escape(reason)}"):
        Engine(**DECLINED[reason])
    mode("auto")
    engine = Engine(**DECLINED[reason])
    assert {type(model) for model in engine.models} == {engine.registered.built_in}
    assert reason in _ranks.logger.lines[-1]


def test_block_reuse_is_off_by_default_and_may_be_turned_on():
    assert not Engine().args.kv_cache_config.enable_block_reuse
    assert isinstance(Engine(**cache(enable_block_reuse=True)).models[0], TrtllmModel)


@pytest.mark.parametrize(("asked", "used"), [("AUTO", "NCCL"), ("MNNVL", "MNNVL")])
def test_the_hosts_all_reduce_is_plain_nccl_unless_it_has_mnnvl(asked, used):
    assert Engine(allreduce_strategy=asked).models[0].all_reduce.strategy.name == used


def test_ranks_without_mpi_are_declined(monkeypatch):
    for module in factory, settings:
        monkeypatch.setattr(module, "mpi_disabled", lambda: True)
    with pytest.raises(ConfigError, match="orchestrator_type is ray"):
        Engine()


def test_off_gives_the_built_in_model_with_its_own_defaults_and_input_processor(mode):
    mode("off")
    engine = Engine()
    assert type(engine.models[0]) is BUILT_IN
    assert engine.args.kv_cache_config == _settings.KvCacheConfig(use_kv_cache_manager_v2=True)
    assert engine.registered.get_preferred_transceiver_runtime() == "PYTHON"
    assert _models.input_processors[engine.registered] is _models.input_processors[BUILT_IN]
    assert not _ranks.logger.lines


def test_off_builds_a_text_only_checkpoint_as_the_host_would(mode):
    mode("off")
    engine = Engine(config=text_only(read_config("tiny")))
    assert type(engine.models[0]) is _models.KimiLinearForCausalLM
    assert engine.args.kv_cache_config.tokens_per_block == 64
    assert not engine.args.kv_cache_config.use_kv_cache_manager_v2


def test_the_hosts_variable_counts_only_when_our_own_is_unset(monkeypatch, mode):
    monkeypatch.setenv(routing.MODE_VARIABLE, "off")
    assert isinstance(Engine().models[0], TrtllmModel)
    monkeypatch.setenv(routing.MODE_VARIABLE, "auto")
    mode("")
    assert isinstance(Engine().models[0], TrtllmModel)
    mode("requires")
    with pytest.raises(ConfigError, match="off, auto, require"):
        Engine()


def test_the_option_that_would_select_the_hosts_own_targets_is_refused():
    with pytest.raises(ConfigError, match="selects TensorRT-LLM's own targets"):
        Engine(modeling_v2="require")


def test_a_rank_with_another_environment_is_named(monkeypatch):
    def mode_of_this_rank():
        rank = getattr(_ranks.current.get(None), "rank", 0)
        return "off" if rank == 3 else "auto"

    monkeypatch.setattr(factory, "_mode", mode_of_this_rank)
    with pytest.raises(ConfigError, match=r"rank 3 chose the built-in model \(modeling_v2 is off"):
        Engine()


def test_the_stand_in_rejects_what_the_host_would():
    config = Engine().models[0].model_config
    with pytest.raises(AttributeError):
        config.mapping.tensor_parallel_size = 2
    with pytest.raises(AttributeError):
        config.skip_create_weights_in_init = True
    with pytest.raises(AttributeError):
        _ = config.pretrained_config.text_config
