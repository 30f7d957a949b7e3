import dataclasses
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kimi_k3_vl.chat.images.preprocess import Preprocessor
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.vision import VisionConfig
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.layers import vision
from kimi_k3_vl.layers.vision import VisionEncoder
from kimi_k3_vl.weights.checkpoint import Checkpoint
from kimi_k3_vl.weights.safetensors import CheckpointError
from kimi_k3_vl.weights.synthetic import SyntheticWeights
from tests.oracle import FP32_LIMIT, HERE, assert_rows_within, checkpoint, expected

CPU = torch.device("cpu")


def load(folder, dtype=torch.float32):
    config = ModelConfig.load(folder)
    return VisionEncoder(VisionConfig.of(config), Checkpoint(folder, config), CPU, dtype)


def oracle_patches(case):
    grids = expected(case)["image.grid_thws"][:, 1:].tolist()
    pixels = ((expected(case)["image.pixel_values"] + 1) * 127.5).round().to(torch.uint8)
    images = pixels.split([rows * columns for rows, columns in grids])
    return [image.unflatten(0, grid) for image, grid in zip(images, grids, strict=True)]


@pytest.mark.parametrize("span", [4096, 5])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, FP32_LIMIT), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("case", ["tiny", "heads128"])
def test_each_stage_matches_the_oracle_in_spans_of_any_size(monkeypatch, case, dtype, limit, span):
    monkeypatch.setattr(vision, "_SPAN", span)
    encoder, images = load(checkpoint(case), dtype), oracle_patches(case)
    for name, stage in (
        ("patch_embed", encoder.embed),
        ("tower_out", lambda image: encoder.tower(encoder.embed(image), *image.shape[:2])),
        ("embeds", encoder),
    ):
        got = torch.cat([stage(image) for image in images])
        assert_rows_within(got, expected(case)[f"image.{name}"], limit)


NORM = "vision_tower.encoder.blocks.1.norm0.weight"


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (NORM, None),
        (NORM, torch.ones(63, dtype=torch.bfloat16)),
        ("mm_projector.proj.0.bias", torch.ones(256, dtype=torch.bfloat16)),
    ],
    ids=["missing", "misshapen", "unknown"],
)
def test_a_tensor_that_does_not_fit_stops_the_load_and_is_named(tmp_path, name, tensor):
    shards = sorted(checkpoint("tiny").glob("*.safetensors"))[-2:]
    tensors = load_file(shards[0]) | load_file(shards[1]) | {name: tensor}
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "model.safetensors")
    shutil.copy(HERE / "tiny" / "config.json", tmp_path)
    with pytest.raises(CheckpointError, match=name):
        load(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attn_bias", True),
        ("norm_type", "layernorm"),
        ("pos_emb_interpolation_mode", "bicubic"),
        ("merge_kernel_size", [3, 3]),
        ("mm_hidden_size", 32),
        ("qkv_hidden_size", 90),
        ("vt_num_hidden_layers", None),
    ],
)
def test_a_vision_switch_that_is_not_implemented_is_named(key, value):
    raw = json.loads((HERE / "tiny" / "config.json").read_text())
    raw["vision_config"][key] = value
    with pytest.raises(ConfigError, match=f"vision_config.{key}"):
        VisionConfig.of(ModelConfig.from_dict(raw))


def test_a_preprocessing_switch_that_is_not_implemented_is_named(tmp_path):
    text = (HERE / "tiny" / "preprocessor_config.json").read_text()
    (tmp_path / "preprocessor_config.json").write_text(text.replace("after_resize", "before"))
    with pytest.raises(ConfigError, match=r"preprocessor_config\.json.*transparent_bg_fill_stage"):
        VisionConfig.of(ModelConfig.load(HERE / "tiny")).patch_limits(tmp_path)


@pytest.mark.gpu
def test_ten_of_the_largest_images_need_little_more_memory_than_one():
    config, device = ModelConfig.load(HERE / "heads128"), torch.device("cuda")
    real = dataclasses.replace(
        VisionConfig.of(config),
        width=1024,
        num_layers=27,
        heads=12,
        mlp_width=4096,
        text_width=7168,
    )
    rows, columns = 132, 506  # padding takes this past the limit of 65,536 patches
    assert Preprocessor(14, 65536, 512).num_tokens(7069, 1833) == rows * columns // 4
    image = torch.randint(256, (rows, columns, 3, 14, 14), dtype=torch.uint8)
    before = torch.cuda.memory_allocated()
    encoder = VisionEncoder(real, SyntheticWeights(config), device, torch.bfloat16)
    loaded = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    outputs = [encoder(image)]
    one = torch.cuda.max_memory_allocated() - loaded
    outputs += [encoder(image.roll(shift, 0)) for shift in range(1, 10)]
    ten = torch.cuda.max_memory_allocated() - loaded
    weights, output = loaded - before, outputs[0].nbytes
    figures = {"weights": weights, "an output": output, "peak of one": one, "peak of ten": ten}
    print(", ".join(f"{name} {size / 1e9:.3f} GB" for name, size in figures.items()))
    assert all(out.shape == (rows * columns // 4, 7168) and out.isfinite().all() for out in outputs)
    assert ten <= 1.1 * one + 9 * output
    assert weights + ten < 4e9
