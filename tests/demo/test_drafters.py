"""The demo model's drafters, gated on accuracy and acceptance length."""

import pytest

from kimi_k3_vl import demo
from tests.gates import accuracy

each_drafter = pytest.mark.parametrize("drafter", demo.DRAFTERS)


@each_drafter
def test_a_drafter_is_accepted_on_the_generic_model(drafter):
    accuracy.check_drafter(drafter, accuracy.BRIEF, dtype="float32")


@pytest.mark.gpu
@each_drafter
def test_a_drafter_is_accepted_on_the_targets_kernels(drafter, capsys):
    graphs = {"batch_sizes": [1, accuracy.NARROW], "enable_padding": True}
    with capsys.disabled():
        accuracy.check_drafter(drafter, 20, "tp16_moetp4ep4", cuda_graph_config=graphs)
