"""A bf16 matrix times up to 8 tokens a block.

A block owns `tiles * height` outputs. Bulk copies stream the weights through a ring of stages, each
one tile by one step's columns, and fill the ring before the input is ready. The 8 warps split a
step's columns, and refill up to a quarter of the ring at a time.

Every block reads the whole input, which at 8 tokens can be as large as its weights. So a `team` of
two blocks may share their rows instead, take half of the columns each, and swap partial sums.

A lane's 16 bytes of one row serve as the whole A operand: an mma takes them as two rows, and each
of two mmas pairs one of those with the matching half of the lane's 16 bytes of input.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, cute

from kimi_k3_vl.csrc.dsl import ptx

WARPS, TOKENS = 8, 8
THREADS = 32 * WARPS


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
    l2_bytes: int
    pace: int
    release_percent: int
    team: int
    pdl: int

    def __post_init__(self) -> None:
        self.own = self.tiles * self.height
        if self.k % 8 or self.pushed % 8 or (self.heads > 1 and self.rows % self.own):
            raise ValueError(f"no GEMV for {self}: rows must split into whole 16-byte vectors")
        self.columns, self.all_tiles = self.k // self.team, self.tiles * self.team
        spans = [n for n in range(1792, 1023, -256) if self.team > 1 and self.columns % n == 0]
        self.span = spans[0] if spans else min(self.columns, 1024)
        self.steps = -(-self.columns // self.span)
        self.pitch = -(-(2 * self.span - 64) // 128) * 128 + 64  # no bank conflicts
        self.stage_bytes = self.height * self.pitch
        self.total = self.all_tiles * self.steps
        self.stages = max(1, min(self.total, self.ring_bytes // self.stage_bytes))
        self.ahead = min(self.total, self.stages + self.l2_bytes // self.stage_bytes)
        self.batch = max(1, min(self.stages // 4, WARPS))
        self.release = divmod(self.total * max(self.release_percent, 0) // 100, self.all_tiles)
        # With few tiles a step is too short to hide the load of the next one's input, so all of
        # the input is loaded at once. That takes a register for every 64 columns.
        at_once = self.steps <= 2 or (self.all_tiles <= 2 and self.columns <= 8192)
        self.looped = 0 if at_once else self.columns // self.span
        self.chains = 4 if self.all_tiles == 1 else 2
        # Few registers leave room for the launches on either side.
        self.min_blocks_per_sm = (
            5 if self.k <= 1024 else 2 if self.looped and self.all_tiles <= 5 else 1
        )
        self.blocks = -(-self.heads * self.rows // (self.own * self.team)) * self.team
        self.item = 4 if self.fp32 else 2
        self.partials = self.stages * self.stage_bytes  # float32 [team * warps, tokens, own]
        self.staged = self.partials + 4 * self.team * WARPS * TOKENS * self.own  # [tokens, own]
        self.barriers = self.staged + TOKENS * self.own * self.item  # one a stage
        self.swapped = self.barriers + 8 * self.stages  # the team's barrier
        self.ready = self.swapped + 8  # a barrier that completes once the input is ready

    def arguments(self) -> list[Any]:
        dtype, kept = Float32 if self.fp32 else BFloat16, self.heads * self.rows - self.pushed
        return [
            ptx.fake(BFloat16, None, self.heads, self.k),
            ptx.fake(BFloat16, self.heads, self.rows, self.k, dense=3),
            ptx.fake(dtype, None, kept) if kept else None,
            ptx.fake(dtype, None, self.pushed) if self.peers else None,
            ptx.fake(Int64, self.peers) if self.peers else None,
        ]

    @cute.jit
    def __call__(
        self, x: Any, weight: Any, out: Any, outbox: Any, offsets: Any, stream: Any
    ) -> None:
        ptx.launch(
            self.gemv(x, weight, out, outbox, offsets),
            self.blocks * ((x.shape[0] + TOKENS - 1) // TOKENS), THREADS, self.ready + 8, self.pdl,
            stream, min_blocks_per_mp=self.min_blocks_per_sm, cluster=self.cluster(),
        )  # fmt: skip

    def cluster(self) -> tuple[int, int, int] | None:
        return (self.team, 1, 1) if self.team > 1 else None

    @cute.kernel
    def gemv(self, x: Any, weight: Any, out: Any, outbox: Any, offsets: Any) -> None:
        ptx.pdl_launch_dependents(self.release_percent < 0)
        (lane, warp), base = ptx.lane_and_warp(), ptx.shared_base()
        thread, (g, t) = 32 * warp + lane, ptx.divide(lane, 4)
        batch, block = ptx.divide(cute.arch.block_idx()[0], self.blocks)
        first_row, first_token = block * self.own, batch * TOKENS
        tokens, member = cutlass.min(x.shape[0] - first_token, TOKENS), block & (self.team - 1)
        matrix, team_row = (
            ptx.address(weight, 0, 0, member * self.columns),
            first_row - member * self.own,
        )

        ptx.init_barriers(base + self.barriers, self.stages + 2, THREADS)
        if cutlass.const_expr(self.team > 1):
            ptx.barrier_expect(base + self.swapped, self.staged - self.partials, thread == 0)
            cute.arch.cluster_arrive_relaxed()
        peers = ptx.peer_offsets(offsets, self.peers, WARPS, warp)
        column, live, head = 32 * warp + 8 * t, g < tokens, ptx.divide(first_row, self.rows)[0]
        source = ptx.address(
            x, first_token + g, head if self.heads > 1 else 0, member * self.columns + column
        )
        if warp == WARPS - 1:
            self.fetch_ahead(base, matrix, team_row, lane)
        if cutlass.const_expr(self.team > 1):
            cute.arch.cluster_wait()
        cute.arch.griddepcontrol_wait()
        ptx.barrier_expect(base + self.ready, 0, thread == 0)

        where = base, matrix, team_row, lane, warp, column, member * WARPS + warp
        sums = ptx.zeros(4 * self.chains * self.all_tiles)
        rest = [self.load_inputs(s, source, column, live) for s in range(self.looped, self.steps)]
        if cutlass.const_expr(self.looped):
            upcoming = self.load_inputs(0, source, column, live)
            for step in cutlass.range(self.looped, unroll=1):
                inputs, more = upcoming, live & (step + 1 < self.looped)
                upcoming = self.load_inputs(step + 1, source, column, more)
                sums = self.multiply(where, step, inputs, sums)
        for last in cutlass.range_constexpr(self.looped, self.steps):
            sums = self.multiply(where, last, rest[last - self.looped], sums)
        if cutlass.const_expr(self.looped == self.steps):
            for tile in cutlass.range_constexpr(self.all_tiles):
                self.store_partials(base, lane, member * WARPS + warp, tile, sums)
        if cutlass.const_expr(self.team > 1):
            ptx.barrier_wait(base + self.swapped, 0)
        else:
            cute.arch.sync_threads()

        for index in cutlass.range(thread, tokens * self.own, THREADS, unroll=1):
            self.finish(base, out, index, first_row, first_token)
        if cutlass.const_expr(self.peers):
            cute.arch.sync_threads()
            each = 16 // self.item
            for index in cutlass.range(lane * each, tokens * self.own, 32 * each, unroll=1):
                token, row = ptx.divide(index, self.own)
                ptx.push(
                    base + self.staged + index * self.item,
                    ptx.address(outbox, first_token + token, first_row + row),
                    peers, self.peers, WARPS, warp, first_row + row < self.pushed,
                )  # fmt: skip

    @cute.jit
    def fetch_ahead(self, base: Int32, matrix: Int64, first_row: Int32, lane: Int32) -> None:
        """Fills the ring, then L2. A burst would queue the running kernels' loads behind it, so
        this keeps to a pace until the input is ready."""
        stage, ready, due = Int32(0), Int32(0), ptx.clock()
        while (stage < self.stages) | ((stage < self.ahead) & (ready == 0)):
            if (ready != 0) | (ptx.clock() - due >= 0):
                if stage < self.stages:
                    self.fetch(base, matrix, first_row, stage, lane)
                else:
                    source, size = self.locate(matrix, first_row, stage, lane)
                    ptx.prefetch_l2(source, size, lane < self.height)
                stage += 1
                due += self.height * 2 * self.span // self.pace
            else:
                ptx.asm("nanosleep.u32 32;", [])
            ready = _completed(base + self.ready)

    def locate(self, matrix: Int64, first_row: Int32, stage: Any, lane: Int32) -> tuple[Int64, Any]:
        """The address and size of this lane's row of a stage. Past the matrix it is the last."""
        step, tile = ptx.divide(stage, self.all_tiles)
        row = cutlass.min(first_row + tile * self.height + lane, self.heads * self.rows - 1)
        width = self.span
        if self.columns % self.span:
            width = cutlass.min(width, self.columns - step * self.span)
        return matrix + (Int64(row) * self.k + step * self.span) * 2, 2 * width

    def fetch(self, base: Int32, matrix: Int64, first_row: Int32, stage: Any, lane: Int32) -> None:
        """One warp starts the copies of a stage."""
        source, size = self.locate(matrix, first_row, stage, lane)
        slot = ptx.divide(stage, self.stages)[1]
        full, place = base + self.barriers + 8 * slot, base + slot * self.stage_bytes
        ptx.barrier_expect(full, size * self.height, lane == 0)
        ptx.copy_weights(place + lane * self.pitch, source, size, full, lane < self.height)

    @cute.jit
    def refill(
        self,
        base: Int32,
        matrix: Int64,
        first_row: Int32,
        first: Any,
        count: Any,
        lane: Int32,
        warp: Int32,
    ) -> None:
        """Replaces `count` finished stages, a warp each."""
        ptx.fence_refill()
        cute.arch.sync_threads()
        if (warp < count) & (first + warp + self.stages < self.total):
            self.fetch(base, matrix, first_row, first + warp + self.stages, lane)

    def chunks(self, step: Any, column: Int32) -> list[tuple[int, Any]]:
        """This lane's vectors of a step: their offsets from `column`, and whether they exist."""
        width = (
            min(self.span, self.columns - step * self.span) if isinstance(step, int) else self.span
        )
        return [
            (start, True if start + 32 * WARPS <= width else column + start < width)
            for start in range(0, width, 32 * WARPS)
        ]

    def load_inputs(self, step: Any, source: Int64, column: Int32, live: Any) -> list[Int32]:
        return [
            word
            for start, exists in self.chunks(step, column)
            for word in ptx.load(source + 2 * (step * self.span + start), 4, when=live & exists)
        ]

    def multiply(
        self, where: Any, step: Any, inputs: list[Int32], sums: list[Float32]
    ) -> list[Float32]:
        """Adds one step's columns to every tile's chains of four sums."""
        base, matrix, first_row, lane, warp, column, part = where
        own = base + cutlass.min(lane >> 2, self.height - 1) * self.pitch + 2 * column
        sums = list(sums)
        for tile in range(self.all_tiles):
            stage = step * self.all_tiles + tile
            if tile == self.release[1]:
                ptx.pdl_launch_dependents(step == self.release[0])
            turn, slot = ptx.divide(stage, self.stages)
            ptx.barrier_wait(base + self.barriers + 8 * slot, turn)
            for i, (start, exists) in enumerate(self.chunks(step, column)):
                weights = ptx.load(own + slot * self.stage_bytes + 2 * start, 4, when=exists)
                for half in range(2):
                    at = 4 * (tile * self.chains + (2 * i + half) % self.chains)
                    x = inputs[4 * i + half : 4 * i + 4 : 2]
                    sums[at : at + 4] = ptx.mma(weights, x, sums[at : at + 4])
            count = tile % self.batch + 1
            first = stage + 1 - count
            more = (first if isinstance(first, int) else 0) + self.stages < self.total
            if more and (count == self.batch or tile == self.all_tiles - 1):
                self.refill(base, matrix, first_row, first, count, lane, warp)
            if isinstance(step, int) and step == self.steps - 1:
                self.store_partials(base, lane, part, tile, sums)
        return sums

    def store_partials(
        self, base: Int32, lane: Int32, part: Int32, tile: int, sums: list[Float32]
    ) -> None:
        """An even chain's result is in its first two sums, and an odd chain's in its last two."""
        g, t = ptx.divide(lane, 4)
        for token in range(2):
            parts = [
                sums[4 * (tile * self.chains + chain) + chain % 2 * 2 + token]
                for chain in range(self.chains)
            ]
            owner, own_tile = divmod(tile, self.tiles)
            index = (part * TOKENS + 2 * t + token) * self.own + own_tile * self.height + g
            place, total = base + self.partials + 4 * index, sum(parts[1:], parts[0])
            if self.team > 1:
                ptx.send(owner, place, total, base + self.swapped, g < self.height)
            else:
                ptx.store(place, [total], g < self.height)

    def finish(
        self, base: Int32, out: Any, index: Int32, first_row: Int32, first_token: Int32
    ) -> None:
        """Adds up the warps' parts of one output, and stages it or stores it."""
        parts = [
            ptx.load(base + self.partials + 4 * (warp * TOKENS * self.own + index), 1, Float32)[0]
            for warp in range(self.team * WARPS)
        ]
        token, row = ptx.divide(index, self.own)
        total, row = sum(parts[1:], parts[0]), first_row + row
        places = [(base + self.staged + index * self.item, True)] if self.peers else []
        if out is not None:
            place = ptx.address(out, first_token + token, row - self.pushed)
            places.append((place, (row >= self.pushed) & (row < self.heads * self.rows)))
        for place, when in places:
            if self.fp32:
                ptx.store(place, [total], when)
            else:
                ptx.store_bf16(place, total, when)


def _completed(barrier: Int32) -> Int32:
    """Whether a barrier's first phase has, without waiting for it."""
    return ptx.asm(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [$1], 0; "
        "selp.b32 $0, 1, 0, done; }", [barrier], [Int32],
    )[0]  # fmt: skip
