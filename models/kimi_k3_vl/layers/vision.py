"""MoonViT and its projector: one image's patches to the text model's embeddings."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kimi_k3_vl.config.vision import VisionConfig
from kimi_k3_vl.layers import heartbeat
from kimi_k3_vl.weights.checkpoint import WeightSource
from kimi_k3_vl.weights.manifest import VISION_PREFIXES
from kimi_k3_vl.weights.safetensors import CheckpointError

# Only the residual, keys and values exist for a whole image. The rest is made for this many
# patches at a time.
_SPAN = 4096
_CPU_QUERIES = 256  # On a CPU, one span of a large photo could outlast a watchdog's timeout.
_TOWER_EPS = 2.0**-23
_ROTARY_BASE = 10_000.0
# The other backends hold every score, or are compiled anew for each image size.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class VisionEncoder:
    """The tower is not sharded. A host keeps one copy, and gives its output to every rank."""

    def __init__(
        self, config: VisionConfig, source: WeightSource, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.config = config
        used = set()

        def read(name: str, *shape: int) -> Tensor:
            used.add(f"{name}.weight")
            return source.read(f"{name}.weight", shape, device).to(dtype)

        width, patch, merged = config.width, config.patch, 4 * config.width
        self.patch_proj = read("vision_tower.patch_embed.proj", width, 3, patch, patch).flatten(1)
        self.positions = read("vision_tower.patch_embed.pos_emb", *config.table_shape, width)
        self.blocks = [
            _Block(config, read, f"vision_tower.encoder.blocks.{index}")
            for index in range(config.num_layers)
        ]
        self.final_norm = read("vision_tower.encoder.final_layernorm", width)
        self.proj_in = read("mm_projector.proj.0", merged, merged)
        self.proj_out = read("mm_projector.proj.2", config.text_width, merged)
        self.post_norm = read("mm_projector.post_norm", config.text_width)
        stored = {name for name in source.names() if name.startswith(VISION_PREFIXES)}
        if unknown := sorted(stored - used):
            raise CheckpointError(f"the vision model has no place for the tensor {unknown[0]}")

    @torch.inference_mode()
    def __call__(self, patches: Tensor) -> Tensor:
        """uint8 [rows, columns, 3, patch, patch], on any device -> [rows * columns / 4, hidden]."""
        rows, columns = patches.shape[:2]
        return self.project(self.tower(self.embed(patches), rows, columns), columns)

    def embed(self, patches: Tensor) -> Tensor:
        table = self.positions.permute(2, 0, 1)[None].float()
        x = F.interpolate(table, size=patches.shape[:2], mode="bilinear")[0]
        x = x.to(self.positions.dtype).flatten(1).T.contiguous()
        pixels = patches.flatten(2).flatten(0, 1)
        for span in _spans(len(x)):
            x[span] += F.linear(_normalize(pixels[span].to(x.device)).to(x.dtype), self.patch_proj)
        return x

    def tower(self, x: Tensor, rows: int, columns: int) -> Tensor:
        """Overwrites `x`, [patches, width]."""
        turns = _rotary(rows, columns, self.config.head_dim, x.device)
        for block in self.blocks:
            block(x, turns)
        for span in _spans(len(x)):
            x[span] = _norm(x[span], self.final_norm, _TOWER_EPS)
        return x

    def project(self, x: Tensor, columns: int) -> Tensor:
        width = self.config.width
        squares = x.view(-1, 2, columns // 2, 2, width).transpose(1, 2)
        out = x.new_empty(*squares.shape[:2], self.config.text_width)
        for rows in _spans(len(out), 2 * columns):
            hidden = F.gelu(F.linear(squares[rows].flatten(2), self.proj_in))
            out[rows] = _norm(
                F.linear(hidden, self.proj_out), self.post_norm, self.config.projector_eps
            )
        return out.flatten(0, 1)


class _Block:
    def __init__(self, config: VisionConfig, read: Callable[..., Tensor], name: str) -> None:
        width, inner = config.width, config.heads * config.head_dim
        self.head_shape = (config.heads, config.head_dim)
        self.norm0, self.norm1 = read(f"{name}.norm0", width), read(f"{name}.norm1", width)
        self.wq, self.wk, self.wv = read(f"{name}.wqkv", 3 * inner, width).chunk(3)
        self.wo = read(f"{name}.wo", width, inner)
        self.fc0 = read(f"{name}.mlp.fc0", config.mlp_width, width)
        self.fc1 = read(f"{name}.mlp.fc1", width, config.mlp_width)

    def __call__(self, x: Tensor, turns: Tensor) -> None:
        """Updates `x` in place, which is safe once all keys and values are taken from it."""
        k, v = x.new_empty(2, len(x), *self.head_shape)
        for span in _spans(len(x)):
            h = _norm(x[span], self.norm0, _TOWER_EPS)
            k[span], v[span] = (
                _rotate(self._heads(h, self.wk), turns[span]),
                self._heads(h, self.wv),
            )
        for span in _spans(len(x)):
            h = _norm(x[span], self.norm0, _TOWER_EPS)
            q = _rotate(self._heads(h, self.wq), turns[span])
            x[span] += F.linear(_attend(q, k, v).flatten(1), self.wo)
            h = F.linear(_norm(x[span], self.norm1, _TOWER_EPS), self.fc0)
            x[span] += F.linear(F.gelu(h, approximate="tanh"), self.fc1)

    def _heads(self, h: Tensor, weight: Tensor) -> Tensor:
        return F.linear(h, weight).unflatten(1, self.head_shape)


def _normalize(pixels: Tensor) -> Tensor:
    return (pixels.float() / 255 - 0.5) / 0.5


def _spans(length: int, patches_each: int = 1) -> Iterator[slice]:
    step = max(1, _SPAN // patches_each)
    for start in range(0, length, step):
        heartbeat.beat()
        yield slice(start, start + step)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is [patches, heads, head_dim]."""
    q, k, v = (t[None].transpose(1, 2) for t in (q, k, v))
    parts = []
    with sdpa_kernel(_ATTENTION):
        for queries in q.split(_SPAN if q.is_cuda else _CPU_QUERIES, dim=2):
            heartbeat.beat()
            parts.append(F.scaled_dot_product_attention(queries, k, v)[0].transpose(0, 1))
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _rotary(rows: int, columns: int, head_dim: int, device: torch.device) -> Tensor:
    """complex64 [patches, 1, head_dim / 2]. In this 2D RoPE, pairs of channels alternate between
    the column and the row."""
    rates = _ROTARY_BASE ** (-torch.arange(0, head_dim, 4, device=device) / head_dim)
    by_row = torch.arange(rows, device=device)[:, None, None] * rates
    by_column = torch.arange(columns, device=device)[:, None] * rates
    angles = torch.stack(torch.broadcast_tensors(by_column, by_row), dim=-1)
    return torch.complex(angles.cos(), angles.sin()).view(rows * columns, 1, -1)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)
