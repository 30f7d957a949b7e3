"""Which path each shape of step takes, and that every path gives the oracle's logits."""

import dataclasses
import inspect

import pytest
import torch

from kimi_k3_vl import routing
from kimi_k3_vl.batch import Batch, ImageRows
from kimi_k3_vl.config import thresholds
from kimi_k3_vl.config.deployment import Deployment, Mapping
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.distributed.exchange import all_reduces
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.ops.core.op import interposed
from kimi_k3_vl.weights.synthetic import SyntheticWeights
from tests import oracle
from tests.ops.modes import validating
from tests.targets.support import CPU, GPU, Cluster, assert_matches_oracle, every_kind_of_step

TARGETS = routing.TARGETS
ON_CPU = pytest.param("tiny", CPU, id="cpu")
ON_GPU = pytest.param("heads128", GPU, id="gpu", marks=pytest.mark.gpu)


def modeling(target):
    return inspect.getmodule(routing.target_class(target))


@pytest.mark.parametrize("target", routing.TARGETS)
@pytest.mark.parametrize(
    ("contexts", "generations", "kind"),
    [
        ((), 1, "decode"),
        ((), 8, "decode"),
        ((), 128, "decode"),
        ((), 129, "generic"),
        ((1,), 0, "short prefill"),
        ((2, 3), 3, "short prefill"),
        ((128,), 0, "short prefill"),
        ((129,), 0, "generic"),
        ((1,), 128, "generic"),
        ((8192,), 4, "generic"),
    ],
)
def test_each_shape_of_step_has_its_path(target, contexts, generations, kind):
    batch = Batch(None, (*contexts, *[1] * generations), (0,) * len(contexts), None, None, None)
    assert modeling(target).classify(batch).value == kind
    if contexts:
        with_image = dataclasses.replace(batch, images=ImageRows(None, None))
        assert modeling(target).classify(with_image).value == "generic"


@pytest.mark.parametrize("target", routing.TARGETS)
@pytest.mark.parametrize(
    ("seq_lens", "kind"),
    [
        ((8,), "verify"),
        ((2,) * 4, "verify"),
        ((8,) * 16, "verify"),
        ((8,) * 17, "generic"),
    ],
)
def test_each_shape_of_drafts_has_its_path(target, seq_lens, kind):
    assert modeling(target).classify(Batch(None, seq_lens, (), None, None, None)).value == kind


@pytest.mark.parametrize("target", TARGETS)
def test_each_path_calls_its_own_ops(target, monkeypatch):
    monkeypatch.setattr(thresholds, "MAX_ONE_SHOT_BYTES", 0)
    marks = {"embed_norm", "gemv", "push", "kda_decode"}
    wanted = {
        "generic": set(),
        "wide prefill": marks - {"kda_decode"},
        "wide": marks,
        "decode": marks - {"push"},
        "small": marks - {"push"},
    }
    cluster = Cluster.of_oracle("tiny", routing.target_mapping(target))
    for kind, plan, _ in every_kind_of_step("tiny"):
        called = set()
        with interposed(lambda op, a, k, called=called: (called.add(op.name), op.run(*a, **k))[1]):
            cluster.step(plan)
        assert called & marks == wanted[kind]


@pytest.mark.parametrize("exchange", ["one shot", "two shots", "collectives"])
@pytest.mark.parametrize(("case", "device"), [ON_CPU, ON_GPU])
@pytest.mark.parametrize("target", TARGETS)
def test_every_path_matches_the_oracle_with_the_same_bytes_on_each_rank(
    target, case, device, exchange, monkeypatch
):
    if exchange == "two shots":  # The oracle's rows are so narrow that they would never need two.
        monkeypatch.setattr(thresholds, "MAX_ONE_SHOT_BYTES", 0)
    mapping, peers = routing.target_mapping(target), exchange != "collectives"
    cluster = Cluster.of_oracle(case, mapping, device, peers=peers)
    with validating():
        assert_matches_oracle(cluster, case)


@pytest.mark.parametrize(("ranks", "width", "most"), [(16, 7168, 13), (8, 7168, 27)])
def test_a_sum_takes_two_shots_once_a_rank_would_receive_over_3_mib(ranks, width, most):
    exchanges = all_reduces(Loopback(ranks), width, torch.bfloat16, torch.device("meta"))
    assert list(exchanges) == list(range(1, 129))
    assert [n for n, each in exchanges.items() if each.outbox.scatter] == list(range(most + 1, 129))


@pytest.mark.parametrize("target", routing.TARGETS)
def test_a_target_built_directly_refuses_another_layout(target):
    config = ModelConfig.load(oracle.HERE / "tiny")
    size = 4 if routing.target_mapping(target).tp_size == 2 else 2
    deployment = Deployment(config, Mapping(tp_size=size), "cpu")
    with pytest.raises(ConfigError, match="tensor_parallel_size"):
        routing.target_class(target)(deployment, SyntheticWeights(config), Loopback(size), CPU)


def test_a_padding_row_of_nan_changes_no_other_row():
    check_nan_row("tiny", CPU, oracle.FP32_LIMIT)


@pytest.mark.gpu
def test_a_padding_row_of_nan_changes_no_other_row_on_the_kernels():
    check_nan_row("heads128", GPU, 0.03)


def check_nan_row(case, device, limit):
    """A host's dummy request may have a slot that was never cleared."""
    cluster = Cluster.of_oracle(case, routing.target_mapping(TARGETS[0]), device)
    (_, prefill, _), *steps = every_kind_of_step(case)
    cluster.step(prefill)
    for caches in cluster.caches.values():
        caches[0].state[prefill.rows[0].slot] = torch.nan
    for _, plan, want in steps[:2]:
        logits = cluster.step(plan)
        assert logits[0].isnan().all()
        oracle.assert_rows_within(logits[1:], want[1:], limit)
