"""Muon for the matrices and Adam for the rest, in few launches and with no host reads."""

from collections import defaultdict

import torch
from torch import Tensor

_MUON_RATE, _ADAM_RATE = 0.012, 0.006
_MOMENTUM, _DECAY = 0.93, 0.04
_NOT_MATRICES = ("embed_tokens", "lm_head", "pos_emb", "conv1d", "res_proj", ".gate.", ".b_proj")


class Optimizer:
    def __init__(self, weights: dict[str, Tensor]) -> None:
        groups, rest = defaultdict(list), []
        for name, weight in weights.items():
            if weight.ndim == 1 or any(part in name for part in _NOT_MATRICES):
                rest.append(weight)
            else:
                groups[weight.shape].append(weight)
        self._groups = [(group, torch.zeros_like(torch.stack(group))) for group in groups.values()]
        self._rate = torch.zeros((), device=rest[0].device)
        self._adam = torch.optim.Adam(
            rest, self._rate, betas=(0.9, 0.98), fused=True, capturable=self._rate.is_cuda
        )

    def set_rate(self, fraction: float) -> None:
        self._rate.fill_(fraction * _ADAM_RATE)

    @torch.no_grad()
    def step(self) -> None:
        self._adam.step()
        rate = self._rate * (_MUON_RATE / _ADAM_RATE)
        for group, momentum in self._groups:
            gradient = torch.stack([weight.grad for weight in group])
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            update = _orthogonal(gradient.lerp_(momentum, _MOMENTUM).flatten(2))
            update = update * max(1, update.shape[1] / update.shape[2]) ** 0.5
            change = rate * (_DECAY * torch.stack(group) + update.reshape(gradient.shape))
            torch._foreach_sub_(group, change.unbind())


def _orthogonal(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps take every singular value to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
