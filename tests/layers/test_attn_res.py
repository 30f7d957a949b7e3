"""The forms of the residual update, and the variables that choose between them."""

import types

import pytest
import torch

from kimi_k3_vl.config import environment
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.layers.attn_res import AttnResNorm, AuxLayers, ResidualStream, fusion
from kimi_k3_vl.ops.comm.lamport import Inbox
from tests import oracle

SWITCH, CEILING = "KIMI_K3_FUSED_ATTN_RES", "KIMI_K3_FUSED_ATTN_RES_MAX_TOKENS"
TOPOLOGY = "KIMI_K3_ATTN_RES_TOPOLOGY"
ROWS = (1, 16, 128, 129)


@pytest.fixture
def with_variables(monkeypatch):
    def forget():
        for cached in (fusion, environment.switch, environment.positive):
            cached.cache_clear()

    def read(variables):
        for name in (SWITCH, CEILING, TOPOLOGY):
            monkeypatch.setenv(name, variables.get(name, ""))
        forget()
        return fusion()

    yield read
    forget()


@pytest.mark.parametrize(
    ("variables", "forms"),
    [
        ({}, ["per_token", "per_token", "per_token", "unfused"]),
        ({SWITCH: "0", TOPOLOGY: "persistent"}, ["unfused"] * 4),
        ({CEILING: "1"}, ["per_token", "unfused", "unfused", "unfused"]),
        ({TOPOLOGY: " Persistent"}, ["persistent"] * 4),
        ({TOPOLOGY: "split"}, ["per_token", "per_token", "per_token", "persistent"]),
        ({TOPOLOGY: "1", CEILING: "16"}, ["per_token", "per_token", "persistent", "persistent"]),
    ],
)
def test_the_variables_choose_the_form(with_variables, variables, forms):
    assert [with_variables(variables).form(rows) for rows in ROWS] == forms
    fused = variables.get(SWITCH) != "0"
    assert (with_variables(variables).form(512, sharded=True) != "unfused") == fused


@pytest.mark.parametrize(
    ("name", "value"), [(SWITCH, "yes"), (CEILING, "0"), (CEILING, "many"), (TOPOLOGY, "fused")]
)
def test_a_bad_variable_is_named(with_variables, name, value):
    with pytest.raises(ConfigError, match=f"{name} is '{value}'"):
        with_variables({name: value})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rows", ROWS)
def test_every_form_keeps_the_same_prefix_and_follows_the_formula(with_variables, rows, device):
    hidden, generator = 7168, torch.Generator().manual_seed(rows)
    config = types.SimpleNamespace(
        num_attn_res_blocks=3, attn_res_block_size=1, hidden_size=hidden, eps=1e-5
    )
    embedded, *outputs = torch.randn(6, rows, hidden, generator=generator).bfloat16().to(device)
    query, norm = torch.randn(2, hidden, generator=generator).to(device)
    blends = [AttnResNorm(query / 85, norm.bfloat16(), opens_block=i % 2 == 1) for i in range(5)]
    for form in (with_variables({}).form(rows), "unfused", "per_token", "persistent"):
        stream, frozen, prefix = ResidualStream(config, AuxLayers(), rows, embedded), [embedded], 0
        stream.embedded.copy_(embedded)
        for output, blend in zip(outputs, blends, strict=True):
            got, prefix = stream.add(Inbox.of(output), blend, form), prefix + output
            assert torch.equal(stream._bank[len(frozen)], prefix)
            sources = torch.stack([*frozen, prefix]).double()
            scores = torch.rms_norm(sources, [hidden], eps=1e-5) @ blend.query.double()
            mixed = (scores.softmax(0)[..., None] * sources).sum(0)
            oracle.assert_rows_within(
                got, torch.rms_norm(mixed, [hidden], blend.norm.double(), 1e-5), 0.005
            )
            if blend.opens_block:
                frozen, prefix = [*frozen, prefix], 0
