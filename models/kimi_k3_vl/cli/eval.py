"""`kimi-k3 eval`: the accuracy of a running server, and the acceptance length of its drafts."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from kimi_k3_vl.cli import gsm8k
from kimi_k3_vl.cli.client import Client, Message, add_server_arguments
from kimi_k3_vl.demo import tasks

_DEMO_SAMPLES = 200
_DEMO_MAX_TOKENS = 96  # This is more than the longest right reply needs.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--tasks", nargs="+", choices=tasks.TASKS, help="default: all demo tasks")
    source.add_argument("--gsm8k", type=Path, metavar="FILE", help="score this JSONL file instead")
    parser.add_argument(
        "--num_samples", type=int, metavar="N", help="default: 200 a task, or the whole file"
    )
    parser.add_argument("--concurrency", type=int, default=32, metavar="N")
    parser.add_argument("--max_tokens", type=int, metavar="N", help="of each reply")
    parser.add_argument(
        "--reasoning_effort",
        choices=("none", "low", "high", "max"),
        help="default: the server's, or in the demo tasks off for every second prompt",
    )
    parser.add_argument(
        "--min_accuracy", type=float, default=0, metavar="PERCENT", help="exit with 1 below this"
    )
    parser.add_argument("--show_wrong", action="store_true", help="print each wrong reply")
    parser.add_argument("--json", action="store_true", help="print one JSON object a task")


def run(args: argparse.Namespace) -> int:
    ranges = {
        "num_samples": (1, math.inf if args.gsm8k else 10_000),
        "concurrency": (1, 1024),
        "min_accuracy": (0, 100),
    }
    for name, (least, most) in ranges.items():
        if (value := getattr(args, name)) is not None and not least <= value <= most:
            raise ValueError(f"--{name} must be from {least} to {most}, not {value}")
    problems = args.gsm8k and gsm8k.read_problems(args.gsm8k)[: args.num_samples]
    client = Client(args.host, args.port, args.api_key)
    fields = {key: getattr(args, key) for key in ("max_tokens", "reasoning_effort")}
    fields = {key: value for key, value in fields.items() if value is not None}
    status = 0
    for name in ["gsm8k"] if problems else dict.fromkeys(args.tasks or tasks.TASKS):
        check = partial(check_problem if problems else check_case, client, **fields)
        items = problems or tasks.held_out_cases(name, args.num_samples or _DEMO_SAMPLES)
        faults = find_faults(check, items, args.concurrency)
        for fault in faults if args.show_wrong else ():
            print(f"{name}: {fault}", file=sys.stderr)
        right, total = len(items) - len(faults), len(items)
        accuracy = 100 * right / total
        row = {"task": name, "right": right, "total": total, "accuracy": accuracy}
        text = f"{name:10}{right:>6} of {total:<6}{accuracy:6.1f}%"
        if length := client.take_acceptance_length():
            row["acceptance_length"] = round(length, 3)
            text += f"  acceptance length {length:.2f}"
        print(json.dumps(row) if args.json else text, flush=True)
        status |= accuracy < args.min_accuracy
    return status


def find_faults(
    check: Callable[[Any], str | None], items: Sequence[Any], at_once: int
) -> list[str]:
    """What `check` says of each item that it finds wrong."""
    with ThreadPool(at_once) as pool:  # Its threads are daemons, so they do not delay Ctrl-C.
        return [fault for fault in pool.imap(check, items) if fault]


def check_case(client: Client, case: tasks.Case, **fields: Any) -> str | None:
    """Each reply must be the script's exactly. Later turns follow the model's own replies."""
    fields = {"temperature": 0, "max_tokens": _DEMO_MAX_TOKENS} | case.fields | fields
    thinking, messages = fields["reasoning_effort"] != "none", list(case.prompt)
    for wanted in case.script:
        if wanted["role"] == "tool":
            messages.append(wanted | {"tool_call_id": messages[-1]["tool_calls"][0]["id"]})
            continue
        messages.append(client.complete(messages, **fields)["choices"][0]["message"])
        if (got := _said(messages[-1], thinking)) != (want := _said(wanted, thinking)):
            return f"expected {want}, got {got}"
    return None


def check_problem(client: Client, problem: gsm8k.Problem, **fields: Any) -> str | None:
    messages = [{"role": "user", "content": problem.question}]
    choice = client.complete(messages, temperature=0, **fields)["choices"][0]
    reply = choice["message"].get("content") or ""
    cut_off = choice["finish_reason"] == "length"
    if not cut_off and gsm8k.final_number(reply) == problem.answer:
        return None
    return f"expected {problem.answer}, got {reply[-200:]!r}" + " (cut off)" * cut_off


def _said(message: Message, thinking: bool) -> list[str]:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return [
        *([message.get("reasoning_content") or ""] if thinking else []),
        message.get("content") or "",
        *(f"{function['name']}({function['arguments']})" for function in functions),
    ]
