"""The images of a request, with each limit checked before the work that it guards."""

from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image

from kimi_k3_vl.chat.conversation import Located
from kimi_k3_vl.chat.images.orientation import upright_size
from kimi_k3_vl.chat.images.preprocess import Picture, Preprocessor, blame, open_image
from kimi_k3_vl.chat.images.sources import MAX_BYTES, ImageSources, is_remote, read_file, within

MAX_IMAGES = 256
MAX_TOTAL_PIXELS = 1 << 30


class MultimodalInputs:
    """The images of one request. Their sizes are known before any of them is decoded."""

    def __init__(self, preprocessor: Preprocessor | None, sources: ImageSources) -> None:
        self.num_tokens = self.num_pixels = 0
        self._preprocessor = preprocessor
        self._sources = sources
        self._images: list[tuple[Located, bytes | Image.Image]] = []
        self._fetched: dict[str, bytes] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._images)

    @property
    def extra_tokens(self) -> int:
        """How many tokens the prompt gains when each image's one placeholder is expanded."""
        return self.num_tokens - len(self)

    @property
    def decoded_bytes(self) -> int:
        """The size of what `decode` returns. A token covers four patches of three channels."""
        return self.num_tokens * 12 * self._preprocessor.patch**2 if self._preprocessor else 0

    async def prefetch(self, sources: Iterable[Located], reserve: Callable[[int], None]) -> None:
        """Fetches the remote ones on the event loop, so that `add` does not hold up a thread."""
        remote = []
        for index, source in enumerate(sources):
            self._admit(source, index)
            remote += [source] if is_remote(source.value) else []
        if remote:
            self._fetched = await self._sources.fetch(remote, reserve)

    def add(self, source: Located) -> tuple[int, int]:
        """Takes a URL, a path, bytes or a Pillow image. Returns its width and height."""
        preprocessor = self._admit(source, len(self))
        with blame(source):
            data = self._read(source)
            width, height = upright_size(open_image(data))
        self.num_pixels += width * height
        if self.num_pixels > MAX_TOTAL_PIXELS:
            raise source.refusal(
                f"the images have more than the limit of {MAX_TOTAL_PIXELS} pixels"
            )
        self.num_tokens += preprocessor.num_tokens(width, height)
        self._images.append((source, data))
        return width, height

    def decode(self) -> list[Picture]:
        """Only one image at a time is held at its full size."""
        pictures = []
        for source, data in self._images:
            assert self._preprocessor is not None
            with blame(source):
                pictures.append(self._preprocessor.prepare(open_image(data)))
        return pictures

    def _admit(self, source: Located, index: int) -> Preprocessor:
        if self._preprocessor is None:
            raise source.refusal("this checkpoint takes no images; the log says why as it loads")
        if index == MAX_IMAGES:
            raise source.refusal(f"the request has more than the limit of {MAX_IMAGES} images")
        return self._preprocessor

    def _read(self, source: Located) -> bytes | Image.Image:
        value, limit = source.value, MAX_BYTES - self._bytes
        if isinstance(value, Image.Image | bytes):
            return value
        if isinstance(value, Path):
            data = read_file(value, limit)
        elif not isinstance(value, str):
            raise source.refusal("it must be a URL, a Path, bytes or a Pillow image")
        elif is_remote(value) and value in self._fetched:
            data = within(self._fetched[value], limit)
        else:
            data = self._sources.read(value, limit)
        self._bytes += len(data)
        return data
