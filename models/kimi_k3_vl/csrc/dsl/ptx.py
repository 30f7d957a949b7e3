"""PTX instructions for the CuTe DSL kernels. Shared addresses are Int32, and global ones Int64.

Everything here runs while a kernel is traced. `when` predicates an access; a load that is
predicated off gives zeros.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.cute.runtime import make_fake_tensor

SENTINEL = -(2**31)  # the marker of `lamport.cuh`
_EVICT_FIRST = 0x12F0000000000000  # Weights are read once, so they should not displace anything.
_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f"}


def fake(dtype: Any, *shape: int | None, dense: int = 1) -> Any:
    """An argument's type. A size of None is any, and the last `dense` axes are contiguous."""
    strides: list[Any] = [1]
    for axis in range(len(shape) - 1, 0, -1):
        strides.insert(0, strides[0] * shape[axis] if len(strides) < dense else cute.sym_int(64))
    sizes = tuple(cute.sym_int() if size is None else size for size in shape)
    return make_fake_tensor(dtype, sizes, tuple(strides), assumed_align=16 if len(shape) > 1 else 4)


def address(tensor: Any, *index: Any) -> Int64:
    offset = sum(Int64(i) * stride for i, stride in zip(index, tensor.stride, strict=False))
    return Int64(tensor.iterator.toint()) + Int64(offset) * (tensor.element_type.width // 8)


def shared_base() -> Int32:
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=128).toint())


def asm(
    text: str, inputs: Sequence[Any], outputs: Sequence[Any] = (), pure: bool = False,
    when: Any = True,
) -> list[Any]:  # fmt: skip
    """`$0`... name the outputs, then the inputs. A Python int is passed as an Int32."""
    values = [Int32(value) if isinstance(value, int) else value for value in inputs]
    if when is not True:
        zeros = "".join(f"mov.b32 ${i}, 0; " for i in range(len(outputs)))
        text = (
            f"{{ .reg .pred p; setp.ne.b32 p, ${len(outputs) + len(values)}, 0; {zeros}@p {text} }}"
        )
        values.append(Int32(when))
    constraints = ["=" + _CONSTRAINTS[kind] for kind in outputs]
    constraints += [_CONSTRAINTS[type(value)] for value in values] + ([] if pure else ["~{memory}"])
    types = [kind.mlir_type for kind in outputs]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None,
        [value.ir_value() for value in values], text, ",".join(constraints),
        has_side_effects=not pure,
    )  # fmt: skip
    if len(outputs) < 2:
        return [kind(result) for kind in outputs]
    return [
        kind(llvm.extractvalue(kind.mlir_type, result, ir.DenseI64ArrayAttr.get([i])))
        for i, kind in enumerate(outputs)
    ]


def _operands(start: int, count: int) -> tuple[str, str]:
    """The vector suffix of `count` registers, and their list."""
    names = ", ".join(f"${start + i}" for i in range(count))
    return (f".v{count}", f"{{{names}}}") if count > 1 else ("", names)


def _space(place: Any) -> str:
    return "global" if isinstance(place, Int64) else "shared"


def load(place: Any, count: int, kind: Any = Int32, when: Any = True) -> list[Any]:
    vector, names = _operands(0, count)
    text = f"ld.{_space(place)}{vector}.b{kind.width} {names}, [${count}];"
    return asm(text, [place], [kind] * count, when=when)


def touch(place: Int64, when: Any) -> None:
    asm("prefetch.global.L1 [$0];", [place], when=when)


def store(place: Any, values: Sequence[Any], when: Any = True, order: str = "") -> None:
    vector, names = _operands(1, len(values))
    asm(f"st{order}.{_space(place)}{vector}.b32 [$0], {names};", [place, *values], when=when)


def store_bf16(place: Any, value: Float32, when: Any = True) -> None:
    asm(f"st.{_space(place)}.b16 [$0], $1;", [place, pack_bf16(value, value)], when=when)


def pack_bf16(low: Float32, high: Float32) -> Int32:
    return asm("cvt.rn.bf16x2.f32 $0, $2, $1;", [low, high], [Int32], pure=True)[0]


def choose(condition: Any, yes: Any, no: Any) -> Int32:
    return Int32(cutlass.select_(condition, Int32(yes), Int32(no)))


def mma(a: Sequence[Any], b: Sequence[Any], c: Sequence[Any]) -> list[Float32]:
    """m16n8k16 on bf16. Lane 4g + t gets rows g and g + 8 of columns 2t and 2t + 1."""
    return asm(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {$0, $1, $2, $3}, {$4, $5, $6, $7}, "
        "{$8, $9}, {$10, $11, $12, $13};", [*a, *b, *c], [Float32] * 4,
    )  # fmt: skip


def zeros(count: int) -> list[Float32]:
    return [Float32(0) for _ in range(count)]


def divide(n: Any, by: Any) -> tuple[Any, Any]:
    """`divmod` of a number that is not negative, without the cost of a signed floor."""
    if isinstance(n, int):
        return divmod(n, by)
    quotient = Int32(cutlass.Uint32(n) // cutlass.Uint32(by))
    return quotient, n - quotient * by


def own_run(total: Int32, block: Int32, blocks: Int32) -> tuple[Int32, Int32]:
    """The start and the length of a block's run, when `total` items are cut into even runs."""
    each, extra = divide(total, blocks)
    return each * block + cutlass.min(block, extra), each + Int32(block < extra)


def lane_and_warp() -> tuple[Int32, Int32]:
    warp, lane = divide(cute.arch.thread_idx()[0], 32)
    return lane, cute.arch.make_warp_uniform(warp)


def clock() -> Int32:
    return asm("mov.u32 $0, %clock;", [], [Int32])[0]


def pdl_launch_dependents(when: Any = True) -> None:
    """One warp's call counts for its block."""
    if when is not False:
        asm("griddepcontrol.launch_dependents;", [], when=when)


def init_barriers(first: Int32, count: int, threads: int) -> None:
    """The whole block sets up `count` barriers, each of which waits for one arrival."""
    for start in range(0, count, threads):
        index = start + cute.arch.thread_idx()[0]
        asm("mbarrier.init.shared::cta.b64 [$0], 1;", [first + 8 * index], when=index < count)
    asm("fence.mbarrier_init.release.cluster;", [])
    cute.arch.sync_threads()


def barrier_expect(barrier: Int32, size: Any, when: Any) -> None:
    asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", [barrier, size], when=when)


def barrier_wait(barrier: Int32, phase: Any) -> None:
    asm(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; "
        "@!done bra again; }", [barrier, phase & 1],
    )  # fmt: skip


def send(block: int, place: Int32, value: Float32, barrier: Int32, when: Any) -> None:
    """Stores into the shared memory of a block of this cluster, and tells its barrier."""
    place, barrier = (
        asm("mapa.shared::cluster.u32 $0, $1, $2;", [own, block], [Int32], pure=True)[0]
        for own in (place, barrier)
    )
    text = "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [$0], $1, [$2];"
    asm(text, [place, value, barrier], when=when)


def fence_refill() -> None:
    """As in `cluster.cuh`: comes between a stage's reads and the copy that overwrites it."""
    asm("fence.proxy.async.shared::cta;", [])


def computed(total: Float32) -> Any:
    """A condition that always holds, since an fma gives no NaN but 0x7fffffff. The compiler cannot
    know that, so what it guards waits for `total`, and so for every read that `total` came from.

    It orders a refill as `fence_refill` does, without awaiting the warp's loads for later stages.
    """
    return asm("mov.b32 $0, $1;", [total], [Int32], pure=True)[0] != -1


def copy_weights(place: Int32, source: Int64, size: Any, barrier: Int32, when: Any) -> None:
    asm(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[$0], [$1], $2, [$3], $4;", [place, source, size, barrier, Int64(_EVICT_FIRST)], when=when,
    )  # fmt: skip


def prefetch_l2(source: Int64, size: Int32, when: Any) -> None:
    asm("cp.async.bulk.prefetch.L2.global [$0], $1;", [source, size], when=when)


def peer_offsets(offsets: Any, peers: int, warps: int, warp: Int32) -> list[Int64]:
    """Where this warp's peers are: it pushes to peers `warp`, `warp + warps` and so on."""
    chosen = [cutlass.min(first + warp, peers - 1) for first in range(0, peers, warps)]
    return [load(address(offsets, peer), 1, Int64)[0] for peer in chosen]


def push(
    staged: Int32, place: Int64, offsets: Sequence[Int64], peers: int, warps: int, warp: Int32,
    when: Any,
) -> None:  # fmt: skip
    """Send 16 staged bytes to `place` in the inbox of each of this warp's peers."""
    words = [choose(word == SENTINEL, 0, word) for word in load(staged, 4, when=when)]
    for i, offset in enumerate(offsets):
        store(place + offset, words, when & (i * warps + warp < peers), order=".relaxed.sys")


def launch(
    kernel: Any, blocks: Any, threads: int, shared: int, pdl: int, stream: Any, **more: Any
) -> None:
    # The carveout is the one that `common.cuh` asks for, so that both kinds can share an SM.
    kernel.launch(
        grid=(blocks, 1, 1), block=(threads, 1, 1), smem=shared, stream=stream, use_pdl=bool(pdl),
        preferred_smem_carveout=100, **more,
    )  # fmt: skip
