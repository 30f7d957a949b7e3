"""What this machine has, found without importing torch."""

import os
import re
import shutil
import subprocess
from typing import NamedTuple

from kimi_k3_vl.errors import ConfigError


class Gpu(NamedTuple):
    name: str
    compute_capability: str  # It is written as in "9.0".


def gpus() -> list[Gpu]:
    """The visible NVIDIA GPUs. A machine whose driver does not answer has none."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    reply = subprocess.run(
        [*query, f"--id={visible}"] if visible else query, capture_output=True, text=True
    )
    rows = re.findall(r"^(.+), (\d+\.\d)\s*$", reply.stdout, re.MULTILINE)
    return [Gpu(*row) for row in rows]


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def local_arch() -> str:
    found = gpus()
    return parse_arch(found[0].compute_capability) if found else "cpu"


def parse_arch(text: str) -> str:
    """`9.0`, `90`, `sm_90` and `sm_90a` all give `sm_90`; `cpu` gives `cpu`."""
    name = text.strip().lower()
    if name == "cpu":
        return name
    if not (match := re.fullmatch(r"(?:sm_?)?([3-9]|1\d)(?:\.?(\d))?a?", name)):
        raise ConfigError(f"{text!r} is not a compute capability such as 9.0 or 10.0, nor cpu")
    return f"sm_{match[1]}{match[2] or 0}"


def parse_memory(text: str) -> int:
    """Bytes, from `141`, `141GB`, `140.4 GiB` or `143,771 MiB`. A bare number counts GB."""
    units = {"gb": 10**9, "gib": 2**30, "mb": 10**6, "mib": 2**20}
    number = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?"
    match = re.fullmatch(rf"({number}) *({'|'.join(units)})?", text.strip().lower())
    size = match and float(match[1].replace(",", "")) * units[match[2] or "gb"]
    if not size or not 10**8 <= size <= 10**13:
        raise ConfigError(f"{text!r} is not a GPU's memory, such as 141 (in GB) or 143771MiB")
    return int(size)
