"""The experts' down matrices.

Each warp streams items through a ring of its own, which is a pipeline of stages in shared memory.
An item is 32 rows of one group's expert by up to 192 columns. The plan is complete once
`experts_up` runs, so the rings fill while it does.

With `peers`, the push is fused: a block owns 32 rows, sums them for each token over all groups, and
pushes them. Without, warps take whole tiles in turn, and write a row of output for each pair. A
block's tiles are then consecutive, so that its warps find a group's inputs in L1.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, Uint8, cute

from kimi_k3_vl.csrc.dsl import mxfp4, ptx

ROWS = 32  # A unit of the down matrix has this many.
_MAX_UNITS = 6  # An item's inputs take 4 registers a unit, and up to three items' inputs are live.
_RELEASE_ITEMS = 8  # The next launch may start when a warp has this many items left.
_TOKEN_BYTES = 4 * ROWS  # A warp has this many bytes of fp32 totals for each token.
# An SM has 227 KiB, of which `experts_up` leaves 106. The key is `exclusive_sm`.
_WARPS_BYTES = {False: 102 << 10, True: 224 << 10}


@dataclass
class Program:
    latent: int
    width: int
    peers: int
    token_tiles: int  # With `peers`, the step has at most 8 times this many tokens.
    top_k: int
    exclusive_sm: int  # It takes a whole SM. Otherwise it shares one with `experts_up`.
    pdl: int

    def __post_init__(self) -> None:
        self.warps, deepest = (16, 4) if self.exclusive_sm else (8, 3)
        # Inputs are loaded `ahead` items early. With the fused push each item has other inputs,
        # which queue behind the weights. Unrolling lets their registers rotate without moves.
        self.ahead = 2 if self.peers and self.exclusive_sm else 1
        self.unroll = 3 if self.peers or not self.exclusive_sm else 1
        # A tile of 32 rows has a unit for each 32 columns. It is cut into `pieces` equal items.
        self.units, self.tiles = self.width // 32, self.latent // ROWS
        self.each = max(n for n in range(1, _MAX_UNITS + 1) if self.units % n == 0)
        self.pieces = self.units // self.each
        self.item_bytes = self.each * mxfp4.UNIT_BYTES
        # A warp's totals follow its ring. Those of one token tile stay in registers, and replace
        # the ring at the end.
        tokens = 8 * self.token_tiles
        beside = tokens * _TOKEN_BYTES if self.token_tiles > 1 else 0
        room = _WARPS_BYTES[bool(self.exclusive_sm)] // self.warps - beside
        self.stages = min(deepest, room // self.item_bytes)
        self.totals = self.stages * self.item_bytes if beside else 0
        self.warp_bytes = max(self.stages * self.item_bytes, self.totals + tokens * _TOKEN_BYTES)
        # After the warps' parts come the bf16 [tokens, rows] to push, and each stage's mbarrier.
        self.staged = self.warps * self.warp_bytes
        self.barriers = self.staged + tokens * ROWS * 2

    def arguments(self) -> list[Any]:
        return [
            ptx.fake(BFloat16, None, 8, self.width, dense=3),
            ptx.fake(Int32, None),
            ptx.fake(Int32, None, 8, dense=2),
            ptx.fake(Uint8, None, self.tiles, self.units, mxfp4.UNIT_BYTES, dense=4),
            ptx.fake(BFloat16, None, None if self.peers else self.latent),
            ptx.fake(Int64, self.peers) if self.peers else None,
            Int32(0),
            Int32(0),
        ]

    @cute.jit
    def __call__(
        self, hidden: Any, experts: Any, pairs: Any, down: Any, out: Any, offsets: Any,
        count: Int32, share: Int32, stream: Any,
    ) -> None:  # fmt: skip
        """`count` counts the tokens with `peers`, and the blocks without. A scatter sends `share`
        rows to each peer, of which those past the latent are zeros. For a broadcast it is 0."""
        blocks = count
        if cutlass.const_expr(self.peers):
            blocks = (cutlass.max(share * self.peers, self.latent) + ROWS - 1) // ROWS
        ptx.launch(
            self.experts_down(hidden, experts, pairs, down, out, offsets, count, share), blocks,
            32 * self.warps, self.barriers + 8 * self.warps * self.stages, self.pdl, stream,
            min_blocks_per_mp=1 if cutlass.const_expr(self.exclusive_sm) else 2,
        )  # fmt: skip

    @cute.kernel
    def experts_down(
        self, hidden: Any, experts: Any, pairs: Any, down: Any, out: Any, offsets: Any,
        count: Int32, share: Int32,
    ) -> None:  # fmt: skip
        (lane, warp), base, block = ptx.lane_and_warp(), ptx.shared_base(), cute.arch.block_idx()[0]
        ring = base + warp * self.warp_bytes
        barriers = base + self.barriers + 8 * self.stages * warp
        ptx.init_barriers(base + self.barriers, self.warps * self.stages, 32 * self.warps)
        groups = ptx.load(ptx.address(experts, 0), 1)[0]
        first, items = self.own_items(groups, warp, block, count)
        filling = (lane < self.stages) & (lane < items)
        opening = self.source(down, experts, self.locate(lane, warp, first), filling)
        # A long run is bound by its arithmetic, so its bytes cost less after the wait.
        late = 1 + self.stages * (Int32(items <= self.stages) | int(self.exclusive_sm))
        self.copy(ring, barriers, lane, opening, filling & (lane < late))
        # The loop is software-pipelined: an item's pairs are loaded one item before its inputs.
        places = [self.locate(i, warp, first) for i in range(self.ahead + 1)]
        owners = [self.pair(pairs, places[i], lane, items > i) for i in range(self.ahead + 1)]
        peers = ptx.peer_offsets(offsets, self.peers, self.warps, warp)
        if cutlass.const_expr(self.token_tiles > 1):
            self.clear_totals(ring, lane)
        cute.arch.griddepcontrol_wait()
        self.copy(ring, barriers, lane, opening, filling & (lane >= late))
        ptx.pdl_launch_dependents((warp == 0) & (items == 0))

        sums = ptx.zeros(8)
        inputs = [
            self.load_inputs(hidden, places[i], lane, (owners[i] >= 0) & (items > i))
            for i in range(self.ahead)
        ]
        for n in cutlass.range(items, unroll=self.unroll):
            # Later launches' weights would compete with this one's last copies.
            ptx.pdl_launch_dependents((warp == 0) & (n == cutlass.max(items - _RELEASE_ITEMS, 0)))
            live = (owners[-1] >= 0) & (n + self.ahead < items)
            new_inputs = self.load_inputs(hidden, places[-1], lane, live)
            new_place = self.locate(n + self.ahead + 1, warp, first)
            new_owner = self.pair(pairs, new_place, lane, n + self.ahead + 1 < items)
            item, pair = places[0], owners[0]
            refill = (lane == 0) & (n + self.stages < items)
            later = self.locate(n + self.stages, warp, first)
            source = self.source(down, experts, later, refill)
            turn, slot = ptx.divide(n, self.stages)
            ptx.barrier_wait(barriers + 8 * slot, turn)
            sums = self.multiply(ring + slot * self.item_bytes, lane, inputs[0], sums)
            refill = refill & ptx.computed(sums[0])
            cute.arch.sync_warp()
            self.copy(ring, barriers, slot, source, refill)
            if cutlass.const_expr(self.token_tiles > 1):
                self.add_to_totals(ring, sums, pair, lane)
                sums = ptx.zeros(8)
            if cutlass.const_expr(not self.peers):  # noqa: SIM102 - one is decided when compiling
                if item[2] == self.pieces - 1:
                    self.store_pairs(out, item[1], pair, lane, sums)
                    sums = ptx.zeros(8)
            places, owners = [*places[1:], new_place], [*owners[1:], new_owner]
            inputs = [*inputs[1:], new_inputs]

        if cutlass.const_expr(self.peers):
            if cutlass.const_expr(self.token_tiles == 1):
                self.store_totals(ring, sums, lane)
            self.reduce(base, 32 * warp + lane)
            self.push(base, out, peers, count, share, block * ROWS + 8 * (lane & 3), lane, warp)

    def own_items(
        self, groups: Int32, warp: Int32, block: Int32, blocks: Int32
    ) -> tuple[Int32, Int32]:
        """The block's first tile, and the number of this warp's items."""
        if self.peers:
            items = (groups * self.pieces - warp + self.warps - 1) // self.warps
            return block, ptx.choose(block < self.tiles, items, 0)
        first, tiles = ptx.own_run(groups * self.tiles, block, blocks)
        return first, (tiles - warp + self.warps - 1) // self.warps * self.pieces

    def locate(self, n: Int32, warp: Int32, first: Int32) -> tuple[Int32, Int32, Int32]:
        """The group, the tile, and the piece of the tile's columns that are this warp's item n."""
        if self.peers:
            group, piece = ptx.divide(n * self.warps + warp, self.pieces)
            return group, first, piece
        turn, piece = ptx.divide(Int32(n), self.pieces)
        group, tile = ptx.divide(first + turn * self.warps + warp, self.tiles)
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

    def totals_of(self, ring: Int32, token: Int32, group: Int32) -> Int32:
        """The place of rows `group`, `group` + 8 and so on, swizzled against bank conflicts."""
        return ring + self.totals + _TOKEN_BYTES * token + 16 * (group ^ (token & 6))

    def store_totals(self, ring: Int32, sums: list[Float32], lane: Int32) -> None:
        """With one token tile, a pair's column is its token."""
        for column in range(2):
            ptx.store(self.totals_of(ring, 2 * (lane & 3) + column, lane >> 2), sums[column::2])

    def clear_totals(self, ring: Int32, lane: Int32) -> None:
        for start in range(0, 8 * self.token_tiles * _TOKEN_BYTES, 16 * 32):
            ptx.store(ring + self.totals + start + 16 * lane, ptx.zeros(4))

    def add_to_totals(self, ring: Int32, sums: list[Float32], pair: Int32, lane: Int32) -> None:
        """A group's pairs are of distinct tokens, and a warp barrier lies between two items."""
        owners = [cute.arch.shuffle_sync(pair, 8 * (lane & 3) + 4 * column) for column in range(2)]
        places = [self.totals_of(ring, ptx.divide(n, self.top_k)[0], lane >> 2) for n in owners]
        totals = [ptx.load(places[i], 4, Float32, owners[i] >= 0) for i in range(2)]
        for i in range(2):
            added = [a + b for a, b in zip(totals[i], sums[i::2], strict=True)]
            ptx.store(places[i], added, owners[i] >= 0)

    def reduce(self, base: Int32, thread: Int32) -> None:
        """Adds up the warps' totals in a fixed order, into `staged`. A lane takes one row."""
        lane, tokens = thread & 31, 8 * self.token_tiles
        cute.arch.sync_threads()
        for first in range(0, tokens, self.warps):
            token = first + (thread >> 5)
            place, busy = self.totals_of(base, token, lane & 7) + 4 * (lane >> 3), token < tokens
            parts = [
                ptx.load(place + warp * self.warp_bytes, 1, Float32, busy)[0]
                for warp in range(self.warps)
            ]
            total = sum(parts[1:], parts[0]) * mxfp4.POSTSCALE
            ptx.store_bf16(base + self.staged + 2 * (ROWS * first + thread), total, busy)
        cute.arch.sync_threads()

    def push(
        self, base: Int32, out: Any, offsets: list[Int64], tokens: Int32, share: Int32, row: Int32,
        lane: Int32, warp: Int32,
    ) -> None:  # fmt: skip
        """A lane sends 8 rows of a token of each tile to its warp's peers, or to their owner."""
        owner, row = ptx.divide(row, ptx.choose(share > 0, share, self.latent))
        for tile in range(self.token_tiles):
            token, staged = 8 * tile + (lane >> 2), base + self.staged + 16 * (32 * tile + lane)
            words = [ptx.choose(word == ptx.SENTINEL, 0, word) for word in ptx.load(staged, 4)]
            for i, offset in enumerate(offsets):
                peer = i * self.warps + warp
                wanted = (token < tokens) & (peer < self.peers) & ((share == 0) | (peer == owner))
                ptx.store(ptx.address(out, token, row) + offset, words, wanted, ".relaxed.sys")
