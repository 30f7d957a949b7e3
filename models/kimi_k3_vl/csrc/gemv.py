"""A bf16 matrix times up to 8 tokens a block.

A block owns `tiles * height` rows. Bulk copies stream them through a ring of stages, each one tile
by up to 1,024 columns, and fill the ring before the input is ready. The 8 warps split the columns
and keep their part of the input in registers.

A lane's 16 bytes of one row serve as the whole A operand: an mma takes them as two rows, and each
of two mmas pairs one of those with the matching half of the lane's 16 bytes of input.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, cute

from kimi_k3_vl.csrc import dsl_ptx as ptx

WARPS, TOKENS = 8, 8
THREADS = 32 * WARPS
_RESIDENT_STEPS = 8  # A step of the input takes 16 registers.


@dataclass
class Program:
    heads: int
    rows: int  # of each head
    k: int
    tiles: int
    height: int
    ring_bytes: int
    fp32: int
    pushed: int
    peers: int
    prefetches: int
    pdl: int

    def __post_init__(self) -> None:
        self.own = self.tiles * self.height
        if self.k % 8 or self.pushed % 8 or (self.heads > 1 and self.rows % self.own):
            raise ValueError(f"no GEMV for {self}: rows must split into whole 16-byte vectors")
        self.span = min(self.k, 1024)
        self.steps = -(-self.k // self.span)
        self.pitch = -(-(2 * self.span - 64) // 128) * 128 + 64  # no bank conflicts
        self.stage_bytes = self.height * self.pitch
        self.total = self.tiles * self.steps
        self.stages = max(1, min(self.total, self.ring_bytes // self.stage_bytes))
        self.item = 4 if self.fp32 else 2
        self.partials = self.stages * self.stage_bytes  # float32 [warps, tokens, own]
        self.staged = self.partials + 4 * WARPS * TOKENS * self.own  # [tokens, own]
        self.barriers = self.staged + TOKENS * self.own * self.item

    def arguments(self) -> list[Any]:
        dtype, kept = Float32 if self.fp32 else BFloat16, self.heads * self.rows - self.pushed
        return [
            ptx.fake(BFloat16, None, self.heads, self.k),
            ptx.fake(BFloat16, self.heads, self.rows, self.k, dense=3),
            ptx.fake(dtype, None, kept) if kept else None,
            ptx.fake(dtype, None, self.pushed) if self.peers else None,
            ptx.fake(Int64, self.peers) if self.peers else None,
            ptx.fake(BFloat16, None) if self.prefetches else None,
        ]

    @cute.jit
    def __call__(
        self, x: Any, weight: Any, out: Any, outbox: Any, offsets: Any, prefetch: Any, stream: Any
    ) -> None:
        blocks = -(-self.heads * self.rows // self.own) * ((x.shape[0] + TOKENS - 1) // TOKENS)
        kernel = self.gemv(x, weight, out, outbox, offsets, prefetch)
        ptx.launch(kernel, blocks, THREADS, self.barriers + 8 * self.stages, self.pdl, stream)

    @cute.kernel
    def gemv(self, x: Any, weight: Any, out: Any, outbox: Any, offsets: Any, prefetch: Any) -> None:
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        lane, warp = thread % 32, cute.arch.make_warp_uniform(thread // 32)
        row_blocks = -(-self.heads * self.rows // self.own)
        first_row, first_token = block % row_blocks * self.own, block // row_blocks * TOKENS
        tokens = cutlass.min(x.shape[0] - first_token, TOKENS)
        base = ptx.shared_base()

        for first in cutlass.range_constexpr(0, self.stages, THREADS):
            ptx.barrier_init(
                base + self.barriers + 8 * (first + thread), first + thread < self.stages
            )
        cute.arch.sync_threads()
        for stage in range(warp, self.stages, WARPS):
            self.fetch(base, weight, first_row, stage, lane, True)
        if cutlass.const_expr(self.prefetches):
            self.prefetch(prefetch, block, thread, row_blocks)
        peers = ptx.peer_offsets(offsets, self.peers, WARPS, warp)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        column = 32 * warp + 8 * (lane % 4)
        source = ptx.address(x, first_token + lane // 4, first_row // self.rows, column)
        inputs = self.resident_inputs(source, column, lane // 4 < tokens)
        for tile in cutlass.range(self.tiles, unroll=1):
            low, high = self.multiply_tile(
                base, weight, first_row, tile, thread, column, source, inputs, lane // 4 < tokens
            )
            row = tile * self.height + lane // 4
            place = base + self.partials + 4 * ((warp * TOKENS + 2 * (lane % 4)) * self.own + row)
            ptx.store(place, [low], lane // 4 < self.height)
            ptx.store(place + 4 * self.own, [high], lane // 4 < self.height)
        cute.arch.sync_threads()

        for index in range(thread, tokens * self.own, THREADS):
            self.finish(base, out, index, first_row, first_token)
        if cutlass.const_expr(self.peers):
            cute.arch.sync_threads()
            per_vector = 16 // self.item
            for index in range(lane * per_vector, tokens * self.own, 32 * per_vector):
                target = first_row + index % self.own
                ptx.push(
                    base + self.staged + index * self.item,
                    ptx.address(outbox, first_token + index // self.own, target),
                    peers, self.peers, WARPS, warp, target < self.pushed,
                )  # fmt: skip

    def fetch(
        self, base: Int32, weight: Any, first_row: Int32, stage: Any, lane: Int32, when: Any
    ) -> None:
        """One warp starts the copies of a stage. Rows past the matrix repeat its last."""
        tile, step, slot = stage // self.steps, stage % self.steps, stage % self.stages
        row = cutlass.min(first_row + tile * self.height + lane, self.heads * self.rows - 1)
        source = ptx.address(weight) + (Int64(row) * self.k + step * self.span) * 2
        size = 2 * cutlass.min(self.span, self.k - step * self.span)
        barrier, place = base + self.barriers + 8 * slot, base + slot * self.stage_bytes
        ptx.barrier_expect(barrier, size * self.height, (lane == 0) & when)
        ptx.copy_weights(
            place + lane * self.pitch, source, size, barrier, (lane < self.height) & when
        )

    def prefetch(self, weights: Any, block: Int32, thread: Int32, blocks: int) -> None:
        pieces, size = blocks * 32, weights.shape[0] // 8 * 16
        each = (size + 128 * pieces - 1) // (128 * pieces) * 128
        start = (thread * blocks + block) * each
        length = cutlass.min(each, size - start)
        ptx.prefetch_l2(ptx.address(weights) + start, length, (thread < 32) & (length > 0))

    def chunks(self, step: int, column: Int32) -> list[tuple[int, Any]]:
        """This lane's vectors of a step: their offsets from `column`, and whether they exist."""
        width = min(self.span, self.k - step * self.span)
        return [
            (start, True if start + 32 * WARPS <= width else column + start < width)
            for start in range(0, width, 32 * WARPS)
        ]

    def load_inputs(self, step: int, source: Int64, column: Int32, live: Any) -> list[Any]:
        return [
            ptx.load(source + 2 * (step * self.span + start), 4, when=live & exists)
            for start, exists in self.chunks(step, column)
        ]

    def resident_inputs(self, source: Int64, column: Int32, live: Any) -> list[Any]:
        steps = self.steps if self.steps <= _RESIDENT_STEPS else 0
        return [self.load_inputs(step, source, column, live) for step in range(steps)]

    def multiply_tile(
        self, base: Int32, weight: Any, first_row: Int32, tile: Int32, thread: Int32, column: Int32,
        source: Int64, inputs: list[Any], live: Any,
    ) -> tuple[Float32, Float32]:  # fmt: skip
        """This warp's part of the sums of lane row g for tokens 2t and 2t + 1."""
        row, sums = cutlass.min(thread % 32 // 4, self.height - 1), [ptx.zeros(4) for _ in range(4)]
        for step in range(self.steps):
            stage = tile * self.steps + step
            vectors = inputs[step] if inputs else self.load_inputs(step, source, column, live)
            ptx.barrier_wait(base + self.barriers + 8 * (stage % self.stages), stage // self.stages)
            place = base + stage % self.stages * self.stage_bytes + row * self.pitch + 2 * column
            for i, (start, exists) in enumerate(self.chunks(step, column)):
                weights = ptx.load(place + 2 * start, 4, when=exists)
                for half in range(2):
                    chain = i % 2 * 2 + half
                    sums[chain] = ptx.mma(weights, vectors[i][half::2], sums[chain])
            if self.total > self.stages:
                cute.arch.sync_threads()
                wanted = (stage + self.stages < self.total) & (thread // 32 == step % WARPS)
                self.fetch(base, weight, first_row, stage + self.stages, thread % 32, wanted)
        low, high = (
            (sums[0][i] + sums[2][i]) + (sums[1][2 + i] + sums[3][2 + i]) for i in range(2)
        )
        return low, high

    def finish(
        self, base: Int32, out: Any, index: Int32, first_row: Int32, first_token: Int32
    ) -> None:
        """Adds up the warps' parts of one output, and stages it or stores it."""
        parts = [
            ptx.load(base + self.partials + 4 * (warp * TOKENS * self.own + index), 1, Float32)[0]
            for warp in range(WARPS)
        ]
        total, row = sum(parts[1:], parts[0]), first_row + index % self.own
        places = [(base + self.staged + index * self.item, True)] if self.peers else []
        if out is not None:
            place = ptx.address(out, first_token + index // self.own, row - self.pushed)
            places.append((place, (row >= self.pushed) & (row < self.heads * self.rows)))
        for place, when in places:
            if self.fp32:
                ptx.store(place, [total], when)
            else:
                ptx.store_bf16(place, total, when)
