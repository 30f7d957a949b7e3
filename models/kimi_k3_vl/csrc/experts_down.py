"""The experts' down matrices.

Each warp streams items through a ring of its own. An item is 32 rows of one group's expert by up
to 192 columns. The plan is complete once `experts_up` runs, so the rings fill while it does.

With `peers`, for a step of up to 8 tokens, a block owns 32 rows, sums them over all groups and
pushes them. Without, warps take whole tiles in turn, and write a row of output for each pair.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, Uint8, cute

from kimi_k3_vl.csrc import dsl_mxfp4 as mxfp4
from kimi_k3_vl.csrc import dsl_ptx as ptx

WARPS, STAGES, ROWS = 16, 2, 32
_PITCH = 4 * (ROWS + 4)  # of a token's partial sums, padded against bank conflicts


@dataclass
class Program:
    latent: int
    width: int
    peers: int
    pdl: int

    def __post_init__(self) -> None:
        self.units, self.tiles = self.width // 32, self.latent // ROWS
        self.each = max(n for n in range(1, 7) if self.units % n == 0)
        self.pieces = self.units // self.each
        self.item_bytes = self.each * mxfp4.UNIT_BYTES
        self.ring_bytes = max(
            STAGES * self.item_bytes, 8 * _PITCH
        )  # Its sums replace a warp's ring.
        self.staged = WARPS * self.ring_bytes  # bfloat16 [tokens, rows]
        self.barriers = self.staged + 8 * ROWS * 2

    def arguments(self) -> list[Any]:
        return [
            ptx.fake(BFloat16, None, 8, self.width, dense=3),
            ptx.fake(Int32, None),
            ptx.fake(Int32, None, 8, dense=2),
            ptx.fake(Uint8, None, self.tiles, self.units, mxfp4.UNIT_BYTES, dense=4),
            ptx.fake(BFloat16, None, self.latent),
            ptx.fake(Int64, self.peers) if self.peers else None,
            Int32(0),
        ]

    @cute.jit
    def __call__(
        self, hidden: Any, experts: Any, pairs: Any, down: Any, out: Any, offsets: Any,
        count: Int32, stream: Any,
    ) -> None:  # fmt: skip
        """`count` is of the tokens with `peers`, and of the blocks without."""
        blocks = self.tiles if cutlass.const_expr(self.peers) else count
        ptx.launch(
            self.experts_down(hidden, experts, pairs, down, out, offsets, count), blocks, 32 * WARPS,
            self.barriers + 8 * WARPS * STAGES, self.pdl, stream, min_blocks_per_mp=2,
        )  # fmt: skip

    @cute.kernel
    def experts_down(
        self, hidden: Any, experts: Any, pairs: Any, down: Any, out: Any, offsets: Any, count: Int32
    ) -> None:
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        lane, warp = thread % 32, cute.arch.make_warp_uniform(thread // 32)
        base = ptx.shared_base()
        ring, barriers = base + warp * self.ring_bytes, base + self.barriers + 8 * STAGES * warp
        ptx.barrier_init(barriers + 8 * lane, lane < STAGES)
        cute.arch.sync_warp()
        groups = ptx.load(ptx.address(experts, 0), 1)[0]
        items = self.count_items(groups, warp, block, count)
        first = self.locate(lane, warp, block, count)
        filling = (lane < STAGES) & (lane < items)
        self.copy(ring, barriers, lane, self.source(down, experts, first, filling), filling)
        upcoming = self.pair(pairs, self.locate(Int32(0), warp, block, count), lane, items > 0)
        peers = ptx.peer_offsets(offsets, self.peers, WARPS, warp)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        sums = ptx.zeros(8)
        for n in cutlass.range(items, unroll=1):
            pair, item = upcoming, self.locate(n, warp, block, count)
            inputs = self.load_inputs(hidden, item, lane, pair >= 0)
            upcoming = self.pair(pairs, self.locate(n + 1, warp, block, count), lane, n + 1 < items)
            refill = (lane == 0) & (n + STAGES < items)
            source = self.source(down, experts, self.locate(n + STAGES, warp, block, count), refill)
            ptx.barrier_wait(barriers + 8 * (n % STAGES), n // STAGES)
            sums = self.multiply(ring + n % STAGES * self.item_bytes, lane, inputs, sums)
            cute.arch.sync_warp()
            self.copy(ring, barriers, n, source, refill)
            if cutlass.const_expr(not self.peers):  # noqa: SIM102 - one is decided when compiling
                if item[2] == self.pieces - 1:
                    self.store_pairs(out, item[1], pair, lane, sums)
                    sums = ptx.zeros(8)

        if cutlass.const_expr(self.peers):
            self.reduce(base, ring, thread, sums)
            token, row = lane // 4, block * ROWS + 8 * (lane % 4)
            place = ptx.address(out, token, row)
            ptx.push(
                base + self.staged + 16 * lane, place, peers, self.peers, WARPS, warp, token < count
            )

    def count_items(self, groups: Int32, warp: Int32, block: Int32, blocks: Int32) -> Int32:
        if self.peers:
            return (groups * self.pieces - warp + WARPS - 1) // WARPS
        warps = blocks * WARPS
        return (groups * self.tiles - (block * WARPS + warp) + warps - 1) // warps * self.pieces

    def locate(
        self, n: Int32, warp: Int32, block: Int32, blocks: Int32
    ) -> tuple[Int32, Int32, Int32]:
        """The group, the tile, and the piece of the tile's columns that are this warp's item n."""
        if self.peers:
            group, piece = ptx.divide(n * WARPS + warp, self.pieces)
            return group, block, piece
        turn, piece = ptx.divide(n, self.pieces)
        group, tile = ptx.divide((turn * blocks + block) * WARPS + warp, self.tiles)
        return group, tile, piece

    def pair(self, pairs: Any, item: tuple[Int32, ...], lane: Int32, when: Any) -> Int32:
        return ptx.load(ptx.address(pairs, item[0], lane // 4), 1, when=when)[0]

    def source(self, down: Any, experts: Any, item: tuple[Int32, ...], when: Any) -> Int64:
        group, tile, piece = item
        (expert,) = ptx.load(ptx.address(experts, 1 + group), 1, when=when)
        return ptx.address(down, expert, tile, piece * self.each)

    def copy(self, ring: Int32, barriers: Int32, n: Int32, source: Int64, when: Any) -> None:
        barrier = barriers + 8 * (n % STAGES)
        ptx.barrier_expect(barrier, self.item_bytes, when)
        ptx.copy_weights(
            ring + n % STAGES * self.item_bytes, source, self.item_bytes, barrier, when
        )

    def load_inputs(
        self, hidden: Any, item: tuple[Int32, ...], lane: Int32, live: Any
    ) -> list[Any]:
        source = ptx.address(hidden, item[0], lane // 4, 32 * self.each * item[2] + 8 * (lane % 4))
        return [ptx.load(source + 64 * i, 4, when=live) for i in range(self.each)]

    def multiply(
        self, stage: Int32, lane: Int32, inputs: list[Any], sums: list[Float32]
    ) -> list[Float32]:
        halves = [sums[:4], sums[4:]]
        for i, x in enumerate(inputs):
            halves = mxfp4.multiply_unit(stage + i * mxfp4.UNIT_BYTES, lane, [x, x], halves)
        return halves[0] + halves[1]

    def store_pairs(
        self, out: Any, tile: Int32, pair: Int32, lane: Int32, sums: list[Float32]
    ) -> None:
        for column in range(2):
            owner = cute.arch.shuffle_sync(pair, 8 * (lane % 4) + 4 * column)
            place = ptx.address(out, owner, tile * ROWS + lane // 4)
            for i in range(4):
                ptx.store_bf16(place + 16 * i, sums[2 * i + column] * mxfp4.POSTSCALE, owner >= 0)

    def reduce(self, base: Int32, ring: Int32, thread: Int32, sums: list[Float32]) -> None:
        """Adds up the warps' sums in a fixed order, into `staged`."""
        lane = thread % 32
        for i, value in enumerate(sums):
            ptx.store(
                ring + (2 * (lane % 4) + i % 2) * _PITCH + 4 * (i // 2 * 8 + lane // 4), [value]
            )
        cute.arch.sync_threads()
        place, busy = base + thread // ROWS * _PITCH + 4 * lane, thread < 8 * ROWS
        parts = [
            ptx.load(place + warp * self.ring_bytes, 1, Float32, busy)[0] for warp in range(WARPS)
        ]
        ptx.store_bf16(
            base + self.staged + 2 * thread, sum(parts[1:], parts[0]) * mxfp4.POSTSCALE, busy
        )
        cute.arch.sync_threads()
