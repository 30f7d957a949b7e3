import os

import pytest
import torch


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        for marker in item.iter_markers("outside_data"):
            if not os.environ.get(variable := marker.args[0]):
                item.add_marker(pytest.mark.skip(reason=f"needs outside data: set {variable}"))
