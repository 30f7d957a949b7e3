import pytest
from PIL import Image

from kimi_k3_vl.chat.conversation import Located
from kimi_k3_vl.chat.images import inputs
from kimi_k3_vl.chat.images.inputs import MultimodalInputs
from kimi_k3_vl.chat.images.preprocess import Preprocessor
from kimi_k3_vl.chat.images.sources import ImageSources
from kimi_k3_vl.errors import RequestError
from tests.chat.support import data_url, image_bytes, png_declaring


def album_of(*sources):
    multimodal = MultimodalInputs(Preprocessor(14, 65536, 512), ImageSources())
    for index, source in enumerate(sources):
        multimodal.add(Located(source, f"images[{index}]"))
    return multimodal


def test_a_url_a_path_bytes_and_a_pillow_image_give_the_same_picture(tmp_path):
    image = Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 20)
    (path := tmp_path / "image.png").write_bytes(data := image_bytes(image))
    first, *others = album_of(image, data, data_url(data), path).decode()
    assert first.patches.any() and all((other.patches == first.patches).all() for other in others)


def test_tokens_are_counted_before_an_image_is_decoded():
    multimodal = album_of(png_declaring(280, 56)[:45])
    assert multimodal.num_tokens == 20
    with pytest.raises(RequestError, match=r"images\[0\]: the image cannot be decoded"):
        multimodal.decode()


def test_the_image_that_passes_a_limit_of_the_request_is_named(monkeypatch):
    with pytest.raises(RequestError, match=r"images\[256\].*256 images"):
        album_of(*[png_declaring(1, 1)] * 257)
    with pytest.raises(RequestError, match=r"images\[16\].*1073741824 pixels"):
        album_of(*[png_declaring(8192, 8192)] * 17)
    monkeypatch.setattr(inputs, "MAX_BYTES", 2 * len(png_declaring(1, 1)))
    with pytest.raises(RequestError, match=r"images\[2\].*bytes"):
        album_of(*[data_url(png_declaring(1, 1))] * 3)
