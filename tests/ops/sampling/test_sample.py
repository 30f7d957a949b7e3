"""Both forms of the op, against the definitions of top-k, top-p and min-p in double precision."""

import numpy as np
import pytest
import torch

from kimi_k3_vl.ops.sampling.sample import sample

ALL = 2**31
SETTINGS = [
    (1, ALL, 0.95, 0),
    (0.7, ALL, 1, 0),
    (1, 40, 1, 0),
    (1.3, 3000, 0.9, 0),
    (1, ALL, 0.8, 0.01),
    (1, ALL, 1, 0.1),
    (1e6, 2, 1, 0),
]
SLACK = 1e-6  # The op's weights come from fp32 exponentials.

on_each_device = pytest.mark.parametrize(
    ("device", "size"), [("cpu", 5000), pytest.param("cuda", 163840, marks=pytest.mark.gpu)]
)


def interval(logits, token, temperature, top_k, top_p, min_p):
    """The uniform numbers that draw `token`, if top-p is known to within SLACK."""
    weights = np.exp((logits - logits.max()) / temperature)
    weights[weights < min_p] = 0
    cut = top_k < len(logits) or top_p < 1
    order = np.argsort(-logits, kind="stable")[:top_k] if cut else np.arange(len(logits))
    sums = np.cumsum(weights[order])
    ends = np.searchsorted(sums, sums[-1] * np.clip([top_p - SLACK, top_p + SLACK], 0, 1))
    (place,) = np.flatnonzero(order == token)
    assert place <= ends[1] and weights[token] > 0
    return (sums[place] - weights[token]) / sums[ends[1]], sums[place] / sums[ends[0]]


def random_rows(device, size, grain=None):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(2 * len(SETTINGS), size, generator=generator)
    uniforms = torch.rand(len(logits), 1, generator=generator, dtype=torch.float64)
    settings = torch.cat([torch.tensor(2 * SETTINGS, dtype=torch.float64), uniforms], 1)
    return (logits.to(grain).float() if grain else logits).to(device), settings.to(device)


@on_each_device
@pytest.mark.parametrize("grain", [None, torch.int8], ids=["distinct", "tied"])
def test_each_draw_lies_in_its_tokens_share_of_the_distribution(device, size, grain):
    logits, settings = random_rows(device, size, grain)
    tokens = sample(logits, settings).tolist()
    for row, token, each in zip(logits.double().cpu(), tokens, settings.tolist(), strict=True):
        temperature, top_k, top_p, min_p, uniform = each
        low, high = interval(row.numpy(), token, temperature, int(top_k), top_p, min_p)
        assert low - SLACK <= uniform <= high + SLACK, each


@on_each_device
def test_a_row_draws_the_same_token_alone_and_at_any_place_in_a_batch(device, size):
    logits, settings = random_rows(device, size)
    alone = torch.cat([sample(x[None], s[None]) for x, s in zip(logits, settings, strict=True)])
    places = torch.arange(150, device=device) * 5 % len(logits)
    assert torch.equal(sample(logits[places], settings[places]), alone[places])


@on_each_device
@pytest.mark.parametrize(("top_p", "first", "last"), [(1, 3, 70), (0.999, 70, 3), (0.5, 70, 70)])
def test_the_extreme_draws_give_tokens_that_are_allowed(device, size, top_p, first, last):
    logits = torch.full((2, size), -torch.inf, device=device)
    logits[:, 3], logits[:, 70], logits[:, 90] = 0, 1, torch.nan
    settings = [[1, ALL, top_p, 0, uniform] for uniform in (0, 1 - 2**-53)]
    tokens = sample(logits, torch.tensor(settings, dtype=torch.float64, device=device))
    assert tokens.tolist() == [first, last]
