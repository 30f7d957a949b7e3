"""Parts of stored tensors: the same bytes by every route, in bounded host memory."""

import json
import logging
import os
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from kimi_k3_vl import LLM
from kimi_k3_vl.weights import safetensors, shard
from kimi_k3_vl.weights.safetensors import CheckpointError, HostTensor, open_folder, read_parts
from tests import oracle

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
INDICES = [
    (),
    (slice(33, 170),),
    (slice(None), slice(8, 24)),
    (slice(199, 200), slice(0, 1), slice(1, 3)),
    (slice(5, 5),),
]


@pytest.fixture
def stored(tmp_path):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(200, 40, 3, generator=generator).bfloat16() for name in "abc"}
    save_file(tensors | {"odd": torch.ones(3).byte()}, tmp_path / "model.safetensors", {"k": "v"})
    return tensors


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("source", ["file", "lazy slice", "tensor"])
def test_parts_read_in_many_pieces_and_uploads_equal_slices(
    stored, tmp_path, monkeypatch, source, device
):
    monkeypatch.setattr(safetensors, "_PIECE_BYTES", 1700)
    monkeypatch.setattr(safetensors, "_UPLOAD_BYTES", 9000)
    files, lazy = open_folder(tmp_path), safe_open(tmp_path / "model.safetensors", "pt")
    opened = {
        "file": files.get,
        "lazy slice": lambda name: HostTensor(lazy.get_slice(name)),
        "tensor": lambda name: HostTensor(stored[name]),
    }[source]
    for index in INDICES:
        want = torch.stack([stored[name][index] for name in "cab"])
        got = torch.full_like(want, torch.nan, device=device)
        read_parts([opened(name) for name in "cab"], index, got)
        assert torch.equal(got.cpu(), want), index


def test_a_file_that_shrinks_after_it_is_opened_is_named(stored, tmp_path):
    tensor = open_folder(tmp_path)["c"]
    os.truncate(tmp_path / "model.safetensors", tensor.offset + 100)
    with pytest.raises(CheckpointError, match=r"model\.safetensors was cut short"):
        read_parts([tensor], (), torch.empty_like(stored["c"])[None])


def test_host_memory_does_not_grow_with_the_bytes_that_are_passed_over(tmp_path):
    entry = {"dtype": "U8", "shape": [2**16, 2**12], "data_offsets": [0, 2**28]}
    header = json.dumps({"large": entry}).encode()
    (path := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + 2**28)
    script = f"""if True:
        import pathlib, torch
        from kimi_k3_vl.weights.safetensors import open_folder, read_parts
        def peak_kib():
            return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        out, before = torch.ones(1, 2**16, 16, dtype=torch.uint8), peak_kib()
        tensor = open_folder(pathlib.Path({str(tmp_path)!r}))["large"]
        read_parts([tensor], (slice(None), slice(16)), out)
        print(int(out.any()), peak_kib() - before)"""
    unread, grown = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert not unread and grown < 64 * 1024  # a quarter of the file


def test_loading_reports_its_progress_from_rank_0(monkeypatch, caplog):
    monkeypatch.setattr(shard, "_REPORT_SECONDS", 0)
    with caplog.at_level(logging.INFO, shard.__name__):
        LLM(oracle.checkpoint("tiny"), dtype="float32", tensor_parallel_size=2).shutdown()
    done = [r.args[0] / r.args[1] for r in caplog.records if r.name == shard.__name__]
    assert done == [layer / 10 for layer in range(1, 10)]
