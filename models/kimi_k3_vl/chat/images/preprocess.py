"""Decoding and preprocessing of images, up to the patches that the tower reads."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import Image

from kimi_k3_vl.chat.conversation import Located
from kimi_k3_vl.chat.images.orientation import split_exif, upright, upright_size
from kimi_k3_vl.config.vision import BOARD_GREY, BOARD_SQUARE, BOARD_WHITE
from kimi_k3_vl.errors import RequestError

MAX_PIXELS = 8192 * 8192
MAX_SIDE = 65_535

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

# Pillow reports a damaged file with any of these.
_DECODE_ERRORS = (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error)


class ImageError(RequestError):
    """An image that cannot be used. The message reads on from the name of its field."""


@contextmanager
def blame(source: Located) -> Iterator[None]:
    """Names the image's field in an ImageError."""
    try:
        yield
    except ImageError as error:
        raise source.refusal(str(error), error.cause) from None


@dataclass(frozen=True, eq=False)
class Picture:
    """An image as the tower takes it, kept in bytes until it is encoded."""

    patches: np.ndarray  # uint8 [rows, columns, 3, patch, patch]

    @property
    def num_tokens(self) -> int:
        return self.patches.shape[0] * self.patches.shape[1] // 4


def open_image(source: bytes | Image.Image) -> Image.Image:
    """Reads the header alone, and checks the size that it declares."""
    try:
        image = source
        if isinstance(image, bytes):
            data, exif = split_exif(image)
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            image.info.setdefault("exif", exif)
    except Image.DecompressionBombError:
        raise ImageError(f"the image has more than the limit of {MAX_PIXELS} pixels") from None
    except _DECODE_ERRORS:
        raise ImageError("the data is not a PNG, JPEG, WebP or GIF image") from None
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise ImageError(
            f"the image is {width}x{height}; the limit is from 1 to {MAX_PIXELS} pixels, "
            f"and {MAX_SIDE} on a side"
        )
    return image


@dataclass(frozen=True)
class Preprocessor:
    patch: int  # pixels on the side of a patch
    max_patches: int  # before padding
    max_patches_a_side: int

    def fitted_size(self, width: int, height: int) -> tuple[int, int]:
        """The size after shrinking, before padding."""
        side = self.patch * self.max_patches_a_side
        patches = max(1, width // self.patch) * max(1, height // self.patch)
        scale = min(1.0, math.sqrt(self.max_patches / patches), side / width, side / height)
        return min(side, max(1, int(width * scale))), min(side, max(1, int(height * scale)))

    def num_tokens(self, width: int, height: int) -> int:
        token = 2 * self.patch
        return math.prod(math.ceil(side / token) for side in self.fitted_size(width, height))

    def prepare(self, image: Image.Image) -> Picture:
        """The costly step: decode, turn, shrink, flatten to RGB, pad and cut into patches."""
        size = self.fitted_size(*upright_size(image))
        try:
            pixels = _rgb(_eight_bit(upright(image)).resize(size, Image.Resampling.BICUBIC))
        except _DECODE_ERRORS as error:
            cause = "the image cannot be decoded"
            raise ImageError(f"{cause}: {error}", cause=cause) from None
        token = 2 * self.patch
        pixels = np.pad(pixels, ((0, -size[1] % token), (0, -size[0] % token), (0, 0)))
        grid = pixels.reshape(len(pixels) // self.patch, self.patch, -1, self.patch, 3)
        return Picture(np.ascontiguousarray(grid.transpose(0, 2, 4, 1, 3)))


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow scales 16-bit colour as it reads, but would clip 16-bit grey to nearly all white."""
    if not image.mode.startswith("I;16"):
        return image
    values = np.asarray(image)
    grey = Image.fromarray((values >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _rgb(image: Image.Image) -> np.ndarray:
    """Whatever is transparent shows a chessboard."""
    if image.mode == "RGB" or not ("A" in image.getbands() or "transparency" in image.info):
        return np.asarray(image.convert("RGB"))
    pixels = np.asarray(image.convert("RGBA"))
    rows, columns = (np.arange(side) // BOARD_SQUARE % 2 for side in pixels.shape[:2])
    board = np.where(rows[:, None] == columns, np.float32(BOARD_WHITE), np.float32(BOARD_GREY))
    alpha = pixels[..., 3:].astype(np.float32) / 255
    return (alpha * pixels[..., :3] + (1 - alpha) * board[..., None]).astype(np.uint8)
