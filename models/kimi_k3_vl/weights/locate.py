"""From a model's name to its folder: a path, a demo model, or an id on the Hugging Face Hub.

Imports no torch, except to expand the demo model.
"""

import hashlib
import logging
import os
import re
import tempfile
from pathlib import Path

from kimi_k3_vl.config.environment import cache_folder
from kimi_k3_vl.config.model import read_json
from kimi_k3_vl.config.scratch import clear_scratch, scratch_for
from kimi_k3_vl.errors import ConfigError

DEMO = "demo"
STORED = Path(__file__).parents[1] / DEMO / "model"
DRAFTERS = {f"{DEMO}-{kind}": STORED.with_name(kind) for kind in ("dspark", "dflash")}

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CONFIGS = ["config.json", "preprocessor_config.json"]
# A checkpoint's code is never run, so it is not fetched. A drafter with a mask embedding is
# refused, which needs the file to be there.
_CHECKPOINT = ["*.json", "*.safetensors", "*.model", "mask_embedding.pt"]

logger = logging.getLogger(__name__)


def locate(model: str | Path) -> Path:
    """The folder of a checkpoint, which is expanded or downloaded on first use."""
    return _locate(model, _CHECKPOINT)


def locate_config(model: str | Path) -> Path:
    """Like `locate`, but of a model on the Hub it downloads the configs only."""
    return _locate(model, _CONFIGS)


def is_demo(model: str | Path) -> bool:
    """A checkpoint of the user's own in `./demo` keeps its name."""
    return str(model) == DEMO and not Path(DEMO, "config.json").exists()


def model_name(folder: Path) -> str:
    """The id of a snapshot in the Hub's cache, and the last part of any other folder's path."""
    folder = folder.resolve()
    snapshot = re.search(r"/models--([^/]+)/snapshots/[^/]+$", folder.as_posix())
    return snapshot[1].replace("--", "/") if snapshot else folder.name


def shard_paths(folder: Path) -> list[Path]:
    """The files of weights that a checkpoint should have."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ConfigError(f"{index} needs a weight_map from tensor names to file names")
    return [folder / file for file in sorted(set(files.values()))]


def _locate(model: str | Path, patterns: list[str]) -> Path:
    if str(model) in DRAFTERS and not Path(model, "config.json").exists():
        return DRAFTERS[str(model)]
    if is_demo(model):
        return _demo()
    if isinstance(model, str) and _HUB_ID.fullmatch(model) and not Path(model).exists():
        return _cached(model, patterns) or _download(model, patterns)
    return Path(model).expanduser()


def _cached(repo: str, patterns: list[str]) -> Path | None:
    """A complete snapshot is used without asking the Hub, so a restart never changes the model."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(config := try_to_load_from_cache(repo, "config.json"), str):
        return None
    folder = Path(config).parent
    return folder if patterns == _CONFIGS or all(map(Path.exists, shard_paths(folder))) else None


def _download(repo: str, patterns: list[str]) -> Path:
    """One process on a node downloads. The others wait for its lock, and then find the files."""
    from filelock import FileLock
    from huggingface_hub import snapshot_download

    lock = Path(tempfile.gettempdir(), f"kimi-k3-{os.getuid()}-{repo.replace('/', '--')}.lock")
    with FileLock(lock):
        if folder := _cached(repo, patterns):
            return folder
        logger.info("downloading %s from the Hugging Face Hub", repo)
        try:
            snapshot_download(repo, allow_patterns=patterns)
            cause = "its files are incomplete, or the Hub cannot be reached"
        except Exception as error:  # The classes depend on the HTTP library of the hub's version.
            cause = " ".join(str(error).split())
        if folder := _cached(repo, patterns):
            return folder
    raise ConfigError(
        f"{repo} is not a folder, and the Hugging Face Hub did not give a checkpoint of that "
        f"name: {cause}"
    )


def _demo() -> Path:
    sources = [*sorted(STORED.iterdir()), Path(__file__).with_name("narrow.py")]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    folder = cache_folder() / "models" / digest[:16] / DEMO
    clear_scratch(cache_folder())
    if not folder.exists():
        try:
            _expand(folder)
        except OSError as error:
            raise OSError(
                f"cannot expand the demo model into {folder}: {error.strerror or error}; "
                "set KIMI_K3_CACHE to a folder that can be written"
            ) from None
    return folder


def _expand(folder: Path) -> None:
    """The folder appears whole or not at all, however many processes start at once."""
    from kimi_k3_vl.weights.narrow import publish

    with scratch_for(folder) as scratch:
        if not folder.exists():
            publish(STORED, scratch / DEMO)
            (scratch / DEMO).rename(folder)
