"""KDA over the new tokens of several requests, in chunks, in place on the pools."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.ops.core.launch import multiprocessors, run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require
from kimi_k3_vl.ops.kda.kda_decode import KdaCore, kda_decode, require_slots

_CHUNK, _CHUNK_BYTES, _REQUESTS_AT_ONCE = 16, 20224, 64  # See `csrc/kda/kda_chunk.cuh`.
# A long request's scan is cut into parallel parts. A part must save more than its carries cost.
_MIN_CUT_CHUNKS, _MIN_PART_CHUNKS, _MAX_PARTS = 64, 16, 8
_BLOCKS_A_HEAD = 2  # This is `kBlocks` of `csrc/kda/kda_scan.cu`.
MAX_SNAPSHOTS = 2  # One request takes at most this many in a call.


class Span(NamedTuple):
    """A request's rows. A fresh request ignores whatever its slot holds.

    A snapshot (offset, slot) copies the state and the convolution's window, as they are after
    `offset` of the rows, into another slot. Offsets ascend.
    """

    length: int
    fresh: bool
    snapshots: tuple[tuple[int, int], ...] = ()

    def segments(self) -> list[int]:
        """The number of rows before the first snapshot, between the others, and after the last."""
        bounds = [0, *(offset for offset, _ in self.snapshots), self.length]
        lengths = [stop - start for start, stop in itertools.pairwise(bounds)]
        require(
            len(self.snapshots) <= MAX_SNAPSHOTS and min(lengths) >= 0,
            f"{self} must have at most {MAX_SNAPSHOTS} snapshots, in order and within its rows",
        )
        return lengths

    def chunks(self) -> int:
        return sum(-(-length // _CHUNK) for length in self.segments())


class KdaPrefill(Op):
    """Advances each request's slot by its rows of `projected`. Returns [tokens, heads * dim]."""

    MUTATES = ("cache", "out")
    # The kernels round the operands of five products in a row. The state stays in fp32.
    ULPS, RMS_ULPS = 12, 2
    CELLS = (
        Cell("a real chunk", lengths=[1024], heads=6),
        Cell("ragged, with empty requests", lengths=[17, 0, 1, 2, 16, 0, 0, 3, 131], heads=2),
        Cell("decay held at its bound", lengths=[50, 33], heads=1, bias=50),
        Cell("no decay", lengths=[500, 33], heads=1, bias=-50),
        Cell("more requests than a launch takes", lengths=[2, 1, 3] * 90, heads=1),
        Cell("a scan in many parts", lengths=[5, 2500], heads=6, cuts=[[], [704, 2496]]),
        Cell("parts that hardly decay", lengths=[1100, 1030, 40], heads=2, bias=-50),
        Cell("snapshots at parts' ends", lengths=[1024] * 2, heads=2, cuts=[[0, 256], [768, 1024]]),
        Cell("snapshots at page boundaries", lengths=[300, 200], heads=12, cuts=[[64, 256], [128]]),
        Cell(
            "snapshots anywhere", lengths=[70, 40, 3, 33, 0], heads=2,
            cuts=[[1, 2], [0, 40], [2], [17, 17], [0]],
        ),
    )  # fmt: skip

    def launch(
        self, projected: Tensor, core: KdaCore, cache: KdaCache, slots: Tensor,
        spans: Sequence[Span], out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        width, dim = core.f_b.shape
        device, heads = projected.device, width // dim
        # The scan overwrites this product of f_a and f_b with the heads' outputs.
        out = torch.mm(projected[:, 4 * width : 4 * width + dim], core.f_b.T, out=out)
        jobs = multiprocessors(device) // (heads * _BLOCKS_A_HEAD)
        for requests, rows, table, chunks, carries in _launches(tuple(spans), jobs):
            arguments = (
                projected[rows], *vars(core).values(), cache.conv, cache.state, slots[requests],
                out[rows], table, out.new_empty(chunks, heads, _CHUNK_BYTES, dtype=torch.uint8),
            )  # fmt: skip
            if chunks:
                run_cuda("kda_prepare", device, *arguments)
            carried = out.new_empty(carries, heads, dim * dim, dtype=torch.float32)
            for second in (False, True) if carries else (False,):
                run_cuda("kda_scan", device, *arguments, carried, second)
        if out.numel():
            gate = projected[:, 3 * width : 4 * width]
            run_cuda("kda_gate", device, out, gate, core.norm, core.eps)
        return out

    def reference(
        self, projected: Tensor, core: KdaCore, cache: KdaCache, slots: Tensor,
        spans: Sequence[Span], out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        outputs = []
        parts = projected.split([span.length for span in spans])
        for rows, slot, span in zip(parts, slots[:, None], spans, strict=True):
            if span.fresh:
                cache.conv[slot], cache.state[slot] = 0, 0
            for segment, snapshot in itertools.zip_longest(
                rows.split(span.segments()), span.snapshots
            ):
                if len(segment):
                    outputs.append(_advance(segment, core, cache, slot))
                if snapshot:
                    for pool in cache.conv, cache.state:
                        pool[snapshot[1]] = pool[slot][0]
        heads = torch.cat([projected[:0, : len(core.f_b)], *outputs])
        return core.output_for(projected, out).copy_(heads)

    def is_valid(
        self, projected: Tensor, core: KdaCore, cache: KdaCache, slots: Tensor,
        spans: Sequence[Span], out: Tensor | None = None,
    ) -> None:  # fmt: skip
        kept = slots.new_tensor([slot for span in spans for _, slot in span.snapshots])
        require_slots(cache, written := torch.cat([slots, kept]))
        require(
            len(written.unique()) == len(spans) + len(kept),
            "every request and every snapshot needs a slot of its own",
        )

    def compare(self, got: Tensor, want: Tensor) -> None:
        """As one row. Where q·k cancels, a token's output is small, but its error is not."""
        super().compare(got.flatten()[None], want.flatten()[None])

    def example(
        self, draw: RandomInputs, lengths: list[int], heads: int, bias: float = 0,
        cuts: Sequence[Sequence[int]] = (),
    ) -> dict[str, Any]:  # fmt: skip
        count, wanted = len(lengths), sum(map(len, cuts))
        given = kda_decode.example(draw, count + wanted, heads)
        given["core"].dt_bias.add_(bias)
        spare = iter(
            range(wanted) if draw.device.type == "meta" else given["slots"][count:].tolist()
        )
        spans = (
            Span(length, i % 2 == 1, tuple((offset, next(spare)) for offset in offsets or ()))
            for i, (length, offsets) in enumerate(itertools.zip_longest(lengths, cuts))
        )
        return given | {
            "projected": draw.normal(sum(lengths), given["projected"].shape[1]),
            "slots": given["slots"][:count],
            "spans": tuple(spans),
        }


@functools.lru_cache(maxsize=4)  # Every layer of a step launches the same requests.
def _launches(spans: tuple[Span, ...], jobs: int) -> list[tuple[slice, slice, Tensor, int, int]]:
    """For each launch: its requests, its rows, its table of `Request`s, and its numbers of chunks
    and of carries. The GPU runs `jobs` scans of all heads at once."""
    launches, first_row = [], 0
    for first in range(0, len(spans), _REQUESTS_AT_ONCE):
        requests = slice(first, first + _REQUESTS_AT_ONCE)
        table, rows, chunks, carries = [], 0, 0, 0
        long = sum(span.chunks() >= _MIN_CUT_CHUNKS for span in spans[requests])
        for span in spans[requests]:
            unused = [(0, -1)] * (MAX_SNAPSHOTS - len(span.snapshots))
            offsets, slots = zip(*unused, *span.snapshots, strict=True)
            parts = _parts(span.chunks(), jobs // max(long, 1))
            table.append([rows, chunks, span.fresh, *offsets, span.length, *slots, parts, carries])
            rows += span.length
            chunks += span.chunks()
            carries += max(2 * parts - 3, 0)
        on_host = torch.tensor(table, dtype=torch.int32, device="cpu")
        launches.append((requests, slice(first_row, first_row + rows), on_host, chunks, carries))
        first_row += rows
    return launches


def _parts(chunks: int, jobs: int) -> int:
    """P parts take 2P - 3 jobs and 2 / P of the time, so fewer than three gain nothing."""
    parts = min((jobs + 3) // 2, chunks // _MIN_PART_CHUNKS, _MAX_PARTS)
    return parts if parts >= 3 and chunks >= _MIN_CUT_CHUNKS else 1


def _advance(projected: Tensor, core: KdaCore, cache: KdaCache, slot: Tensor) -> Tensor:
    raw, gate, f_a, b = core.split(projected)
    inputs = torch.cat([cache.conv[slot][0].T, raw])
    q, k, v = core.heads(inputs.unfold(0, core.conv.shape[1], 1))
    # A chunk's decay is split into two factors, each of which must stay within e^±80.
    chunk = max(1, min(_CHUNK, int(80 / -core.decay_bound)))
    gates = core.log_decay(f_a), b.float().sigmoid()
    o, state = _delta_rule(q, k, v, *gates, cache.state[slot][0], chunk)
    cache.conv[slot], cache.state[slot] = inputs[len(raw) :].T[None], state[None]
    return core.output(o, gate)


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """The gated delta rule in chunks. Inputs are [tokens, heads, dim]; `state` is value by key."""
    tokens = len(q)
    q, k, v, log_decay, beta = (  # [chunks, heads, chunk, dim]; a token of zeros changes nothing
        F.pad(x, (0, 0, 0, 0, 0, -tokens % chunk)).unflatten(0, (-1, chunk)).transpose(1, 2)
        for x in (q, k, v, log_decay, beta[..., None])
    )
    total = log_decay.cumsum(2)
    middle, end = total[:, :, chunk // 2, None], total[:, :, -1:]
    later, earlier = (total - middle).exp(), (k * (middle - total).exp()).mT
    overlap = (beta * k * later) @ earlier
    right = beta * torch.cat([v, k * total.exp()], -1)
    solved = torch.linalg.solve_triangular(overlap.tril(-1), right, upper=False, unitriangular=True)
    fresh_values, state_keys = solved.chunk(2, -1)
    attention, state_queries = ((q * later) @ earlier).tril(), q * total.exp()
    end_keys, end_decay = k * (end - total).exp(), end.exp()
    outputs = []
    for i in range(len(q)):
        innovation = fresh_values[i] - state_keys[i] @ state.mT
        outputs.append(torch.baddbmm(attention[i] @ innovation, state_queries[i], state.mT))
        state = torch.baddbmm(state * end_decay[i], innovation.mT, end_keys[i])
    return torch.cat(outputs, 1).transpose(0, 1)[:tokens], state


kda_prefill = KdaPrefill()
