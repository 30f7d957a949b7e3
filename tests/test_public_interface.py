"""What release 0.1.0 offered. Later releases may add to these lists, and may remove nothing."""

import dataclasses
import importlib
import json
import os
import re
import subprocess

import pytest
import torch

import kimi_k3_vl
from kimi_k3_vl import LLM, SamplingParams, routing
from kimi_k3_vl.cli.main import main
from tests.runner.processes import KIMI_K3
from tests.server.support import serving

FLAGS = {
    "serve": """
        --config --extra_llm_api_options --set --log_level --tp_size --tensor_parallel_size
        --pp_size --pipeline_parallel_size --cp_size --context_parallel_size --ep_size
        --moe_expert_parallel_size --gpus_per_node --max_batch_size --max_num_tokens
        --max_seq_len --free_gpu_memory_fraction --kv_cache_free_gpu_memory_fraction
        --kv_cache_dtype --tokenizer --allowed_media_domains --allowed-media-domains
        --allowed_local_media_path --allowed-local-media-path --backend
        --enable_chunked_prefill --enable_attention_dp --trust_remote_code --host --port
        --served_model_name --api_key --api-key --fixed_sampling --max_queue_size
        --stall_timeout --loopback
    """,
    "generate": """
        --config --extra_llm_api_options --set --log_level --tp_size --tensor_parallel_size
        --pp_size --pipeline_parallel_size --cp_size --context_parallel_size --ep_size
        --moe_expert_parallel_size --gpus_per_node --max_batch_size --max_num_tokens
        --max_seq_len --free_gpu_memory_fraction --kv_cache_free_gpu_memory_fraction
        --kv_cache_dtype --tokenizer --allowed_media_domains --allowed-media-domains
        --allowed_local_media_path --allowed-local-media-path --backend
        --enable_chunked_prefill --enable_attention_dp --trust_remote_code --prompt --ids
        --image --chat --reasoning_effort --max_tokens --max-tokens --temperature --top_p
        --top-p --top_k --top-k --seed --stop --ignore_eos --ignore-eos --json
    """,
    "chat": """
        --host --port --api_key --api-key --system --reasoning_effort --max_tokens
        --max-tokens --temperature
    """,
    "eval": """
        --host --port --api_key --api-key --tasks --gsm8k --num_samples --concurrency
        --max_tokens --reasoning_effort --min_accuracy --show_wrong --json
    """,
    "trtllm": "",
    "trtllm check": "",
    "trtllm launch": "",
    "explain": """
        --model --config --tp --tp_size --pp --pp_size --moe-tp --ep --ep_size
        --attention-dp --no-attention-dp --set --sm --gpu-memory
    """,
    "new-target": "--from",
    "build": "--model --config --drafter --cells --sm",
    "check": "",
    "bench": "",
    "bench step": "--target --steps --drafter --context --model --collectives --json",
    "bench ops": "--target --steps --context --layers --model --json",
    "bench serve": """
        --host --port --api_key --api-key --random-input-len --random-output-len
        --max-concurrency --num-prompts --temperature --top-p --json
    """,
    "sync-targets": "--check",
    "test-list": "--context --gpu --match --match-exact -d --directory --output",
}
OPTIONS = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "context_parallel_size": 1,
    "moe_tensor_parallel_size": 1,
    "moe_expert_parallel_size": 1,
    "enable_attention_dp": False,
    "gpus_per_node": 8,
    "allreduce_strategy": "AUTO",
    "modeling_v2": "off",
    "backend": "pytorch",
    "dtype": "float32",
    "load_format": "auto",
    "loopback": False,
    "tokenizer": None,
    "allowed_media_domains": ["example.com"],
    "allowed_local_media_path": None,
    "trust_remote_code": True,
    "max_batch_size": 4,
    "max_num_tokens": 256,
    "max_seq_len": 512,
    "enable_chunked_prefill": True,
    "disable_overlap_scheduler": False,
    "stream_interval": 1,
    "cuda_graph_config": {"batch_sizes": [1, 2], "max_batch_size": 2, "enable_padding": True},
    "kv_cache_config": {
        "dtype": "auto",
        "tokens_per_block": 64,
        "enable_block_reuse": True,
        "max_state_snapshots": 8,
        "use_kv_cache_manager_v2": True,
        "mamba_ssm_cache_dtype": "float32",
        "free_gpu_memory_fraction": 0.5,
        "max_tokens": 2048,
    },
    "speculative_config": {
        "decoding_type": "DSpark",
        "speculative_model": "demo-dspark",
        "max_draft_len": 3,
        "max_concurrency": 2,
        "acceptance_length_threshold": 1.0,
    },
}
SAMPLING_DEFAULTS = {
    "max_tokens": 32,
    "min_tokens": 0,
    "n": 1,
    "temperature": None,
    "top_p": None,
    "top_k": None,
    "seed": None,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": {},
    "stop": [],
    "stop_token_ids": [],
    "include_stop_str_in_output": False,
    "ignore_eos": False,
    "skip_special_tokens": True,
    "logprobs": None,
    "return_generation_logits": False,
}
VARIABLES = {
    "TRTLLM_MODELING_V2": "auto",
    "TRTLLM_ENABLE_PDL": "0",
    "KIMI_K3_API_KEY": "secret",
    "KIMI_K3_ATTN_RES_TOPOLOGY": "split",
    "KIMI_K3_AUX_ATTN_RES_STREAM": "1",
    "KIMI_K3_FUSED_ATTN_RES": "1",
    "KIMI_K3_FUSED_ATTN_RES_MAX_TOKENS": "4",
    "KIMI_K3_L2_PREFETCH": "0",
    "KIMI_K3_MODELING_V2": "off",
    "KIMI_K3_PEER_TIMEOUT_MS": "1000",
    "KIMI_K3_SPLIT_KDA_PROJECTION": "1",
}
METRICS = """
    requests_waiting requests_running slots requests_finished_total requests_refused_total
    preemptions_total pages pages_used pages_reusable snapshots prompt_tokens_total
    cached_tokens_total generation_tokens_total time_to_first_token_seconds_count
    inter_token_latency_seconds_count request_latency_seconds_count acceptance_length
    draft_cycles_total draft_tokens_accepted_total draft_tokens_rejected_total steps_total
"""
STEP_PATHS = "graph decode prefill mixed graph_cycle decode_cycle"
OPS = """
    accept add_norm attn_res draft_append draft_attend echo elect embed_norm experts gather gemv
    grouped_experts kda_commit kda_decode kda_prefill kda_verify latent_norm mla_append mla_decode
    nominate push route situ
"""
SERVE_KEYS = """
    max_concurrency completed duration total_input_tokens total_output_tokens request_throughput
    output_throughput total_token_throughput mean_ttft_ms median_ttft_ms p99_ttft_ms mean_tpot_ms
    median_tpot_ms p99_tpot_ms mean_itl_ms median_itl_ms p99_itl_ms mean_e2el_ms median_e2el_ms
    p99_e2el_ms
"""
GPU_BENCHMARK_KEYS = {
    "step --steps 1x1@64": """
        gpu target exchanges step context ms floor_ms read_tb_per_s matmul_tflop_per_s
        experts_per_layer resident_gb activations_gb launches kernels
    """,
    "step --steps 1x8@96 --drafter demo-dspark": """
        gpu target step context verify_ms cycle_ms sampled_ms ratio launches kernels
    """,
    "ops --steps 1x1@64": """
        target step site op calls mb us tb_per_s torch_us torch_tb_per_s torch
    """,
}
NAMES = {
    "kimi_k3_vl": "LLM SamplingParams",
    "kimi_k3_vl.config": "ConfigError",
    "kimi_k3_vl.errors": "RequestError",
    "kimi_k3_vl.runner.request": "GenerationError",
    "kimi_k3_vl.routing": """
        MODES MODE_VARIABLE TARGETS Decision read_mode route resolve drafter_class target_mapping
        target_class class_name directory
    """,
}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm():
    with LLM("demo", **OPTIONS) as llm:
        yield llm


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([*command.split(), "--help"])
    assert stopped.value.code == 0
    assert set(FLAGS[command].split()) <= set(re.findall(r"-[-\w]+", capsys.readouterr().out))


@pytest.mark.parametrize("module", NAMES)
def test_a_module_keeps_its_names(module):
    found = importlib.import_module(module)
    assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []


def test_sampling_params_keep_their_fields_and_defaults():
    assert SAMPLING_DEFAULTS.items() <= dataclasses.asdict(SamplingParams()).items()


def test_results_keep_their_fields(llm):
    params = SamplingParams(max_tokens=2, logprobs=1, return_generation_logits=True)
    ids = llm.tokenizer.encode("Hello")
    result = llm.generate(inputs="Hello", sampling_params=params)
    assert (result.prompt, result.prompt_token_ids, result.cached_tokens) == ("Hello", ids, 0)
    (output,) = result.outputs
    assert (output.index, output.message, output.stop_reason) == (0, None, None)
    assert isinstance(output.text, str) and output.finish_reason in ("stop", "length")
    assert len(output.generation_logits) == len(output.logprobs) == len(output.token_ids)
    assert output.logprobs[0].top == {output.token_ids[0]: output.logprobs[0].chosen}
    tally = output.acceptance
    assert tally.length >= 1 and tally.accepted + tally.rejected == 3 * tally.cycles
    reply = llm.chat(messages=HELLO, sampling_params=params).outputs[0]
    assert reply.message["role"] == "assistant"
    assert callable(llm.shutdown)


def test_routes_metrics_and_the_serving_benchmark_keep_their_names(llm, tmp_path):
    with serving(llm.engine, "demo") as client:
        for path in ("/health", "/v1/models", "/v1/models/demo"):
            assert client.get(path).status_code == 200
        for path, body in (
            ("/v1/completions", {"prompt": "Hello", "max_tokens": 2}),
            ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 2}),
            ("/tokenize", {"prompt": "Hello"}),
        ):
            assert client.post(path, json=body).status_code == 200
        sizes = "--random-input-len 4 --random-output-len 2 --num-prompts 1"
        flags = f"--host 127.0.0.1 --port {client.base_url.port} --json {tmp_path / 'out.json'}"
        assert main(f"bench serve {sizes} {flags}".split()) == 0
        text = client.get("/metrics").text
    assert set(METRICS.split()) <= set(re.findall(r"^kimi_k3_(\w+)", text, re.MULTILINE))
    assert set(STEP_PATHS.split()) <= set(re.findall(r'steps_total\{path="(\w+)"', text))
    assert set(SERVE_KEYS.split()) <= json.loads((tmp_path / "out.json").read_text()).keys()


@pytest.mark.gpu
@pytest.mark.parametrize("command", GPU_BENCHMARK_KEYS)
def test_a_gpu_benchmark_keeps_its_keys(command, tmp_path):
    flags = f"--target tp16_moetp4ep4 --model demo --json {tmp_path / 'rows.json'}"
    subprocess.run([*KIMI_K3, "bench", *command.split(), *flags.split()], check=True)
    row, *_ = json.loads((tmp_path / "rows.json").read_text())
    assert set(GPU_BENCHMARK_KEYS[command].split()) <= row.keys()


def test_check_takes_every_op_by_its_name(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check", *OPS.split()]) == 2
    assert "no CUDA GPU" in capsys.readouterr().err


def test_a_target_runs_with_every_environment_variable_set(tmp_path):
    flags = "generate demo --ids 1,2 --max_tokens 2 --tp_size 16 --ep_size 4 --set dtype=float32"
    environment = os.environ | VARIABLES | {"KIMI_K3_CACHE": str(tmp_path)}
    done = subprocess.run([*KIMI_K3, *flags.split()], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"target tp16_moetp4ep4" in done.stderr
    assert (tmp_path / "models").is_dir()


def test_routing_keeps_its_targets_and_modes():
    assert routing.TARGETS[:2] == ("tp16_moetp4ep4", "tp16_moetp16ep1")
    assert routing.MODES == ("off", "auto", "require")
    assert routing.target_class("tp16_moetp4ep4").__name__ == "Tp16Moetp4Ep4"
    assert routing.target_mapping("tp16_moetp16ep1").expert_split == (16, 1)


def test_importing_the_adapters_factory_gives_both_architectures(monkeypatch):
    monkeypatch.syspath_prepend(os.path.join(os.path.dirname(__file__), "trtllm", "stand_in"))
    factory = importlib.import_module("kimi_k3_vl.trtllm.factory")
    assert factory.KimiLinearForCausalLM and factory.KimiK3ForConditionalGeneration


def test_the_errors_are_exported_from_the_package():
    for module in ("config", "errors", "runner.request"):
        name = NAMES[f"kimi_k3_vl.{module}"]
        error = getattr(importlib.import_module(f"kimi_k3_vl.{module}"), name)
        assert getattr(kimi_k3_vl, name) is error
