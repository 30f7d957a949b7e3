"""`kimi-k3 test-list`: the entries that a machine should run, for `pytest --test-list`."""

import argparse
import json
import sys
from pathlib import Path

from kimi_k3_vl.tooling import testdb
from kimi_k3_vl.tooling.checkout import Checkout
from kimi_k3_vl.tooling.entries import ListError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--context", metavar="NAME", help="a list, such as l0_cpu")
    which.add_argument("--gpu", action="store_true", help="every list for the GPUs present")
    facts = parser.add_mutually_exclusive_group()
    facts.add_argument("--match", metavar="JSON", help="facts that override this machine's")
    facts.add_argument("--match-exact", metavar="JSON", help="facts to use instead of them")
    parser.add_argument("-d", "--directory", type=Path, help="default: the checkout's test_lists")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: standard output")


def run(args: argparse.Namespace) -> int:
    if args.match_exact is not None:
        facts = _facts(args.match_exact, "--match-exact")
    else:
        facts = testdb.local_facts() | _facts(args.match or "{}", "--match")
    directory = args.directory or Checkout.find().test_lists
    blocks = testdb.load_directory(directory)
    if args.gpu:
        wanted = [block for block in blocks if block.condition.gpus]
    elif not (wanted := [block for block in blocks if block.context == args.context.lower()]):
        known = ", ".join(sorted({block.context for block in blocks})) or "none"
        raise ValueError(f"there is no context {args.context!r} in {directory}; it has {known}")
    try:
        text = "".join(f"{entry.text}\n" for entry in testdb.select(wanted, facts))
    except ListError as error:
        print(error, file=sys.stderr)
        return 1
    if args.output is None:
        sys.stdout.write(text)
    else:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text(text, encoding="utf-8")
    return 0


def _facts(text: str, flag: str) -> testdb.Facts:
    try:
        facts = json.loads(text.removeprefix("\ufeff"))
    except ValueError as error:
        raise ValueError(f"{flag} is not valid JSON: {error}") from None
    if not isinstance(facts, dict) or any(isinstance(v, dict | list) for v in facts.values()):
        raise ValueError(f'{flag} must be a JSON object of plain values, as in {{"gpu": "H200"}}')
    return {name.lower(): fact for name, fact in facts.items()}
