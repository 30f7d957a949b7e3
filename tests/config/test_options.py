import argparse
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kimi_k3_vl.cli import flags
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.config.deployment import Deployment, Mapping
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.errors import ConfigError
from tests import oracle

EXAMPLE = Path(__file__).parents[2] / "examples" / "tp16_moetp4ep4.yaml"


def test_the_example_file_describes_the_first_target():
    config = ModelConfig.load(oracle.HERE / "tiny")
    options = Options.load(EXAMPLE)
    mapping = Mapping(tp_size=16, moe_tp_size=4, moe_ep_size=4)
    wanted = Deployment(config, mapping, "sm_90", block_reuse=True)
    assert options.deployment(config, "sm_90") == wanted
    assert (options.max_batch_size, options.max_seq_len) == (32, None)


def test_set_beats_flags_which_beat_the_file():
    parser = argparse.ArgumentParser()
    flags.add_engine_arguments(parser)
    line = "m --set max_batch_size=2 --max_batch_size 3 --free_gpu_memory_fraction 0.5 --config"
    options = flags.read_options(
        parser.parse_args([*line.split(), str(EXAMPLE), "--kv_cache_dtype", "fp8"])
    )
    assert options.max_batch_size == 2
    assert options.kv_cache_config.free_gpu_memory_fraction == 0.5
    assert options.kv_cache_config.mamba_ssm_cache_dtype == "float32"
    assert options.kv_cache_config.dtype == "fp8"
    assert options.trust_remote_code  # an absent switch does not undo the file


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_in_other_letter_case_reads_the_same(tmp_path, encoding):
    text = EXAMPLE.read_text().replace("float32", "Float32").replace("true", "TRUE")
    (tmp_path / "k3.yaml").write_text(text, encoding=encoding, newline="\r\n")
    assert Options.load(tmp_path / "k3.yaml") == Options.load(EXAMPLE)


def test_a_bare_off_is_a_mode_and_minus_one_is_an_unset_split():
    options = Options.load(assignments=["modeling_v2=off", "moe_expert_parallel_size=-1"])
    assert (options.modeling_v2, options.moe_expert_parallel_size) == ("off", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tensor_paralel_size: 2", "tensor_paralel_size is unknown.*mean tensor_parallel_size"),
        ("max_tokens: 5", "did you mean kv_cache_config.max_tokens"),
        ("moe_config: {backnd: CUTLASS}", "moe_config.backnd is unknown.*mean moe_config.backend"),
        ("print_iter_logs: true", "print_iter_logs is unknown.*mean print_iter_log"),
        ("kv_cache_config: {mamba_state_config: {a: 1}}", "config.mamba_state_config.a is unknown"),
        ("max_beam_width: 4", "max_beam_width is 4, which is not supported; set it to 1"),
        ("lora_config: {max_loras: 1}\ntool_parser: qwen3", "lora_config is.*tool_parser is"),
        ("allreduce_strategy: LOWPRECISION", "allreduce_strategy is 'lowprecision'"),
        ("kv_cache_config: 0.5", "kv_cache_config is 0.5: it must hold keys"),
        ("max_batch_size: 0", "max_batch_size is 0"),
        ("max_batch_size: yes", "max_batch_size is True: it must be a number"),
        ("max_batch_size: 1\nmax_batch_size: 2", "max_batch_size is set twice"),
        ("modeling_v2: requier", "modeling_v2 is 'requier'.*'off', 'auto' or 'require'"),
        ("dtype: float16", "dtype is 'float16'"),
        ("yes: 1\n7: 2", "option True is unknown.*option 7 is unknown"),
        ("speculative_config: {decoding_type: Eagle3}", "'Eagle3'.*speculative_model is missing"),
        ("- 1", "must hold `key: value` lines"),
        ("a: [", "not valid YAML"),
        ("a: 1\nb:\n\tc: 2", r"not valid YAML at line 3, '\\tc: 2'"),
    ],
)
def test_a_bad_file_is_refused_with_the_key_at_fault(tmp_path, text, message):
    (tmp_path / "k3.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Options.load(tmp_path / "k3.yaml")


@pytest.mark.parametrize(
    ("assignments", "message"),
    [(["dtype"], "PATH=VALUE"), (["dtype=auto", "dtype.x=1"], "dtype is 'auto', not a section")],
)
def test_a_malformed_assignment_is_refused(assignments, message):
    with pytest.raises(ConfigError, match=message):
        Options.load(assignments=assignments)


def test_keys_and_flags_that_only_tune_the_other_host_are_set_aside(tmp_path):
    (tmp_path / "k3.yaml").write_text(
        "lora_config: null\nmax_beam_width: 1\nmoe_config: {backend: TRTLLM}\n"
        "allreduce_strategy: TWOSHOT\nscheduler_config:\n"
        "kv_cache_config: {max_tokens: 64, mamba_state_config: {periodic_snapshot_interval: 256}}"
    )
    parser = argparse.ArgumentParser()
    flags.add_engine_arguments(parser)
    line = f"m --tool_parser kimi_k3 --no-telemetry --config {tmp_path}/k3.yaml"
    options = flags.read_options(parser.parse_args(line.split()))
    assert set(options.ignored_keys) == {
        "lora_config", "max_beam_width", "moe_config.backend", "allreduce_strategy", "telemetry",
        "kv_cache_config.mamba_state_config.periodic_snapshot_interval", "tool_parser",
    }  # fmt: skip
    plain = Options.from_dict({"kv_cache_config": {"max_tokens": 64}})
    assert options.model_copy(update={"ignored_keys": ()}) == plain


def test_an_engine_lists_the_ignored_keys_once_and_sets_the_files_variables(caplog, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG_SUBSYS", "")
    line = "generate demo --ids 1 --max_tokens 1 --tool_parser kimi_k3 --set print_iter_log=true"
    with caplog.at_level(logging.INFO):
        assert main([*line.split(), "--set", "env_overrides={NCCL_DEBUG_SUBSYS: INIT}"]) == 0
    assert caplog.text.count("accepted without effect: tool_parser, print_iter_log") == 1
    assert os.environ["NCCL_DEBUG_SUBSYS"] == "INIT"


def test_options_and_command_lines_are_read_without_torch():
    modules = "kimi_k3_vl.cli.main, kimi_k3_vl.cli.serve, kimi_k3_vl.cli.generate"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
