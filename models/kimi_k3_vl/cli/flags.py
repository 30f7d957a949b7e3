"""The engine flags of `trtllm-serve`, shared by the commands that start an engine."""

import argparse
import logging
from pathlib import Path
from typing import Any

from kimi_k3_vl.config.options import Options

MODEL_HELP = "a checkpoint's folder, its id on the Hugging Face Hub, or demo"

# The option that each flag sets, then the flag's spellings.
_VALUES = {
    "tensor_parallel_size": ("--tp_size", "--tensor_parallel_size"),
    "pipeline_parallel_size": ("--pp_size", "--pipeline_parallel_size"),
    "context_parallel_size": ("--cp_size", "--context_parallel_size"),
    "moe_expert_parallel_size": ("--ep_size", "--moe_expert_parallel_size"),
    "gpus_per_node": ("--gpus_per_node",),
    "max_batch_size": ("--max_batch_size",),
    "max_num_tokens": ("--max_num_tokens",),
    "max_seq_len": ("--max_seq_len",),
    "kv_cache_config.free_gpu_memory_fraction": (
        "--free_gpu_memory_fraction",
        "--kv_cache_free_gpu_memory_fraction",
    ),
    "kv_cache_config.dtype": ("--kv_cache_dtype",),
    "tokenizer": ("--tokenizer",),
    "allowed_media_domains": ("--allowed_media_domains", "--allowed-media-domains"),
    "allowed_local_media_path": ("--allowed_local_media_path", "--allowed-local-media-path"),
    "backend": ("--backend",),
}
_SWITCHES = ("enable_chunked_prefill", "enable_attention_dp", "trust_remote_code")
# These set keys of `config/ignored.py`, and are left out of the help.
_IGNORED_VALUES = (
    "agent_percentage", "agent_types", "chat_template", "generation_config", "max_beam_width",
    "num_input_processor_workers", "num_media_load_workers", "num_postprocess_workers",
    "num_serve_frontends", "otlp_traces_endpoint", "reasoning_parser", "tool_parser",
)  # fmt: skip
_IGNORED_SWITCHES = (
    "enable_locality_domains",
    "fail_fast_on_attention_window_too_large",
    "telemetry",
)
_LOG_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "verbose": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "internal_error": logging.CRITICAL,
}


def add_engine_arguments(parser: argparse.ArgumentParser, needs_model: bool = True) -> None:
    nargs = None if needs_model else "?"
    parser.add_argument("model", nargs=nargs, metavar="MODEL", help=MODEL_HELP)
    add_option_arguments(parser)


def add_option_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", "--extra_llm_api_options", type=Path, metavar="FILE", help="options, as YAML"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="PATH=VALUE",
        help="set one option; beats the flags, which beat the file",
    )
    parser.add_argument("--log_level", type=str.lower, choices=_LOG_LEVELS, default="info")
    options = parser.add_argument_group("options that have a flag")
    for option, spellings in _VALUES.items():
        options.add_argument(*spellings, dest=option, metavar="VALUE", help=option)
    for option in _SWITCHES:
        options.add_argument(f"--{option}", action="store_true", default=None)
    for key in _IGNORED_VALUES:
        options.add_argument(f"--{key}", help=argparse.SUPPRESS)
    for key in _IGNORED_SWITCHES:
        options.add_argument(
            f"--{key}", action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS
        )


def option_flags(args: argparse.Namespace) -> dict[str, Any]:
    keys = *_VALUES, *_SWITCHES, *_IGNORED_VALUES, *_IGNORED_SWITCHES
    return {key: getattr(args, key) for key in keys}


def read_options(args: argparse.Namespace) -> Options:
    return Options.load(args.config, option_flags(args), args.set)


def start_logging(args: argparse.Namespace) -> None:
    logging.basicConfig(
        level=_LOG_LEVELS[args.log_level],
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
    )
