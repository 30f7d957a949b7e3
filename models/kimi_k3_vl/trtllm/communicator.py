"""The model's communicator, from the host's collectives."""

from typing import Any

import torch
from tensorrt_llm._torch.distributed import allgather, reducescatter
from tensorrt_llm._utils import mpi_allgather
from torch import Tensor

from kimi_k3_vl.distributed import peer_memory
from kimi_k3_vl.trtllm.settings import name_of


class HostCommunicator:
    """Routing admits tensor parallelism only, so MPI's ranks are the model's. Collective."""

    def __init__(
        self, model_config: Any, all_reduce: torch.nn.Module, device: torch.device
    ) -> None:
        self._mapping, self._all_reduce = model_config.mapping, all_reduce
        self.rank: int = self._mapping.rank
        self.size: int = self._mapping.tp_size
        strategy = name_of(model_config.allreduce_strategy)
        self.peer_memory = peer_memory.available(device, self.rank, mpi_allgather, strategy)

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._all_reduce(x)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return reducescatter(x, self._mapping, dim=0)[0]

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        everyone = allgather(x[None], self._mapping, dim=0)
        return everyone if out is None else out.copy_(everyone)

    def connect(self, inbox: Tensor) -> list[Tensor]:
        return peer_memory.connect(inbox, self.rank, mpi_allgather)

    def yield_rank(self) -> None:
        """Each rank has a process and a stream to itself."""
