"""What a host hands the model at each step. Caches are in TensorRT-LLM's layouts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class ImageRows:
    """Rows of a batch whose embeddings are given instead of looked up."""

    rows: Tensor  # int64 [n]
    embeddings: Tensor  # [n, hidden]


class Attention(Protocol):
    """A KDA or MLA layer. `attend` takes its projections, a batch and a cache, and gives the input
    of `out_proj`."""

    out_proj: Tensor

    @property
    def attend(self) -> Callable[..., Tensor]: ...


@dataclass(frozen=True)
class Padding:
    """Marks a batch that a host captures for any step of at most its tokens."""

    real_rows: Tensor  # int32 [1]: later rows go to no expert
    attend: Callable[..., Tensor]  # The host runs attention itself, between pieces of its graph.


@dataclass(frozen=True)
class Batch:
    """Context (prefill) requests first, then generation requests, which all have as many tokens:
    one, or a token and the drafts that follow it.

    Host fields may steer Python. A graph replays with new values in the device fields, so
    generation requests are described by those alone.
    """

    input_ids: Tensor  # int32 [tokens], packed in request order
    seq_lens: tuple[int, ...]  # new tokens of each request
    cached_lens: tuple[int, ...]  # tokens already cached, of each context request
    kv_lens: Tensor  # int32 [requests]: cached plus new tokens
    page_table: Tensor  # int32 [requests, max pages], with any row stride
    state_slots: Tensor  # int32 [requests]
    images: ImageRows | None = None
    # KDA states to keep from inside this step, as (context request, its new tokens before the
    # snapshot, slot). A request takes at most two, and no other request of the step has the slot.
    snapshots: tuple[tuple[int, int, int], ...] = ()
    padding: Padding | None = None

    @property
    def real_rows(self) -> Tensor | None:
        return self.padding.real_rows if self.padding else None

    def attend(self, layer: Attention, cache: "KdaCache | MlaCache", *inputs: Tensor) -> Tensor:
        """Every attention over a prompt goes through here, so that a capture can break at it."""
        if self.padding:
            return self.padding.attend(layer, cache, *inputs)
        return layer.attend(*inputs, self, cache)

    @property
    def num_tokens(self) -> int:
        return sum(self.seq_lens)

    @property
    def num_contexts(self) -> int:
        return len(self.cached_lens)

    @property
    def num_ctx_tokens(self) -> int:
        return sum(self.seq_lens[: self.num_contexts])

    @property
    def verifies(self) -> bool:
        """Whether generation requests have drafts."""
        return self.num_contexts < len(self.seq_lens) and self.seq_lens[-1] > 1

    def contexts(self) -> Iterator[tuple[int, slice, int]]:
        """Each context request's index, its rows, and how many of its tokens are cached."""
        start = 0
        for request, cached in enumerate(self.cached_lens):
            yield request, slice(start, start + self.seq_lens[request]), cached
            start += self.seq_lens[request]


@dataclass(frozen=True)
class KdaCache:
    """One KDA layer's pools. A slot is dense, but the stride between slots is arbitrary."""

    conv: Tensor  # [slots, 3 * heads * head_dim, taps - 1]: raw q, k, v inputs, oldest first
    state: Tensor  # float32 [slots, heads, value, key]
    # In a step that verifies drafts, where the model leaves what `kda_commit` replays.
    record: Tensor | None = None  # float32 [generation tokens, 6, heads * head_dim]


@dataclass(frozen=True)
class MlaCache:
    """One MLA layer's view of a pool in which layers may be interleaved.

    Token p of request i is `pages[page_table[i, p // 64] + page_offset, p % 64]`. Where N ranks
    share the cache, row k of a page is row k // N on the rank k % N of those.
    """

    pages: Tensor  # contiguous [pages, 64, kv_rank + rope_dim], which may be E4M3 at a scale of 1
    page_offset: int = 0


Caches = Sequence[KdaCache | MlaCache]  # one entry a layer
