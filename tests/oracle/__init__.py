"""Synthetic checkpoints, and what Moonshot's own modeling code computes from them."""

import functools
from pathlib import Path

from filelock import FileLock
from safetensors.torch import load_file

from tests.oracle.make_checkpoint import make_checkpoint, recorded_digest

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache" / "oracle"
FP32_LIMIT = 2e-5


@functools.cache
def checkpoint(case):
    """The folder of a case's checkpoint, written on first use. Tests must not change it."""
    digest = recorded_digest(HERE / case)
    folder, done = CACHE / case, CACHE / f"{case}.{digest}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{case}.lock"):
        if not done.exists():
            assert make_checkpoint(HERE / case, folder) == digest
            done.touch()
    return folder


@functools.cache
def expected(case):
    return load_file(HERE / case / "expected.safetensors")


def row_errors(got, want):
    """‖got − want‖ / ‖want‖ over the last axis."""
    assert got.shape == want.shape
    got, want = got.double().cpu(), want.double().cpu()
    return (got - want).norm(dim=-1) / want.norm(dim=-1)


def assert_rows_within(got, want, worst, median=None):
    errors = row_errors(got, want)
    assert errors.max() <= worst, f"worst row {errors.max():.3g} > {worst}"
    assert errors.median() <= (median or worst), f"median row {errors.median():.3g} > {median}"
