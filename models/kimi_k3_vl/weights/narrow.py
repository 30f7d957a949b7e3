"""The demo model's stored weights, and their expansion to the published format.

It is trained and stored narrow: heads and experts have a quarter of their channels. Repeating each
channel four times, and dividing the weights that read it by four, gives the same function.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.requirements import MXFP4_GROUP
from kimi_k3_vl.ops.moe import mxfp4
from kimi_k3_vl.weights.manifest import text_tensors

FILE = "narrow.safetensors"
REPEATS = 4

_NARROWED = (
    "kda_head_dim", "kv_rank", "nope_dim", "rope_dim", "v_dim", "expert_width", "shared_width"
)  # fmt: skip
_SHARD = "model-00001-of-000001.safetensors"
_INT8_FROM = 4096  # Tensors of fewer elements, such as routers and norms, stay in fp32.


def narrow(config: ModelConfig) -> ModelConfig:
    return replace(config, **{key: getattr(config, key) // REPEATS for key in _NARROWED})


def shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The text model's tensors, with each expert matrix as one plain `weight`."""
    plain: dict[str, tuple[int, ...]] = {}
    for name, shape, _ in text_tensors(config):
        if name.endswith("_packed"):
            plain[name.removesuffix("_packed")] = (shape[0], 2 * shape[1])
        elif not name.endswith("_scale"):
            plain[name] = shape
    return plain


def round_to_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """E2M1 values [..., blocks, 32], and each block's exponent [..., blocks, 1]."""
    blocks = weight.unflatten(-1, (-1, MXFP4_GROUP))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil().clamp(min=-126)
    scaled = blocks / exponents.exp2()
    step = scaled.abs().clamp(min=1).log2().floor().exp2() / 2
    return (scaled / step).round() * step, exponents


def compress(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Experts become MXFP4, and other large matrices int8 with a scale for each row."""
    stored: dict[str, Tensor] = {}
    for name, weight in weights.items():
        weight = weight.detach().float().cpu()
        if ".experts." in name:
            stored |= _pack(name, weight)
        elif weight.numel() >= _INT8_FROM:
            scale = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True) / 127
            stored[f"{name}_int8"] = (weight / scale.clamp(min=1e-30)).round().to(torch.int8)
            stored[f"{name}_scale"] = scale
        else:
            stored[name] = weight
    return stored


def decompress(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for key, tensor in stored.items():
        name, _, form = key.rpartition("_")
        if form == "packed":
            weights[name] = mxfp4.decode(mxfp4.to_blocks(tensor, stored[f"{name}_scale"]))
        elif form == "int8":
            weights[name] = tensor * stored[f"{name}_scale"]
        elif form != "scale":
            weights[key] = tensor
    return weights


def publish(stored: Path, folder: Path) -> None:
    """Writes the checkpoint that a folder of narrow weights stands for."""
    config, weights = ModelConfig.load(stored), decompress(load_file(stored / FILE))
    for name, shape in shapes(config).items():
        weights[name] = _widen(weights[name], shape)
    dtypes = {name: dtype for name, _, dtype in text_tensors(config)}
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        if ".experts." in name:
            tensors |= _pack(name, weight)
        else:
            tensors[name] = weight.to(dtypes.get(name, torch.bfloat16))
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": dict.fromkeys(sorted(tensors), _SHARD),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _SHARD).write_bytes(save(tensors, {"format": "pt"}))
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    for path in stored.iterdir():
        if path.name != FILE:
            shutil.copyfile(path, folder / path.name)


def _widen(weight: Tensor, shape: tuple[int, ...]) -> Tensor:
    for axis, size in enumerate(shape):
        repeats = size // weight.shape[axis]
        weight = weight.repeat_interleave(repeats, axis) / (repeats if axis else 1)
    return weight


def _pack(name: str, weight: Tensor) -> dict[str, Tensor]:
    values, exponents = round_to_mxfp4(weight)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = (torch.bucketize(values.abs(), magnitudes) + 8 * (values < 0)).flatten(1)
    return {
        f"{name}_packed": (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8),
        f"{name}_scale": (exponents[..., 0] + 127).to(torch.uint8),
    }
