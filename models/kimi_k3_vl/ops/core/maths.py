"""The torch formulas that references and the generic path share."""

import torch
from torch import Tensor


def unit(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * unit(x, eps).to(x.dtype)


def situ_of(gate: Tensor, up: Tensor, clamps: tuple[float, float]) -> Tensor:
    """In fp32. The sigmoid takes the gate before its limit."""
    gate, up, (gate_clamp, up_clamp) = gate.float(), up.float(), clamps
    soft_gate = gate_clamp * torch.tanh(gate / gate_clamp)
    return soft_gate * gate.sigmoid() * (up_clamp * torch.tanh(up / up_clamp))


def linear_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """A product whose fp32 sums are not rounded."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return x.float() @ weight.float().T
