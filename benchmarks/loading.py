"""Time one rank's load of a real-width checkpoint of a few layers, beside plain reads.

The checkpoint is written into FOLDER on first use. Its files have their full size, with random
bytes wherever the rank reads and holes elsewhere. The plain reads take the same byte ranges in
file order, and keep nothing. `--node N` instead counts what N ranks ask of the disk, without a GPU.
"""

import argparse
import functools
import itertools
import json
import math
import mmap
import os
import re
import resource
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.ops.core.launch import arch_of
from kimi_k3_vl.runner.memory.footprint import Footprint
from kimi_k3_vl.weights.checkpoint import Checkpoint
from kimi_k3_vl.weights.manifest import text_tensors
from kimi_k3_vl.weights.safetensors import DTYPE_NAMES, THREADS, ShardFile

Span = tuple[Path, int, int]  # a file, an offset and a size

A_LOG_BYTES = 512  # Reads this small are left as zeros, which is what A_log's tail must be.


def write_headers(folder: Path, config: ModelConfig) -> None:
    """A shard for each layer, as the published checkpoint has."""
    weight_map = {}
    layers = itertools.groupby(text_tensors(config), lambda t: re.findall(r"layers\.\d+", t[0]))
    for number, (_, tensors) in enumerate(layers):
        header, end, file = {}, 0, f"model-{number:05}.safetensors"
        for name, shape, dtype in tensors:
            start, end = end, end + math.prod(shape) * dtype.itemsize
            header[name] = {
                "dtype": DTYPE_NAMES[dtype],
                "shape": shape,
                "data_offsets": (start, end),
            }
            weight_map[name] = file
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        (folder / file).write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(folder / file, 8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def spans_of(load: Callable[[], None]) -> list[Span]:
    spans = []

    def note(file: ShardFile, out: np.ndarray, offset: int) -> None:
        spans.append((file.path, offset, out.nbytes))
        if out.nbytes <= A_LOG_BYTES:
            out.fill(0)

    with mock.patch.object(ShardFile, "read_into", note):
        load()
    return sorted(spans)


def transfer(spans: list[Span], threads: int, write: bool = False) -> None:
    """Each thread takes one run of the spans, through one buffer."""
    files = {path: os.open(path, os.O_RDWR) for path in {span[0] for span in spans}}
    largest = max(size for _, _, size in spans)

    def work(share: int) -> None:
        buffer = memoryview(bytearray(os.urandom(largest) if write else largest))
        first, last = (len(spans) * edge // threads for edge in (share, share + 1))
        for path, offset, size in spans[first:last]:
            assert (os.pwritev if write else os.preadv)(
                files[path], [buffer[:size]], offset
            ) == size

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    for descriptor in files.values():
        os.close(descriptor)


def paged_bytes(spans: list[Span]) -> int:
    """A node's page cache holds each page once, however many of its ranks read it."""
    total, last = 0, (Path(), 0)
    for path, offset, size in sorted(spans):
        first, stop = offset // mmap.PAGESIZE, -(-(offset + size) // mmap.PAGESIZE)
        first = max(first, last[1]) if path == last[0] else first
        total, last = total + max(0, stop - first), (path, max(first, stop))
    return total * mmap.PAGESIZE


def evict(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="on the disk to be measured")
    parser.add_argument("--target", default=routing.TARGETS[0], choices=routing.TARGETS)
    parser.add_argument("--layers", type=int, default=4, help="the fourth is the first with MLA")
    parser.add_argument("--cold", action="store_true", help="empty the page cache before each pass")
    parser.add_argument("--node", type=int, default=0, metavar="N", help="ranks in a node")
    args = parser.parse_args(argv)
    mapping = routing.target_mapping(args.target)
    if args.layers < 1 or not 0 <= args.node <= mapping.tp_size:
        parser.error(f"give at least one layer, and a node of at most {mapping.tp_size} ranks")
    if not args.node and not torch.cuda.is_available():
        parser.error("timing needs a CUDA GPU")
    device = torch.device("cpu") if args.node else torch.device("cuda", 0)
    config = ModelConfig.load(REAL_SIZE).first_layers(args.layers)
    deployment = Deployment(config, mapping, "cpu" if args.node else arch_of(device))
    folder = args.folder / f"{args.target}-{args.layers}"

    def load(rank: int = 0) -> None:
        comm = Loopback(mapping.tp_size, rank=rank)
        routing.target_class(args.target)(deployment, Checkpoint(folder, config), comm, device)
        if not args.node:
            torch.cuda.synchronize()

    if fresh := not (done := folder / "filled").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_headers(folder, config)
    if args.node:
        spans = [s for rank in range(args.node) for s in spans_of(functools.partial(load, rank))]
        stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        read, kept = sum(size for _, _, size in spans), args.node * Footprint(deployment).weights()
        print(f"{args.node} ranks read {read / 1e9:.2f} GB, and keep {kept / 1e9:.2f} GB")
        print(f"that is {paged_bytes(spans) / 1e9:.2f} GB of the files' {stored / 1e9:.2f} GB")
        return
    spans = spans_of(load)  # This also loads the kernels, which the timed pass should not.
    if fresh:
        transfer([span for span in spans if span[2] > A_LOG_BYTES], THREADS, write=True)
        done.touch()
    read, kept = sum(size for _, _, size in spans), Footprint(deployment).weights()
    print(f"{args.target}, {config.num_layers} layers, {torch.cuda.get_device_name()}")
    print(f"the rank reads {read / 1e9:.2f} GB, and keeps {kept / 1e9:.2f} GB", flush=True)
    for name, work in {
        f"plain read, {THREADS} threads": lambda: transfer(spans, THREADS),
        "load": load,
        "plain read, 1 thread": lambda: transfer(spans, 1),
    }.items():
        if args.cold:
            evict(folder)
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        print(f"{name:24}{seconds:7.2f} s{read / seconds / 1e9:7.2f} GB/s", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"peak host memory of the process: {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
