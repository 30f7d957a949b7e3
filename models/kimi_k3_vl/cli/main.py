"""`kimi-k3 COMMAND`. Only the chosen command's module is imported."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from kimi_k3_vl import __version__

# Each is a module of this package with `add_arguments(parser)` and `run(args) -> int`.
COMMANDS = {
    "serve": "serve a checkpoint over OpenAI's and Anthropic's HTTP APIs",
    "generate": "continue prompts and print the results",
    "chat": "talk to a running server",
    "eval": "score a running server on the demo tasks, or on a GSM8K file",
    "trtllm": "run the targets inside TensorRT-LLM, or check an installation of it",
    "explain": "say which target a deployment routes to, or why none",
    "new-target": "copy a target for another parallel layout",
    "build": "compile the kernels that a model needs, without a GPU",
    "check": "check every op's kernel on this GPU, or with --cluster the links between ranks",
    "bench": "time one real-size rank, its call sites, or a running server",
    "tune": "find a target's tilings for this GPU",
    "sync-targets": "carry edits of a target into its copies",
    "test-list": "select the tests that a machine should run",
}


class _Parser(argparse.ArgumentParser):
    """Takes hyphens or underscores in every flag, and shows one spelling in the help."""

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        flags = self._option_string_actions
        for flag, action in list(flags.items()):
            for spelling in flag[2:].replace("-", "_"), flag[2:].replace("_", "-"):
                flags.setdefault(flag[:2] + spelling, action)
        return super().parse_known_args(*args, **kwargs)


def main(argv: Sequence[str] | None = None) -> int:
    """A ValueError or OSError is the user's to fix: it prints its message and gives status 2."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _Parser(prog="kimi-k3", description="Run and serve Kimi K3.")
    parser.add_argument("--version", action="version", version=f"kimi-k3 {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:
            module = import_module(f"kimi_k3_vl.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        return module.run(args)
    except (ValueError, OSError) as error:
        print(f"kimi-k3 {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
