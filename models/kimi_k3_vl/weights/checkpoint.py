"""The interface of a source of weights, and a checkpoint in the published format."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.weights.manifest import VISION_PREFIXES, text_tensors
from kimi_k3_vl.weights.safetensors import (
    DTYPE_NAMES,
    CheckpointError,
    HostTensor,
    Index,
    Stored,
    open_folder,
    read_parts,
)

Shape = tuple[int, ...]


class WeightSource(Protocol):
    def names(self) -> Collection[str]:
        """The tensors that are stored."""

    def verify(self) -> None:
        """Raise if any tensor of the text model is missing, unknown or misshapen."""

    def read_stack(
        self, names: Sequence[str], shape: Shape, device: torch.device, stored: torch.dtype,
        index: Index = (),
    ) -> Tensor:  # fmt: skip
        """The same part of several tensors of one shape, on a new first axis."""

    def read(
        self, name: str, shape: Shape, device: torch.device, stored: torch.dtype = torch.bfloat16,
        index: Index = (),
    ) -> Tensor:  # fmt: skip
        return self.read_stack([name], shape, device, stored, index)[0]


class Checkpoint(WeightSource):
    """Safetensors shards, of which only the parts asked for are read.

    `source` is their folder, or what a host has opened: each name's lazy slice or tensor.
    """

    def __init__(self, source: str | Path | Mapping[str, Any], config: ModelConfig) -> None:
        self._config = config
        self._verified = False
        self._tensors: Mapping[str, Stored] = (
            {name: HostTensor(tensor) for name, tensor in source.items()}
            if isinstance(source, Mapping)
            else open_folder(Path(source))
        )

    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def verify(self) -> None:
        if self._verified:
            return
        unknown = {name for name in self._tensors if not name.startswith(VISION_PREFIXES)}
        missing = []
        for name, shape, stored in text_tensors(self._config):
            if name in unknown:
                unknown.remove(name)
                self._open(name, shape, stored)
            else:
                missing.append(name)
        faults = [
            f"{kind}: {_listing(names)}"
            for kind, names in (("missing tensors", missing), ("unknown tensors", sorted(unknown)))
            if names
        ]
        if faults:
            raise CheckpointError(f"the checkpoint does not fit its config; {'; '.join(faults)}")
        self._verified = True

    def read_stack(
        self, names: Sequence[str], shape: Shape, device: torch.device, stored: torch.dtype,
        index: Index = (),
    ) -> Tensor:  # fmt: skip
        sizes = [len(axis) for axis in axes_of(shape, index)]
        out = torch.empty(len(names), *sizes, dtype=stored, device=device)
        read_parts([self._open(name, shape, stored) for name in names], index, out)
        return out

    def _open(self, name: str, shape: Shape, stored: torch.dtype) -> Stored:
        if (tensor := self._tensors.get(name)) is None:
            raise CheckpointError(f"the checkpoint has no tensor {name}")
        found, wanted = (tensor.dtype, [*tensor.shape]), (DTYPE_NAMES[stored], [*shape])
        if found != wanted:
            raise CheckpointError(
                f"{name} is {found[0]} {found[1]}, but the config needs {wanted[0]} {wanted[1]}"
            )
        return tensor


def axes_of(shape: Shape, index: Index) -> list[range]:
    return [range(n)[index[i]] if i < len(index) else range(n) for i, n in enumerate(shape)]


def _listing(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
