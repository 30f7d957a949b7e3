import numpy as np
import pytest
import torch
from PIL import Image

from kimi_k3_vl.chat.images.preprocess import ImageError, Preprocessor, open_image
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.vision import VisionConfig
from tests.chat.support import image_bytes, png_declaring
from tests.oracle import HERE, expected

REAL = Preprocessor(patch=14, max_patches=65536, max_patches_a_side=512)
ORANGE = (200, 100, 50)


def pixels(data, preprocessor=REAL):
    """uint8 [height, width, 3], with the padding."""
    patches = preprocessor.prepare(open_image(data)).patches
    return patches.transpose(0, 3, 1, 4, 2).reshape(len(patches) * 14, -1, 3)


@pytest.mark.parametrize("case", ["tiny", "heads128"])
def test_pixels_and_grids_match_the_oracle(case):
    vision = VisionConfig.of(ModelConfig.load(HERE / case))
    preprocessor = Preprocessor(vision.patch, *vision.patch_limits(HERE / case))
    files = sorted((HERE / case).glob("image*.png"))
    grids = [preprocessor.prepare(open_image(file.read_bytes())).patches for file in files]
    want = expected(case)
    assert [[1, *grid.shape[:2]] for grid in grids] == want["image.grid_thws"].tolist()
    got = torch.cat([torch.from_numpy(grid).flatten(0, 1) for grid in grids]) / 127.5 - 1
    torch.testing.assert_close(got, want["image.pixel_values"], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        *(("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
        *(("WEBP", mode) for mode in ("RGB", "RGBA")),
        *(("GIF", mode) for mode in ("P", "L")),
    ],
)
@pytest.mark.parametrize("size", [(30, 20), (1, 50), (300, 200)])
def test_an_image_in_any_format_and_mode_keeps_its_colour(kind, mode, size):
    colour = {"L": (124,) * 3, "LA": (124,) * 3, "1": (255,) * 3}.get(mode, ORANGE)
    image = Image.new("RGB", size, colour).convert(mode, palette=Image.Palette.ADAPTIVE)
    shrinking = Preprocessor(14, 36, 512)
    got = pixels(image_bytes(image, kind, quality=95), shrinking)
    width, height = shrinking.fitted_size(*size)
    assert np.abs(got[:height, :width].astype(int) - colour).max() <= 3
    assert not got[height:].any() and not got[:, width:].any()
    assert got.size == shrinking.num_tokens(*size) * 28 * 28 * 3


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16)
    got = pixels(image_bytes(Image.fromarray(ramp * 257)))
    assert (got[:16, :16] == ramp[..., None]).all()


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("PNG", "RGBA", {}),
        ("PNG", "LA", {}),
        ("WEBP", "RGBA", {"lossless": True}),
        *((kind, "P", {"transparency": 0}) for kind in ("PNG", "GIF")),
        *(("PNG", mode, {"transparency": 0}) for mode in ("L", "I;16")),
    ],
)
def test_transparent_pixels_show_a_chessboard(kind, mode, options):
    got = pixels(image_bytes(Image.new(mode, (16, 16)), kind, **options))
    board = np.kron([[255, 180], [180, 255]], np.ones((8, 8), int))
    assert (got[:16, :16] == board[..., None]).all()


def test_an_animation_gives_its_first_frame():
    first, second = (Image.new("RGB", (4, 4), colour) for colour in (ORANGE, "blue"))
    got = pixels(image_bytes(first, "GIF", save_all=True, append_images=[second]))
    assert tuple(got[0, 0]) == ORANGE


@pytest.mark.parametrize(
    ("size", "tokens"),
    [((1920, 1080), 69 * 39), ((7168, 7168), 128 * 128), ((1, 60_000), 256), ((1, 1), 1)],
)
def test_a_large_image_is_shrunk_to_the_patch_limits(size, tokens):
    assert REAL.num_tokens(*size) == tokens


@pytest.mark.parametrize("size", [(8193, 8192), (12_000, 12_000), (60_000, 60_000), (1, 70_000)])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(size):
    with pytest.raises(ImageError, match="limit"):
        open_image(png_declaring(*size))


@pytest.mark.parametrize("data", [b"", b"<svg/>", image_bytes(Image.new("L", (2, 2)), "BMP")])
def test_other_formats_are_refused(data):
    with pytest.raises(ImageError, match="not a PNG, JPEG, WebP or GIF"):
        open_image(data)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_decoded_or_refused(kind):
    rng, refused = np.random.default_rng(0), 0
    whole = image_bytes(Image.fromarray(rng.integers(256, size=(20, 20, 3), dtype=np.uint8)), kind)
    for trial in range(60):
        data = bytearray(whole[: rng.integers(1, len(whole))] if trial % 2 else whole)
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        try:
            assert pixels(bytes(data)).size
        except ImageError:
            refused += 1
    assert refused >= 20
