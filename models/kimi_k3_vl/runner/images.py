"""Images on rank 0: their places in a prompt, and their embeddings for each step."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from kimi_k3_vl.batch import ImageRows
from kimi_k3_vl.chat.images.inputs import MultimodalInputs
from kimi_k3_vl.chat.images.preprocess import Preprocessor
from kimi_k3_vl.chat.images.sources import ImageSources
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.config.vision import VisionConfig
from kimi_k3_vl.errors import ConfigError, GenerationError, RequestError
from kimi_k3_vl.runner.request import PlacedImage, Request
from kimi_k3_vl.runner.scheduler.output import ScheduledRequest

logger = logging.getLogger(__name__)


class ImageIntake:
    """What a checkpoint and its operator allow a request to send."""

    def __init__(self, directory: Path, config: ModelConfig, options: Options) -> None:
        folder = options.allowed_local_media_path
        if folder is not None and not folder.is_dir():
            raise ConfigError(f"option allowed_local_media_path is {folder}: it is not a folder")
        self._sources = ImageSources(tuple(options.allowed_media_domains), folder)
        vision = VisionConfig.of(config)
        self._placeholder = vision.placeholder_id if vision else None
        self._preprocessor: Preprocessor | None = None
        if vision is None:
            logger.info("images are refused: config.json has no vision_config")
        elif not (directory / "preprocessor_config.json").exists():
            logger.warning("images are refused: the checkpoint has no preprocessor_config.json")
        elif vision.text_width != config.hidden_size:
            logger.warning("images are refused: vision_config.text_hidden_size is not hidden_size")
        else:
            self._preprocessor = Preprocessor(vision.patch, *vision.patch_limits(directory))

    def multimodal(self) -> MultimodalInputs:
        return MultimodalInputs(self._preprocessor, self._sources)

    def place(
        self, tokens: list[int], multimodal: MultimodalInputs, param: str
    ) -> tuple[list[int], list[PlacedImage]]:
        """Decodes the images, and repeats each one's placeholder once for each of its tokens."""
        if (count := sum(token == self._placeholder for token in tokens)) != len(multimodal):
            raise RequestError(
                f"the prompt needs one placeholder (id {self._placeholder}) for each of its "
                f"{len(multimodal)} images, but has {count}",
                param,
            )
        pictures = iter(multimodal.decode())
        expanded: list[int] = []
        placed: list[PlacedImage] = []
        for token in tokens:
            if token == self._placeholder:
                picture = next(pictures)
                digest = hashlib.sha256(str(picture.patches.shape).encode())
                digest.update(picture.patches.data)
                placed.append(PlacedImage(len(expanded), picture, digest.digest()))
                expanded += [token] * picture.num_tokens
            else:
                expanded.append(token)
        return expanded, placed


def image_rows(
    contexts: Iterable[tuple[ScheduledRequest, Request]], encode: Callable[[Tensor], Tensor]
) -> tuple[ImageRows | None, dict[Request, GenerationError]]:
    """A step's embeddings, on the CPU, and the requests whose images did not fit in memory.

    An image is encoded when a chunk first reaches it. Later chunks, other choices of the same
    prompt, and a prefill after preemption all reuse the result.
    """
    rows, parts, failures, offset = [], [], {}, 0
    for row, request in contexts:
        for image in request.images:
            first = max(image.start, row.cached)
            last = min(image.start + image.picture.num_tokens, row.end)
            if first >= last:
                continue
            if image.embeddings is None:
                try:
                    image.embeddings = encode(torch.from_numpy(image.picture.patches)).cpu()
                except torch.OutOfMemoryError:
                    failures[request] = GenerationError(
                        "too little GPU memory is free for an image"
                    )
                    break
            rows.append(torch.arange(first, last) + (offset - row.cached))
            parts.append(image.embeddings[first - image.start : last - image.start])
        offset += len(row.tokens)
    return ImageRows(torch.cat(rows), torch.cat(parts)) if rows else None, failures
