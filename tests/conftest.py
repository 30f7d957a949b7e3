import gc

import pytest
import torch

from kimi_k3_vl.tooling import collected, testdb

pytest_plugins = ["pytester"]


def pytest_collection_modifyitems(items):
    present = testdb.local_facts()["system_gpu_count"] if torch.cuda.is_available() else 0
    present = max(present, torch.cuda.device_count())
    for item in items:
        if (needed := collected.gpus_needed(item)) > present:
            reason = "needs a CUDA GPU" if needed == 1 else f"needs {needed} GPUs"
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through torch and every test
