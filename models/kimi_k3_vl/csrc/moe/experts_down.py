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

from kimi_k3_vl.csrc.dsl import mxfp4, ptx

ROWS = 32
_RELEASE_ITEMS = 8
_PITCH = 4 * (ROWS + 4)  # of a token's partial sums, padded against bank conflicts


@dataclass
class Program:
    latent: int
    width: int
    peers: int
    exclusive_sm: int  # takes a whole SM; otherwise it shares one with `experts_up`
    pdl: int

    def __post_init__(self) -> None:
        self.warps, self.stages, self.unroll = (16, 4, 1) if self.exclusive_sm else (8, 3, 3)
        self.units, self.tiles = self.width // 32, self.latent // ROWS
        self.each = max(n for n in range(1, 7) if self.units % n == 0)
        self.pieces = self.units // self.each
        self.item_bytes = self.each * mxfp4.UNIT_BYTES
        # A warp's sums replace its ring.
        self.ring_bytes = max(self.stages * self.item_bytes, 8 * _PITCH)
        self.staged = self.warps * self.ring_bytes  # bfloat16 [tokens, rows]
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
            self.experts_down(hidden, experts, pairs, down, out, offsets, count), blocks,
            32 * self.warps, self.barriers + 8 * self.warps * self.stages, self.pdl, stream,
            min_blocks_per_mp=1 if cutlass.const_expr(self.exclusive_sm) else 2,
        )  # fmt: skip

    @cute.kernel
    def experts_down(
        self, hidden: Any, experts: Any, pairs: Any, down: Any, out: Any, offsets: Any, count: Int32
    ) -> None:
        (lane, warp), base, block = ptx.lane_and_warp(), ptx.shared_base(), cute.arch.block_idx()[0]
        ring = base + warp * self.ring_bytes
        barriers = base + self.barriers + 8 * self.stages * warp
        ptx.init_barriers(base + self.barriers, self.warps * self.stages, 32 * self.warps)
        items = self.count_items(ptx.load(ptx.address(experts, 0), 1)[0], warp, block, count)
        filling = (lane < self.stages) & (lane < items)
        opening = self.source(down, experts, self.locate(lane, warp, block, count), filling)
        # A long run is bound by its arithmetic, so its bytes cost less after the wait.
        late = 1 + self.stages * (Int32(items <= self.stages) | int(self.exclusive_sm))
        self.copy(ring, barriers, lane, opening, filling & (lane < late))
        # Loads run ahead of the item in hand: its successor's inputs, and the pairs of the next.
        item, successor = self.locate(0, warp, block, count), self.locate(1, warp, block, count)
        pair = self.pair(pairs, item, lane, items > 0)
        next_pair = self.pair(pairs, successor, lane, items > 1)
        peers = ptx.peer_offsets(offsets, self.peers, self.warps, warp)
        cute.arch.griddepcontrol_wait()
        self.copy(ring, barriers, lane, opening, filling & (lane >= late))
        ptx.pdl_launch_dependents((warp == 0) & (items == 0))

        sums, inputs = ptx.zeros(8), self.load_inputs(hidden, item, lane, (pair >= 0) & (items > 0))
        for n in cutlass.range(items, unroll=self.unroll):
            # Later launches' weights would compete with this one's last copies.
            ptx.pdl_launch_dependents((warp == 0) & (n == cutlass.max(items - _RELEASE_ITEMS, 0)))
            next_inputs = self.load_inputs(
                hidden, successor, lane, (next_pair >= 0) & (n + 1 < items)
            )
            third = self.locate(n + 2, warp, block, count)
            third_pair = self.pair(pairs, third, lane, n + 2 < items)
            refill = (lane == 0) & (n + self.stages < items)
            later = self.locate(n + self.stages, warp, block, count)
            source = self.source(down, experts, later, refill)
            turn, slot = ptx.divide(n, self.stages)
            ptx.barrier_wait(barriers + 8 * slot, turn)
            sums = self.multiply(ring + slot * self.item_bytes, lane, inputs, sums)
            ptx.fence_refill()
            cute.arch.sync_warp()
            self.copy(ring, barriers, slot, source, refill)
            if cutlass.const_expr(not self.peers):  # noqa: SIM102 - one is decided when compiling
                if item[2] == self.pieces - 1:
                    self.store_pairs(out, item[1], pair, lane, sums)
                    sums = ptx.zeros(8)
            item, pair, inputs = successor, next_pair, next_inputs
            successor, next_pair = third, third_pair

        if cutlass.const_expr(self.peers):
            self.reduce(base, ring, 32 * warp + lane, sums)
            token, row = (lane >> 2), block * ROWS + 8 * (lane & 3)
            place = ptx.address(out, token, row)
            ptx.push(
                base + self.staged + 16 * lane,
                place,
                peers,
                self.peers,
                self.warps,
                warp,
                token < count,
            )

    def count_items(self, groups: Int32, warp: Int32, block: Int32, blocks: Int32) -> Int32:
        if self.peers:
            return (groups * self.pieces - warp + self.warps - 1) // self.warps
        warps = blocks * self.warps
        return (
            (groups * self.tiles - (block * self.warps + warp) + warps - 1) // warps * self.pieces
        )

    def locate(
        self, n: Int32, warp: Int32, block: Int32, blocks: Int32
    ) -> tuple[Int32, Int32, Int32]:
        """The group, the tile, and the piece of the tile's columns that are this warp's item n."""
        if self.peers:
            group, piece = ptx.divide(n * self.warps + warp, self.pieces)
            return group, block, piece
        turn, piece = ptx.divide(Int32(n), self.pieces)
        group, tile = ptx.divide((turn * blocks + block) * self.warps + warp, self.tiles)
        return group, tile, piece

    def pair(self, pairs: Any, item: tuple[Int32, ...], lane: Int32, when: Any) -> Int32:
        return ptx.load(ptx.address(pairs, item[0], (lane >> 2)), 1, when=when)[0]

    def source(self, down: Any, experts: Any, item: tuple[Int32, ...], when: Any) -> Int64:
        group, tile, piece = item
        (expert,) = ptx.load(ptx.address(experts, 1 + group), 1, when=when)
        return ptx.address(down, expert, tile, piece * self.each)

    def copy(self, ring: Int32, barriers: Int32, slot: Int32, source: Int64, when: Any) -> None:
        ptx.barrier_expect(barriers + 8 * slot, self.item_bytes, when)
        ptx.copy_weights(
            ring + slot * self.item_bytes, source, self.item_bytes, barriers + 8 * slot, when
        )

    def load_inputs(
        self, hidden: Any, item: tuple[Int32, ...], lane: Int32, live: Any
    ) -> list[Int32]:
        source = ptx.address(hidden, item[0], lane >> 2, 32 * self.each * item[2] + 8 * (lane & 3))
        return [word for i in range(self.each) for word in ptx.load(source + 64 * i, 4, when=live)]

    def multiply(
        self, stage: Int32, lane: Int32, inputs: list[Int32], sums: list[Float32]
    ) -> list[Float32]:
        for i in range(self.each):
            upper, lower = mxfp4.load_unit(stage + i * mxfp4.UNIT_BYTES, lane)
            x = inputs[4 * i : 4 * i + 4]
            sums = mxfp4.multiply(upper, x, sums[:4]) + mxfp4.multiply(lower, x, sums[4:])
        return sums

    def store_pairs(
        self, out: Any, tile: Int32, pair: Int32, lane: Int32, sums: list[Float32]
    ) -> None:
        for column in range(2):
            owner = cute.arch.shuffle_sync(pair, 8 * (lane & 3) + 4 * column)
            place = ptx.address(out, owner, tile * ROWS + (lane >> 2))
            for i in range(4):
                ptx.store_bf16(place + 16 * i, sums[2 * i + column] * mxfp4.POSTSCALE, owner >= 0)

    def reduce(self, base: Int32, ring: Int32, thread: Int32, sums: list[Float32]) -> None:
        """Adds up the warps' sums in a fixed order, into `staged`."""
        lane = thread & 31
        for i, value in enumerate(sums):
            ptx.store(
                ring + (2 * (lane & 3) + i % 2) * _PITCH + 4 * (i // 2 * 8 + (lane >> 2)), [value]
            )
        cute.arch.sync_threads()
        place, busy = base + (thread >> 5) * _PITCH + 4 * lane, thread < 8 * ROWS
        parts = [
            ptx.load(place + warp * self.ring_bytes, 1, Float32, busy)[0]
            for warp in range(self.warps)
        ]
        ptx.store_bf16(
            base + self.staged + 2 * thread, sum(parts[1:], parts[0]) * mxfp4.POSTSCALE, busy
        )
        cute.arch.sync_threads()
