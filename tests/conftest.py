import fcntl
import gc
import os

import pytest
import torch

from kimi_k3_vl.tooling import collected, testdb

pytest_plugins = ["pytester"]
os.environ["HF_HUB_OFFLINE"] = "1"  # No test may reach the Hub, even by a mistyped path.


def pytest_collection_modifyitems(items):
    present = testdb.local_facts()["system_gpu_count"] if torch.cuda.is_available() else 0
    present = max(present, torch.cuda.device_count())
    for item in items:
        if (needed := collected.gpus_needed(item)) > present:
            reason = "needs a CUDA GPU" if needed == 1 else f"needs {needed} GPUs"
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through torch and every test


@pytest.fixture(autouse=True)
def turn_on_the_gpu(request, tmp_path_factory):
    """A run's processes share the GPU, except during a `whole_gpu` test."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    whole = request.node.get_closest_marker("whole_gpu")
    with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if whole else fcntl.LOCK_SH)
        yield
        gc.collect()
        torch.cuda.empty_cache()
