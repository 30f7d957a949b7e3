import io
import struct
import tracemalloc

import pytest
from PIL import Image, ImageOps

from kimi_k3_vl.chat.conversation import Located
from kimi_k3_vl.chat.images.inputs import MultimodalInputs
from kimi_k3_vl.chat.images.preprocess import Preprocessor
from kimi_k3_vl.chat.images.sources import ImageSources
from tests.chat.support import image_bytes

PHOTO = Image.effect_mandelbrot((60, 30), (-2, -0.3, 1, 1), 20).convert("RGB")


def seen(source):
    """The size that the prompt gives, and the pixels that the tower gets."""
    multimodal = MultimodalInputs(Preprocessor(14, 65536, 512), ImageSources())
    size = multimodal.add(Located(source))
    return size, multimodal.decode()[0].patches.tolist()


def with_exif(tiff):
    segment = b"\xff\xe1" + struct.pack(">H", len(tiff) + 8) + b"Exif\0\0" + tiff
    data = image_bytes(PHOTO, "JPEG")
    return data[:2] + segment + data[2:]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("order", "<>")
def test_a_photo_is_turned_as_pillow_turns_it(kind, order):
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian, exif[0x010F], exif[0x0112] = order, "a camera", orientation
        data = image_bytes(PHOTO, kind, exif=exif.tobytes())
        want = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        want.info.clear()
        assert seen(data) == seen(Image.open(io.BytesIO(data))) == seen(want)
        assert want.size == ((30, 60) if 5 <= orientation <= 8 else (60, 30))


@pytest.mark.parametrize("tiff", [b"", b"II*\0\xff\xff\0\0", b"MM\0*\0\0\0\x08\xff\xff"])
def test_damaged_exif_leaves_the_photo_as_it_is(tiff):
    assert seen(with_exif(tiff)) == seen(image_bytes(PHOTO, "JPEG"))


def test_entries_that_all_point_to_the_same_bytes_are_not_each_copied():
    entries = b"".join(struct.pack("<HHII", 1000 + n, 7, 50_000, 8) for n in range(1000))
    data = with_exif((b"II*\0" + struct.pack("<IH", 8, 1000) + entries).ljust(60_000, b"\0"))
    want = seen(image_bytes(PHOTO, "JPEG"))
    tracemalloc.start()
    try:
        assert seen(data) == want
        assert tracemalloc.get_traced_memory()[1] < 20 * len(data)
    finally:
        tracemalloc.stop()
