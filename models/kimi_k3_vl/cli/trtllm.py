"""`kimi-k3 trtllm`. `launch` becomes the host's program, so it must start neither torch nor MPI."""

import argparse
import contextlib
import itertools
import os
import shutil
from pathlib import Path

from kimi_k3_vl import routing
from kimi_k3_vl.config.options import read_values
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.trtllm import OWN_MODE_VARIABLE, check

_ENTRY = Path(__file__).parents[1] / "trtllm" / "entry" / "kimi_k3_trtllm"
_HOSTS = ("trtllm-serve", "trtllm-bench")  # These take --custom_module_dirs.
_CONFIG_FLAGS = ("--config", "--extra_llm_api_options")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    actions.add_parser("check", help="list what the adapter needs and the installed host lacks")
    launch = actions.add_parser("launch", help="run the host's command with the adapter loaded")
    launch.add_argument(
        "host_command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="as in: trtllm-llmapi-launch trtllm-serve MODEL --config YAML",
    )


def run(args: argparse.Namespace) -> int:
    if args.action == "check":
        return check.main()
    command = args.host_command[1:] if args.host_command[:1] == ["--"] else args.host_command
    if not any(Path(word).name in _HOSTS for word in command):
        raise ConfigError(f"the command must run {' or '.join(_HOSTS)}, to load the adapter")
    _decline_a_sharded_cache(command)
    if shutil.which(command[0]) is None:
        raise ConfigError(f"{command[0]} was not found; run `kimi-k3 trtllm check`")
    mode = routing.read_mode(os.environ.get(OWN_MODE_VARIABLE))
    environment = os.environ | {OWN_MODE_VARIABLE: mode}
    environment.pop(routing.MODE_VARIABLE, None)  # It would start the host's own routing.
    if mode != "off":
        command = [*command, "--custom_module_dirs", str(_ENTRY)]
    os.execvpe(command[0], command, environment)


def _decline_a_sharded_cache(command: list[str]) -> None:
    """The host allocates whole pages on every rank, and the option never reaches the adapter."""
    words, keys = [part for word in command for part in word.split("=", 1)], set[str]()
    for flag, path in itertools.pairwise(words):
        if flag in _CONFIG_FLAGS:
            with contextlib.suppress(ConfigError):  # The host reports a file that it cannot read.
                keys.update(read_values(path, {}, ()))
    if "decode_context_parallel_size" in keys:
        raise ConfigError(
            "option decode_context_parallel_size is set, but TensorRT-LLM's cache is not sharded "
            "by token: remove it, or serve with `kimi-k3 serve`"
        )
