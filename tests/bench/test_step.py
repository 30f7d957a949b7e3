"""What a timed step keeps alive. CUDA's graphs are stand-ins, which hold no tensor either."""

import contextlib
import gc
import types
import weakref

import pytest
import torch

from kimi_k3_vl import routing
from kimi_k3_vl.bench import step
from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.config.deployment import Deployment, Mapping
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.weights.synthetic import SyntheticWeights
from tests import oracle


@pytest.fixture
def second_stage(monkeypatch):
    def graph(*_):
        return types.SimpleNamespace(replay=lambda: None)

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "graph", contextlib.nullcontext)
    for module, name in ((torch.cuda, "CUDAGraph"), (step, "Graphs"), (step, "PiecewiseGraph")):
        monkeypatch.setattr(module, name, graph)
    config, bench = ModelConfig.load(oracle.HERE / "tiny"), object.__new__(step.RankBench)
    bench.deployment, bench.device = (
        Deployment(config, Mapping(pp_size=2), "cpu"),
        torch.device("cpu"),
    )
    bench.spec = CacheSpec.of(bench.deployment, bench.deployment.stages[1])
    bench.model = routing.resolve(bench.deployment, "off")(
        bench.deployment, SyntheticWeights(config), Loopback(1), bench.device, 1
    )
    return bench


@pytest.mark.parametrize("shape", [step.Shape(2, 1, 70), step.Shape(1, 150, 150)], ids=str)
def test_a_later_stages_input_stays_allocated_while_its_step_can_be_replayed(second_stage, shape):
    make, inputs = second_stage.incoming, []

    def incoming(tokens):
        inputs.append(weakref.ref(planes := make(tokens)))
        return planes

    second_stage.incoming = incoming
    replay = second_stage.as_served(shape)
    gc.collect()
    (planes,) = inputs
    assert planes() is not None
    del replay
    gc.collect()
    assert planes() is None
