"""`kimi-k3 check`: every op's cells against its reference, on the GPU present."""

import argparse

import torch

from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.ops.core.launch import arch_of
from kimi_k3_vl.ops.core.op import all_ops
from kimi_k3_vl.ops.core.self_check import check_ops
from kimi_k3_vl.tooling import former_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="check only these (default: all)")


def run(args: argparse.Namespace) -> int:
    known = {op.name: op for op in all_ops()}
    renamed = {then: now for now, then in former_names.OPS.items()}
    names = [renamed.get(name, name) for name in args.ops]
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"there is no op {unknown[0]!r}; the ops are {', '.join(known)}")
    if not torch.cuda.is_available():
        raise ConfigError("there is no CUDA GPU to check; a CPU runs the references themselves")
    device = torch.device("cuda", torch.cuda.current_device())
    waiting = {name: known[name] for name in names or known}
    print(f"{torch.cuda.get_device_name(device)} ({arch_of(device)})")
    print(f"{'op':18}{'cells':>9}{'seconds':>9}  result  has run on", flush=True)
    failures = []
    for outcome in check_ops(list(waiting.values()), device):
        op = waiting.pop(outcome.op.name)
        cells, result = f"{outcome.passed} of {len(op.CELLS)}", "FAIL" if outcome.failures else "ok"
        archs = ", ".join(op.ARCHS) or "none"
        print(f"{op.name:18}{cells:>9}{outcome.seconds:9.1f}  {result:8}{archs}", flush=True)
        failures += outcome.failures
    print(*failures or ["every cell matches its reference"], sep="\n")
    if waiting:
        print(f"a fault ended the run; for the rest, run: kimi-k3 check {' '.join(waiting)}")
    return 1 if failures else 0
