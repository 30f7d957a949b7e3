"""The experts' gate and up matrices, with SiTU.

Each block streams a run of tiles through a ring, which is a pipeline of stages in shared memory. A
tile is 8 gate and 8 up rows of one group's expert. The consumer warps split its columns (split-K),
and hold the group's latents in registers. Each leaves its sums in its own part of the stage. Two
finisher warps take turns to add those up, refill the stage, and write the activation, which is
multiplied by the pair's routing weight and prescaled for `experts_down`.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, Uint8, cute

from kimi_k3_vl.csrc.dsl import mxfp4, ptx

FINISHERS = 2
_MAX_CONSUMERS = 14  # With the finishers that is 512 threads, of which an SM's registers hold two.
_MAX_STAGES = 8  # Each stage takes one of a block's 16 hardware barriers.
_RING_BYTES = {False: 120 << 10, True: 210 << 10}  # An SM has 227 KiB; the key is `exclusive_sm`.
_LOG2_E = 1.4426950408889634


@dataclass
class Program:
    latent: int
    width: int
    top_k: int
    exclusive_sm: int  # It takes a whole SM. Otherwise `experts_down` fills its rings beside it.
    pdl: int

    def __post_init__(self) -> None:
        # A tile has a unit for each 64 columns, and each consumer warp multiplies `each` of them.
        self.units, self.tiles = self.latent // 64, self.width // 8
        self.each = -(-self.units // _MAX_CONSUMERS)
        self.warps = -(-self.units // self.each)
        # A stage holds one tile. Their number is even, so each always has the same finisher.
        self.tile_bytes = self.units * mxfp4.UNIT_BYTES
        fitting = _RING_BYTES[bool(self.exclusive_sm)] // self.tile_bytes
        self.stages = min(_MAX_STAGES, max(1, fitting // FINISHERS * FINISHERS))
        self.finishers = min(FINISHERS, self.stages)
        self.threads = 32 * (self.warps + self.finishers)
        # After the ring comes an mbarrier for each stage, which completes when the stage is full.
        self.barriers = self.stages * self.tile_bytes

    def arguments(self) -> list[Any]:
        return [
            ptx.fake(BFloat16, None, self.latent),
            ptx.fake(Float32, None, self.top_k, dense=2),
            ptx.fake(Int32, None),
            ptx.fake(Int32, None, 8, dense=2),
            ptx.fake(Uint8, None, self.tiles, self.units, mxfp4.UNIT_BYTES, dense=4),
            ptx.fake(BFloat16, None, 8, self.width, dense=3),
            Float32(0), Float32(0), Int32(0),
        ]  # fmt: skip

    @cute.jit
    def __call__(
        self, latent: Any, weights: Any, experts: Any, pairs: Any, gate_up: Any, hidden: Any,
        gate_limit: Float32, up_limit: Float32, blocks: Int32, stream: Any,
    ) -> None:  # fmt: skip
        kernel = self.experts_up(
            latent, weights, experts, pairs, gate_up, hidden, gate_limit, up_limit
        )
        ptx.launch(
            kernel, blocks, self.threads, self.barriers + 8 * self.stages, self.pdl, stream,
            # Two blocks leave a thread 64 registers, which hold the inputs of at most 4 units.
            min_blocks_per_mp=1 if self.exclusive_sm or self.each > 4 else 2,
        )  # fmt: skip

    @cute.kernel
    def experts_up(
        self, latent: Any, weights: Any, experts: Any, pairs: Any, gate_up: Any, hidden: Any,
        gate_limit: Float32, up_limit: Float32,
    ) -> None:  # fmt: skip
        (lane, warp), base = ptx.lane_and_warp(), ptx.shared_base()
        ptx.init_barriers(base + self.barriers, self.stages, self.threads)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        # The start of the plan is prefetched with its count, so that the dependent loads hit L1.
        head = ptx.load(ptx.address(experts, lane), 1, when=lane < experts.shape[0])[0]
        thread = 32 * warp + lane
        ptx.touch(ptx.address(experts, 8 * lane), (warp == 0) & (8 * lane < experts.shape[0]))
        ptx.touch(ptx.address(pairs, thread), (warp < 4) & (thread < pairs.shape[0]))
        block = cute.arch.block_idx()[0]
        total = cute.arch.shuffle_sync(head, 0) * self.tiles
        begin, count = ptx.own_run(total, block, cute.arch.grid_dim()[0])

        if warp >= self.warps:
            first = warp - self.warps
            ahead = first + lane * self.finishers
            filling = (ahead < self.stages) & (ahead < count)
            self.copy(base, ahead, self.source(gate_up, experts, begin + ahead, filling), filling)
            for n in cutlass.range(first, count, self.finishers, unroll=1):
                group, tile = ptx.divide(begin + n, self.tiles)
                refill = (lane == 0) & (n + self.stages < count)
                source = self.source(gate_up, experts, begin + n + self.stages, refill)
                columns = ptx.load(ptx.address(pairs, group, 2 * (lane & 3)), 2)
                factors = self.factors(weights, columns)
                sums = self.add_up(base, n, lane)
                self.copy(base, n, source, refill)
                place = ptx.address(hidden, group, 2 * (lane & 3), 8 * tile + (lane >> 2))
                self.activate(place, sums, columns, factors, gate_limit, up_limit)
        else:
            end = begin + count
            groups = (
                ptx.divide(begin, self.tiles)[0],
                ptx.divide(end + self.tiles - 1, self.tiles)[0],
            )
            for current in cutlass.range(groups[0], groups[1], unroll=1):
                inputs = self.load_inputs(latent, pairs, current, warp, lane)
                start = current * self.tiles - begin
                stop = cutlass.min(count, start + self.tiles)
                for item in cutlass.range(cutlass.max(start, 0), stop, unroll=1):
                    self.multiply(base, item, warp, lane, inputs)

    def source(self, gate_up: Any, experts: Any, item: Int32, when: Any) -> Int64:
        group, tile = ptx.divide(item, self.tiles)
        (expert,) = ptx.load(ptx.address(experts, 1 + group), 1, when=when)
        return ptx.address(gate_up, expert, tile)

    def copy(self, base: Int32, n: Int32, source: Int64, when: Any) -> None:
        slot = ptx.divide(n, self.stages)[1]
        full = base + self.barriers + 8 * slot
        ptx.barrier_expect(full, self.tile_bytes, when)
        ptx.copy_weights(base + slot * self.tile_bytes, source, self.tile_bytes, full, when)

    def load_inputs(
        self, latent: Any, pairs: Any, group: Int32, warp: Int32, lane: Int32
    ) -> list[Any]:
        (pair,) = ptx.load(ptx.address(pairs, group, lane >> 2), 1)
        first, even = 2 * self.each * warp, self.units % self.each == 0
        source = ptx.address(latent, ptx.divide(pair, self.top_k)[0], 32 * first + 8 * (lane & 3))
        blocks = [
            ptx.load(source + 64 * i, 4, when=(pair >= 0) & (even or first + i < 2 * self.units))
            for i in range(2 * self.each)
        ]
        return [[mxfp4.prescaled(word) for word in words] for words in blocks]

    def multiply(self, base: Int32, n: Int32, warp: Int32, lane: Int32, inputs: list[Any]) -> None:
        (turn, slot), sums = ptx.divide(n, self.stages), ptx.zeros(4)
        own = base + slot * self.tile_bytes + self.each * mxfp4.UNIT_BYTES * warp
        ptx.barrier_wait(base + self.barriers + 8 * slot, turn)
        for i in range(self.each):
            if self.units % self.each:  # Past the end the inputs are zero, and any unit will do.
                unit = own + ptx.choose(self.each * warp + i < self.units, i * mxfp4.UNIT_BYTES, 0)
            else:
                unit = own + i * mxfp4.UNIT_BYTES
            for fragment, x in zip(mxfp4.load_unit(unit, lane), inputs[2 * i :], strict=False):
                sums = mxfp4.multiply(fragment, x, sums)
        ptx.store(own + 16 * lane, sums)
        cute.arch.barrier_arrive(**self.summed(slot))

    def summed(self, slot: Int32) -> dict[str, Any]:
        """The hardware barrier at which a stage's finisher waits for all its sums."""
        return {"barrier_id": 1 + slot, "number_of_threads": 32 * (self.warps + 1)}

    def factors(self, weights: Any, columns: list[Int32]) -> list[Float32]:
        return [
            ptx.load(ptx.address(weights, 0, pair), 1, Float32, when=pair >= 0)[0]
            for pair in columns
        ]

    def add_up(self, base: Int32, n: Int32, lane: Int32) -> list[Float32]:
        """A tile's gate and up sums. Its stage may then be refilled."""
        slot, sums = ptx.divide(n, self.stages)[1], ptx.zeros(4)
        cute.arch.barrier(**self.summed(slot))
        for warp in range(self.warps):
            place = base + slot * self.tile_bytes + self.each * mxfp4.UNIT_BYTES * warp + 16 * lane
            sums = [a + b for a, b in zip(sums, ptx.load(place, 4, Float32), strict=True)]
        ptx.fence_refill()
        cute.arch.sync_warp()
        return [value * mxfp4.POSTSCALE for value in sums]

    def activate(
        self, place: Int64, sums: list[Float32], columns: list[Int32], factors: list[Float32],
        gate_limit: Float32, up_limit: Float32,
    ) -> None:  # fmt: skip
        for i in range(2):
            gate, up = sums[i], sums[2 + i]
            sigmoid = _approximate(
                "rcp.approx.ftz", 1.0 + _approximate("ex2.approx.ftz", gate * -_LOG2_E)
            )
            value = _limited(gate, gate_limit) * sigmoid * _limited(up, up_limit) * factors[i]
            ptx.store_bf16(place + 2 * self.width * i, value * mxfp4.PRESCALE, columns[i] >= 0)


def _approximate(function: str, x: Float32) -> Float32:
    return ptx.asm(f"{function}.f32 $0, $1;", [x], [Float32], pure=True)[0]


def _limited(x: Float32, limit: Float32) -> Float32:
    return limit * _approximate("tanh.approx", x * _approximate("rcp.approx.ftz", limit))
