"""What code allocates on the meta device, where real sizes cost nothing."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META = torch.device("meta")


class Allocations(TorchDispatchMode):
    """`live` and `peak` count the bytes of the storages that are made inside the block."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self._seen.update(_storages((args, kwargs)))
        result = function(*args, **kwargs or {})
        for storage in _storages(result):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(values):
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return [x.untyped_storage() for x in tensors if x.is_meta]
