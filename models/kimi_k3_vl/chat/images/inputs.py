"""The images of a request, with each limit checked before the work that it guards."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from kimi_k3_vl.chat.fields import Field
from kimi_k3_vl.chat.images.preprocess import ImageError, Picture, Preprocessor, open_image
from kimi_k3_vl.chat.images.sources import MAX_BYTES, ImageSources, read_file

MAX_IMAGES = 256
MAX_TOTAL_PIXELS = 1 << 30


class MultimodalInputs:
    """The images of one request. Their sizes are known before any of them is decoded."""

    def __init__(self, preprocessor: Preprocessor | None, sources: ImageSources) -> None:
        self.num_tokens = 0
        self._preprocessor = preprocessor
        self._sources = sources
        self._images: list[tuple[Field, bytes | Image.Image]] = []
        self._bytes = self._pixels = 0

    def __len__(self) -> int:
        return len(self._images)

    @property
    def extra_tokens(self) -> int:
        """How many tokens the prompt gains when each image's one placeholder is expanded."""
        return self.num_tokens - len(self)

    def add(self, source: Field) -> tuple[int, int]:
        """Takes a URL, a path, bytes or a Pillow image. Returns its width and height."""
        if self._preprocessor is None:
            raise source.refusal("this checkpoint takes no images; the log says why as it loads")
        if len(self) == MAX_IMAGES:
            raise source.refusal(f"the request has more than the limit of {MAX_IMAGES} images")
        with _blame(source):
            data = self._read(source)
            width, height = open_image(data).size
        self._pixels += width * height
        if self._pixels > MAX_TOTAL_PIXELS:
            raise source.refusal(
                f"the images have more than the limit of {MAX_TOTAL_PIXELS} pixels"
            )
        self.num_tokens += self._preprocessor.num_tokens(width, height)
        self._images.append((source, data))
        return width, height

    def decode(self) -> list[Picture]:
        """Only one image at a time is held at its full size."""
        pictures = []
        for source, data in self._images:
            assert self._preprocessor is not None
            with _blame(source):
                pictures.append(self._preprocessor.prepare(open_image(data)))
        return pictures

    def _read(self, source: Field) -> bytes | Image.Image:
        value, limit = source.value, MAX_BYTES - self._bytes
        if isinstance(value, Image.Image | bytes):
            return value
        if not isinstance(value, str | Path):
            raise source.error("it must be a URL, a Path, bytes or a Pillow image")
        read = (
            read_file(value, limit) if isinstance(value, Path) else self._sources.read(value, limit)
        )
        self._bytes += len(read)
        return read


@contextmanager
def _blame(source: Field) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise source.refusal(str(error)) from None
