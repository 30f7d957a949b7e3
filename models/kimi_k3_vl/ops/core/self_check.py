"""Running ops' cells on the GPU present, on demand or once before it first serves."""

import functools
import hashlib
import logging
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from kimi_k3_vl.config.environment import cache_folder, pdl
from kimi_k3_vl.ops.core import build
from kimi_k3_vl.ops.core.check import cell_arguments, cell_kernels, checked_call
from kimi_k3_vl.ops.core.launch import arch_of
from kimi_k3_vl.ops.core.op import Cell, Op, all_ops

logger = logging.getLogger(__name__)


class SelfCheckError(ValueError):
    """A kernel gives wrong answers on this GPU."""


@dataclass(frozen=True)
class Outcome:
    op: Op
    passed: int
    failures: list[str]
    seconds: float


def check_cell(op: Op, cell: Cell, device: torch.device) -> dict[str, Any]:
    """Raises unless the kernel matches the reference. Returns the call's arguments."""
    arguments = cell_arguments(op, cell, device)
    # Outputs come from the allocator, so this is what an element that is never written holds.
    poison = [torch.full((size,), torch.nan, device=device) for size in [2**17] * 16 + [2**24]]
    del poison
    checked_call(op, (), arguments)
    return arguments


def check_ops(ops: Collection[Op], device: torch.device) -> Iterator[Outcome]:
    """Ends early after a fault, since CUDA then fails every later call of the process."""
    build.build(cell_kernels(ops), arch_of(device))
    for op in ops:
        start, passed, failures, usable = time.monotonic(), 0, [], True
        for cell in op.CELLS:
            try:
                with torch.no_grad():
                    check_cell(op, cell, device)
                passed += 1
            except (AssertionError, RuntimeError, ValueError) as error:
                reason = str(error).partition("\n")[0]
                failures.append(f"{op.name}, {cell.why}: {reason}")
                if not (usable := _usable(device)):
                    break
        _remember(op, device, passed=not failures)
        yield Outcome(op, passed, failures, time.monotonic() - start)
        if not usable:
            return


def require_checked(kernels: Iterable[build.Kernel], device: torch.device) -> None:
    """Checks each op behind `kernels` that has never run on this kind of GPU, once for a cache."""
    names = {kernel.name for kernel in kernels}

    def due() -> list[Op]:
        return [
            op
            for op in all_ops()
            if arch_of(device) not in op.ARCHS
            and not _stamp(op, device).exists()
            and any(kernel.name in names for kernel in cell_kernels([op]))
        ]

    if not (ops := due()):
        return
    lock = _stamp(ops[0], device).with_name("lock")
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        lock.touch()
    except OSError as error:
        raise SelfCheckError(
            f"cannot record the kernels' self-check in {lock.parent}: {error.strerror}; run "
            "`kimi-k3 check` on such a GPU once, as a user who may write there"
        ) from None
    with FileLock(lock):  # One rank checks, and the others find its stamps.
        if ops := due():
            logger.info("checking %d ops that have not run on %s", len(ops), arch_of(device))
        if failures := [each for outcome in check_ops(ops, device) for each in outcome.failures]:
            raise SelfCheckError(
                f"kernels failed their self-check on {_gpu_name(device)}, so it cannot serve:"
                + "".join(f"\n  {failure}" for failure in failures)
            )
    torch.cuda.empty_cache()


def _usable(device: torch.device) -> bool:
    try:
        return bool(torch.ones(1, device=device))
    except RuntimeError:
        return False


def _gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def _remember(op: Op, device: torch.device, passed: bool) -> None:
    stamp = _stamp(op, device)
    if not passed:
        stamp.unlink(missing_ok=True)
    elif arch_of(device) not in op.ARCHS:
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.touch()


def _stamp(op: Op, device: torch.device) -> Path:
    setting = repr((_gpu_name(device), torch.__version__, build.versions(), pdl())).encode()
    key = hashlib.sha256(_sources_digest() + setting).hexdigest()[:16]
    return cache_folder() / arch_of(device) / "checked" / f"{op.name}-{key}"


@functools.cache
def _sources_digest() -> bytes:
    folders = Path(__file__).parents[1], build.SOURCES
    files = sorted(p for f in folders for p in f.rglob("*") if p.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()
