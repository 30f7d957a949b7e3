"""The experts' gate and up matrices, with SiTU.

Each block streams a run of tiles through a ring. A tile is 8 gate and 8 up rows of one group's
expert. Up to 14 warps split its columns, and hold the group's latents in registers. One more warp
refills the ring, adds up the others' sums, and writes the activation: times the pair's routing
weight, and prescaled for `experts_down`.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, Uint8, cute

from kimi_k3_vl.csrc import dsl_mxfp4 as mxfp4
from kimi_k3_vl.csrc import dsl_ptx as ptx

_RING_BYTES = 92 << 10  # leaves room for `experts_down` to fill its own


@dataclass
class Program:
    latent: int
    width: int
    top_k: int
    pdl: int

    def __post_init__(self) -> None:
        self.units, self.tiles = self.latent // 64, self.width // 8
        self.each = -(-self.units // 14)
        self.warps = -(-self.units // self.each)
        self.tile_bytes = self.units * mxfp4.UNIT_BYTES
        self.stages = max(1, min(8, _RING_BYTES // self.tile_bytes))
        self.partials = self.stages * self.tile_bytes  # float32 [2, warps, lanes, 4]
        self.barriers = self.partials + 2 * self.warps * 512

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
            kernel, blocks, 32 * (self.warps + 1), self.barriers + 8 * self.stages, self.pdl, stream,
            min_blocks_per_mp=2 if self.each <= 4 else 1,
        )  # fmt: skip

    @cute.kernel
    def experts_up(
        self, latent: Any, weights: Any, experts: Any, pairs: Any, gate_up: Any, hidden: Any,
        gate_limit: Float32, up_limit: Float32,
    ) -> None:  # fmt: skip
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        lane, warp = thread % 32, cute.arch.make_warp_uniform(thread // 32)
        blocks, base = cute.arch.grid_dim()[0], ptx.shared_base()
        ptx.barrier_init(base + self.barriers + 8 * thread, thread < self.stages)
        cute.arch.sync_threads()
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        # The whole head of the plan is read with the count, so that what follows hits L1.
        head = ptx.load(ptx.address(experts, lane), 1, when=lane < experts.shape[0])[0]
        total = cute.arch.shuffle_sync(head, 0) * self.tiles
        begin = total // blocks * block + cutlass.min(block, total % blocks)
        end = begin + total // blocks + Int32(block < total % blocks)

        if warp == self.warps:
            self.fetch(
                base, gate_up, experts, begin, lane, (lane < self.stages) & (begin + lane < end)
            )
            for item in cutlass.range(begin, end, unroll=1):
                n = item - begin
                columns = ptx.load(ptx.address(pairs, item // self.tiles, 2 * (lane % 4)), 2)
                factors = self.factors(weights, columns)
                source = self.source(gate_up, experts, item + self.stages, item + self.stages < end)
                ptx.block_barrier()
                self.copy(base, n, source, (lane == 0) & (item + self.stages < end))
                self.activate(base, n, item, lane, columns, factors, hidden, gate_limit, up_limit)
        else:
            for group in cutlass.range(
                begin // self.tiles, (end + self.tiles - 1) // self.tiles, unroll=1
            ):
                inputs = self.load_inputs(latent, pairs, group, warp, lane)
                start = cutlass.max(begin, group * self.tiles)
                for item in cutlass.range(
                    start, cutlass.min(end, (group + 1) * self.tiles), unroll=1
                ):
                    self.multiply(base, item - begin, warp, lane, inputs)
                    ptx.block_barrier()

    def source(self, gate_up: Any, experts: Any, item: Int32, when: Any) -> Int64:
        (expert,) = ptx.load(ptx.address(experts, 1 + item // self.tiles), 1, when=when)
        return ptx.address(gate_up, expert, item % self.tiles)

    def copy(self, base: Int32, n: Int32, source: Int64, when: Any) -> None:
        slot = n % self.stages
        barrier = base + self.barriers + 8 * slot
        ptx.barrier_expect(barrier, self.tile_bytes, when)
        ptx.copy_weights(base + slot * self.tile_bytes, source, self.tile_bytes, barrier, when)

    def fetch(
        self, base: Int32, gate_up: Any, experts: Any, begin: Int32, n: Int32, when: Any
    ) -> None:
        self.copy(base, n, self.source(gate_up, experts, begin + n, when), when)

    def load_inputs(
        self, latent: Any, pairs: Any, group: Int32, warp: Int32, lane: Int32
    ) -> list[Any]:
        (pair,) = ptx.load(ptx.address(pairs, group, lane // 4), 1)
        first = 2 * self.each * warp
        source = ptx.address(latent, pair // self.top_k, 32 * first + 8 * (lane % 4))
        blocks = [
            ptx.load(source + 64 * i, 4, when=(pair >= 0) & (first + i < 2 * self.units))
            for i in range(2 * self.each)
        ]
        return [[mxfp4.prescaled(word) for word in words] for words in blocks]

    def multiply(self, base: Int32, n: Int32, warp: Int32, lane: Int32, inputs: list[Any]) -> None:
        slot, sums = n % self.stages, [ptx.zeros(4), ptx.zeros(4)]
        ptx.barrier_wait(base + self.barriers + 8 * slot, n // self.stages)
        for i in range(self.each):
            unit = self.each * warp + i
            if self.units % self.each:  # Past the end the inputs are zero, and any unit will do.
                unit = cutlass.min(unit, self.units - 1)
            place = base + slot * self.tile_bytes + unit * mxfp4.UNIT_BYTES
            sums = mxfp4.multiply_unit(place, lane, inputs[2 * i : 2 * i + 2], sums)
        place = base + self.partials + (n % 2 * self.warps + warp) * 512 + 16 * lane
        ptx.store(place, [a + b for a, b in zip(*sums, strict=True)])

    def factors(self, weights: Any, columns: list[Int32]) -> list[Float32]:
        return [
            ptx.load(ptx.address(weights, 0, pair), 1, Float32, when=pair >= 0)[0]
            for pair in columns
        ]

    def activate(
        self, base: Int32, n: Int32, item: Int32, lane: Int32, columns: list[Int32],
        factors: list[Float32], hidden: Any, gate_limit: Float32, up_limit: Float32,
    ) -> None:  # fmt: skip
        place = base + self.partials + n % 2 * self.warps * 512 + 16 * lane
        parts = [ptx.load(place + 512 * warp, 4, Float32) for warp in range(self.warps)]
        sums = [sum(each[1:], each[0]) * mxfp4.POSTSCALE for each in zip(*parts, strict=True)]
        for i in range(2):
            gate, up = sums[i], sums[2 + i]
            sigmoid = _approximate("rcp", 1.0 + _approximate("ex2", gate * -1.4426950408889634))
            value = _limited(gate, gate_limit) * sigmoid * _limited(up, up_limit)
            row = item % self.tiles * 8 + lane // 4
            place = ptx.address(hidden, item // self.tiles, 2 * (lane % 4) + i, row)
            ptx.store_bf16(place, value * factors[i] * mxfp4.PRESCALE, columns[i] >= 0)


def _approximate(function: str, x: Float32) -> Float32:
    return ptx.asm(f"{function}.approx.f32 $0, $1;", [x], [Float32], pure=True)[0]


def _limited(x: Float32, limit: Float32) -> Float32:
    return limit * _approximate("tanh", x * _approximate("rcp", limit))
