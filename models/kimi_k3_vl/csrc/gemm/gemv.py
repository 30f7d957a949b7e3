"""A bf16 matrix times up to 8 tokens.

A block owns `tiles * height` rows of the matrix. A producer warp streams them through a pipeline of
stages in shared memory, each of which holds one tile by one step's columns. The pipeline fills
before the input is ready. The 8 consumer warps divide a step's columns, and add up their sums at
the end.

Every block reads the whole input, which at 8 tokens can be as large as its weights. So a cluster of
two blocks may pool their rows and take half of the columns each (split-K). They then exchange
partial sums through distributed shared memory.

A lane's 16 bytes of one row serve as the whole A operand: an mma takes them as two rows, and each
of two mmas pairs one of those with the matching half of the lane's 16 bytes of input.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, cute

from kimi_k3_vl.csrc.dsl import ptx
from kimi_k3_vl.errors import ConfigError

WARPS, TOKENS = 8, 8
CONSUMERS = 32 * WARPS
_MAX_REFILLED_STAGES = 15  # Stage s is freed through hardware barrier 1 + s, as in `pipeline.cuh`.
_MAX_UNROLLED_STEPS, _STEPS_AHEAD = 8, 2
_SHARED_BYTES = 227 << 10  # A block can have this much on every supported GPU.


@dataclass
class Program:
    heads: int
    rows: int  # Each head's matrix has this many.
    k: int
    tiles: int
    height: int  # A tile has this many rows, up to the 8 of half an mma.
    pipeline_bytes: int
    fp32: int
    pushed: int  # This many of the leading outputs go to the peers.
    peers: int
    splits: int  # This many blocks form a cluster and divide the columns.
    pdl: int

    def __post_init__(self) -> None:
        # A block finishes and writes `own` rows.
        self.own = self.tiles * self.height
        if self.k % 8 or self.pushed % 8 or (self.heads > 1 and self.rows % self.own):
            raise ValueError(f"no GEMV for {self}: rows must split into whole 16-byte vectors")
        self.blocks = -(-self.heads * self.rows // (self.own * self.splits)) * self.splits
        self.plan_pipeline()
        self.plan_registers()
        self.plan_shared_memory()

    def plan_pipeline(self) -> None:
        # A block multiplies its part of the columns for the tiles of its whole cluster.
        self.columns, self.all_tiles = self.k // self.splits, self.tiles * self.splits
        # A step covers `span` columns, and the warps take 256 of them at a time. A short row is
        # one step. A cluster has twice the tiles, so it takes longer steps if they divide evenly.
        even = [n for n in range(1792, 1023, -256) if self.splits > 1 and self.columns % n == 0]
        self.span = even[0] if even else self.columns if self.columns <= 1536 else 1024
        self.steps = -(-self.columns // self.span)
        # Shared memory serves 8 lanes at once, which read 64 bytes from each of two rows. A pitch
        # of 64 modulo 128 bytes puts those rows in different banks.
        self.pitch = -(-(2 * self.span - 64) // 128) * 128 + 64
        self.stage_bytes = self.height * self.pitch
        # The block's work is `total` fills, tile by tile and step by step, of `stages` slots.
        self.total = self.all_tiles * self.steps
        self.stages = max(1, min(self.total, self.pipeline_bytes // self.stage_bytes))
        refills = self.stages < self.total
        if refills:
            self.stages = min(self.stages, _MAX_REFILLED_STAGES)
        # A producer that only fills the pipeline is done in time to be a consumer too.
        self.producer = WARPS if refills else WARPS - 1
        self.threads = 32 * (self.producer + 1)
        # The consumers await `batch` stages together, so that those tiles' products overlap. A
        # refilled pipeline must keep most of its stages in flight meanwhile.
        self.batch = max(1, self.stages // 4) if refills else self.all_tiles

    def plan_registers(self) -> None:
        # A load of the input queues behind the weights' copies, so it starts `window` steps early.
        # With few tiles a step is so short that all of the input is loaded at once. A long row
        # takes its first `looped` steps in a loop, which loads one step early.
        unrolled = self.steps <= _MAX_UNROLLED_STEPS
        self.looped = 0 if unrolled else self.columns // self.span
        self.window = self.steps if self.all_tiles <= 2 else _STEPS_AHEAD
        # A tile has `chains` independent accumulators, so that an mma need not await the last one.
        self.chains = 4 if self.all_tiles == 1 else 2
        # This bound caps the registers, which leaves room for the launches on either side.
        if self.k <= 1536:
            self.min_blocks_per_sm = 4 if self.producer < WARPS else 3
        else:
            self.min_blocks_per_sm = 1

    def plan_shared_memory(self) -> None:
        """Sets the offset of each part that follows the stages."""
        self.item = 4 if self.fp32 else 2
        # Every warp of the cluster leaves its partial sums here, as float32 [warps, tokens, own].
        self.partials = self.stages * self.stage_bytes
        # The outputs wait here as [tokens, own], so that a push can send whole 16-byte vectors.
        self.staged = self.partials + 4 * self.splits * WARPS * TOKENS * self.own
        # Each stage has an mbarrier, which completes a phase when its copies have landed.
        self.barriers = self.staged + TOKENS * self.own * self.item
        # One more completes when the partial sums have all arrived, and one when the input has.
        self.summed = self.barriers + 8 * self.stages
        self.ready = self.summed + 8
        self.shared_bytes = self.ready + 8
        if self.shared_bytes > _SHARED_BYTES:
            raise ConfigError(
                f"no GEMV for {self}: it needs {self.shared_bytes} bytes of shared memory, and a "
                f"block has {_SHARED_BYTES}; lower pipeline_kib or raise blocks"
            )

    def arguments(self) -> list[Any]:
        dtype, kept = Float32 if self.fp32 else BFloat16, self.heads * self.rows - self.pushed
        return [
            ptx.fake(BFloat16, None, self.heads, self.k),
            ptx.fake(BFloat16, self.heads, self.rows, self.k, dense=3),
            ptx.fake(dtype, None, kept) if kept else None,
            ptx.fake(dtype, None, self.pushed) if self.peers else None,
            ptx.fake(Int64, self.peers) if self.peers else None,
            Int32(0), Int32(0), Int32(0),
        ]  # fmt: skip

    @cute.jit
    def __call__(
        self, x: Any, weight: Any, out: Any, outbox: Any, offsets: Any, l2_bytes: Int32,
        pace: Int32, release_percent: Int32, stream: Any,
    ) -> None:  # fmt: skip
        """The last three numbers decide only when things happen, so they need no new build."""
        ahead = cutlass.min(self.total, self.stages + l2_bytes // self.stage_bytes)
        interval = self.height * 2 * self.span // pace
        release = cutlass.select_(release_percent < 0, -1, self.total * release_percent // 100)
        ptx.launch(
            self.gemv(x, weight, out, outbox, offsets, ahead, interval, Int32(release)),
            self.blocks, self.threads, self.shared_bytes, self.pdl, stream,
            min_blocks_per_mp=self.min_blocks_per_sm, cluster=self.cluster(),
        )  # fmt: skip

    def cluster(self) -> tuple[int, int, int] | None:
        return (self.splits, 1, 1) if self.splits > 1 else None

    @cute.kernel
    def gemv(
        self, x: Any, weight: Any, out: Any, outbox: Any, offsets: Any, ahead: Int32,
        interval: Int32, release: Int32,
    ) -> None:  # fmt: skip
        """The first `ahead` fills start before the input is ready, one every `interval` clocks. The
        next launch may start when fill `release` is reached, or at once if that is negative."""
        ptx.pdl_launch_dependents(release < 0)
        (lane, warp), base = ptx.lane_and_warp(), ptx.shared_base()
        block = cute.arch.block_idx()[0]
        first_row, member = block * self.own, block & (self.splits - 1)
        ptx.init_barriers(base + self.barriers, self.stages + 2, self.threads)
        if cutlass.const_expr(self.splits > 1):
            size = self.staged - self.partials
            ptx.barrier_expect(base + self.summed, size, (warp == 0) & (lane == 0))
            cute.arch.cluster_arrive_relaxed()
        peers = ptx.peer_offsets(offsets, self.peers, WARPS, warp)
        matrix = ptx.address(weight, 0, 0, member * self.columns)
        cluster_row = first_row - member * self.own
        if warp == self.producer:
            self.fetch_ahead(base, matrix, cluster_row, ahead, interval)
        if cutlass.const_expr(self.splits > 1):
            cute.arch.cluster_wait()
        if warp < WARPS:
            self.consume(base, x, first_row, member, lane, warp, release)
            self.write(base, out, outbox, peers, x.shape[0], first_row, lane, warp)
        else:
            self.refill(base, matrix, cluster_row)

    @cute.jit
    def fetch_ahead(
        self, base: Int32, matrix: Int64, first_row: Int32, ahead: Int32, interval: Int32
    ) -> None:
        """Fills the pipeline, and then prefetches into L2. A burst would queue the running kernels'
        loads behind it, so this keeps to a pace until the input is ready."""
        stage, ready, due = Int32(0), Int32(0), ptx.clock()
        while (stage < self.stages) | ((stage < ahead) & (ready == 0)):
            if cute.arch.vote_any_sync((ready != 0) | (ptx.clock() - due >= 0)):
                if stage < self.stages:
                    self.fetch(base, matrix, first_row, stage)
                else:
                    self.prefetch(matrix, first_row, stage)
                stage += 1
                due += interval
            else:
                ptx.asm("nanosleep.u32 32;", [])
            ready = Int32(cute.arch.vote_any_sync(_completed(base + self.ready) != 0))

    @cute.jit
    def refill(self, base: Int32, matrix: Int64, first_row: Int32) -> None:
        for stage in cutlass.range(self.stages, self.total, unroll=1):
            cute.arch.barrier(**self.freed(stage))
            ptx.fence_refill()
            self.fetch(base, matrix, first_row, stage)

    def freed(self, stage: Any) -> dict[str, Any]:
        """The hardware barrier at which the producer waits until a stage's slot has been read."""
        slot = ptx.divide(stage, self.stages)[1]
        return {"barrier_id": 1 + slot, "number_of_threads": self.threads}

    def locate(self, matrix: Int64, first_row: Int32, stage: Int32) -> tuple[list[Int64], Any]:
        """The addresses and the size of a fill's rows, which stop at the last row."""
        step, tile = ptx.divide(stage, self.all_tiles)
        last, width = self.heads * self.rows - 1, self.span
        rows = [cutlass.min(first_row + tile * self.height + i, last) for i in range(self.height)]
        if self.columns % self.span:
            width = cutlass.min(width, self.columns - step * self.span)
        return [matrix + (Int64(row) * self.k + step * self.span) * 2 for row in rows], 2 * width

    @cute.jit
    def fetch(self, base: Int32, matrix: Int64, first_row: Int32, stage: Int32) -> None:
        sources, size = self.locate(matrix, first_row, stage)
        slot = ptx.divide(stage, self.stages)[1]
        full, place = base + self.barriers + 8 * slot, base + slot * self.stage_bytes
        with cute.arch.elect_one():
            ptx.barrier_expect(full, size * self.height, True)
            for row in cutlass.range_constexpr(self.height):
                ptx.copy_weights(place + row * self.pitch, sources[row], size, full, True)

    @cute.jit
    def prefetch(self, matrix: Int64, first_row: Int32, stage: Int32) -> None:
        sources, size = self.locate(matrix, first_row, stage)
        with cute.arch.elect_one():
            for row in cutlass.range_constexpr(self.height):
                ptx.prefetch_l2(sources[row], size, True)

    @cute.jit
    def consume(
        self, base: Int32, x: Any, first_row: Int32, member: Int32, lane: Int32, warp: Int32,
        release: Int32,
    ) -> None:  # fmt: skip
        """Ends once the block has every warp's partial sums."""
        g, t = ptx.divide(lane, 4)
        column, live, head = 32 * warp + 8 * t, g < x.shape[0], ptx.divide(first_row, self.rows)[0]
        source = ptx.address(x, g, head if self.heads > 1 else 0, member * self.columns + column)
        cute.arch.griddepcontrol_wait()
        ptx.barrier_expect(base + self.ready, 0, (warp == 0) & (lane == 0))

        where = base, lane, column, live, member * WARPS + warp, release
        sums = ptx.zeros(4 * self.chains * self.all_tiles)
        first = range(self.looped, min(self.looped + self.window, self.steps))
        queue = [self.load_inputs(s, source, column, live) for s in first]
        if cutlass.const_expr(self.looped):
            upcoming = self.load_inputs(0, source, column, live)
            for step in cutlass.range(self.looped, unroll=1):
                inputs, more = upcoming, live & (step + 1 < self.looped)
                upcoming = self.load_inputs(step + 1, source, column, more)
                sums = self.multiply(where, step, inputs, sums)
        for last in cutlass.range_constexpr(self.looped, self.steps):
            sums = self.multiply(where, last, queue[last - self.looped], sums)
            if cutlass.const_expr(last + self.window < self.steps):
                queue.append(self.load_inputs(last + self.window, source, column, live))
        if cutlass.const_expr(self.looped == self.steps):
            for tile in cutlass.range_constexpr(self.all_tiles):
                self.store_partials(base, lane, member * WARPS + warp, tile, sums)
        if cutlass.const_expr(self.splits > 1):
            ptx.barrier_wait(base + self.summed, 0)
        else:
            _sync_consumers()

    @cute.jit
    def write(
        self, base: Int32, out: Any, outbox: Any, peers: list[Int64], tokens: Int32,
        first_row: Int32, lane: Int32, warp: Int32,
    ) -> None:  # fmt: skip
        for index in cutlass.range(32 * warp + lane, tokens * self.own, CONSUMERS, unroll=1):
            self.finish(base, out, index, first_row)
        if cutlass.const_expr(self.peers):
            _sync_consumers()
            each = 16 // self.item
            for index in cutlass.range(lane * each, tokens * self.own, 32 * each, unroll=1):
                token, row = ptx.divide(index, self.own)
                ptx.push(
                    base + self.staged + index * self.item,
                    ptx.address(outbox, token, first_row + row),
                    peers, self.peers, WARPS, warp, first_row + row < self.pushed,
                )  # fmt: skip

    @cute.jit
    def free(self, stage: Any) -> None:
        if stage + self.stages < self.total:
            cute.arch.barrier_arrive(**self.freed(stage))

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
        base, lane, column, live, part, release = where
        own = base + cutlass.min(lane >> 2, self.height - 1) * self.pitch + 2 * column
        sums, first = list(sums), step * self.all_tiles
        for low in range(0, self.all_tiles, self.batch):
            tiles = range(low, min(low + self.batch, self.all_tiles))
            ptx.pdl_launch_dependents((release >= first + low) & (release < first + tiles.stop))
            for tile in tiles:
                turn, slot = ptx.divide(first + tile, self.stages)
                ptx.barrier_wait(base + self.barriers + 8 * slot, turn)
            if low == 0:
                # An mma takes words 0 and 2, or 1 and 3, in adjacent registers. A select moves
                # them there once, where the compiler would otherwise copy them for every tile.
                inputs = [ptx.choose(live, word, 0) for word in inputs]
            for tile in tiles:
                stage = own + ptx.divide(first + tile, self.stages)[1] * self.stage_bytes
                for i, (start, exists) in enumerate(self.chunks(step, column)):
                    weights = ptx.load(stage + 2 * start, 4, when=exists)
                    for half in range(2):
                        at = 4 * (tile * self.chains + (2 * i + half) % self.chains)
                        x = inputs[4 * i + half : 4 * i + 4 : 2]
                        sums[at : at + 4] = ptx.mma(weights, x, sums[at : at + 4])
            for tile in tiles:
                self.free(first + tile)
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
            if self.splits > 1:
                ptx.send(owner, place, total, base + self.summed, g < self.height)
            else:
                ptx.store(place, [total], g < self.height)

    def finish(self, base: Int32, out: Any, index: Int32, first_row: Int32) -> None:
        """Adds up the warps' parts of one output, and stages it or stores it."""
        parts = [
            ptx.load(base + self.partials + 4 * (warp * TOKENS * self.own + index), 1, Float32)[0]
            for warp in range(self.splits * WARPS)
        ]
        token, row = ptx.divide(index, self.own)
        total, row = sum(parts[1:], parts[0]), first_row + row
        places = [(base + self.staged + index * self.item, True)] if self.peers else []
        if out is not None:
            place = ptx.address(out, token, row - self.pushed)
            places.append((place, (row >= self.pushed) & (row < self.heads * self.rows)))
        for place, when in places:
            if self.fp32:
                ptx.store(place, [total], when)
            else:
                ptx.store_bf16(place, total, when)


def _sync_consumers() -> None:
    cute.arch.barrier(barrier_id=0, number_of_threads=CONSUMERS)


def _completed(barrier: Int32) -> Int32:
    """Tests whether an mbarrier's first phase has completed, without waiting for it."""
    return ptx.asm(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [$1], 0; "
        "selp.b32 $0, 1, 0, done; }", [barrier], [Int32],
    )[0]  # fmt: skip
