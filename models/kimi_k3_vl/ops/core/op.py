"""The contract that every op keeps."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

BF16_ULP = 2.0**-8


class Cell:
    """A certified configuration: why it matters, and the keywords of the op's `example`."""

    def __init__(self, why: str, **spec: Any) -> None:
        self.why, self.spec = why, spec


@dataclass(frozen=True)
class RandomInputs:
    """Seeded random inputs for a cell."""

    device: torch.device
    generator: torch.Generator | None = None

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return (torch.randn(shape, device=self.device, generator=self.generator) * std).to(dtype)

    def matrix(self, *shape: int) -> Tensor:
        return self.normal(*shape, std=shape[-1] ** -0.5)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(
            low, high, shape, dtype=dtype, device=self.device, generator=self.generator
        )

    def distinct(self, count: int, among: int) -> Tensor:
        return self.normal(among, dtype=torch.float32).argsort()[:count].int()


Interposer = Callable[["Op", tuple[Any, ...], dict[str, Any]], Any]
_interposers: list[Interposer] = []  # It is global, so that it reaches every in-process rank.


class Op:
    """A stateless operation. A CPU runs `reference`; any other device runs `launch`.

    `launch`, `reference` and `is_valid` share one signature. Its first argument has a `device`.
    """

    CELLS: ClassVar[tuple[Cell, ...]]
    ARCHS: ClassVar[tuple[str, ...]] = ("sm_90",)  # The cells have really run on these.
    MUTATES: ClassVar[tuple[str, ...]] = ()  # It writes these arguments, besides an inbox.
    # Both sides round the same fp32 value once, so they differ by one ulp of the row's largest
    # element, and by another for each rounded intermediate that fell on the other side of a tie.
    ULPS: ClassVar[float] = 4
    RMS_ULPS: ClassVar[float] = 1

    launch: Callable[..., Any]
    reference: Callable[..., Any]  # It is plain torch, with fp32 accumulation.
    is_valid: Callable[..., None]  # It raises on what the kernel accepts but answers wrongly.
    # This turns a `RandomInputs` and a cell's spec into the keywords of a call.
    example: Callable[..., dict[str, Any]]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _interposers:
            return _interposers[-1](self, args, kwargs)
        return self.run(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()))
        return (self.reference if first.device.type == "cpu" else self.launch)(*args, **kwargs)

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    def compare(self, got: Any, want: Any) -> None:
        """Raise unless `got` is within this op's tolerance of `want`, row by row."""
        if not want.is_floating_point():
            agree = torch.equal(got, want)
        else:
            differing = (got != want).any(-1)  # Most of a cache's rows are untouched.
            got, want = got[differing], want[differing]
            same = (got == want) | (got.isnan() & want.isnan())
            error = (got.float() - want.float()).masked_fill(same, 0)
            want = want.float().nan_to_num(0, 0, 0)
            agree = not want.numel() or bool(
                (error.abs() <= self.ULPS * BF16_ULP * want.abs().amax(-1, keepdim=True)).all()
                & (error.norm() <= self.RMS_ULPS * BF16_ULP * want.norm())
            )
        if not agree:
            error = (got.double() - want.double()).norm() / want.double().norm()
            raise AssertionError(
                f"{self.name} differs from its reference by {error:.3g} in rows {list(want.shape)}"
            )


@contextlib.contextmanager
def interposed(interposer: Interposer) -> Iterator[None]:
    """Send every op call through `interposer`. For checks and measurements, never for serving."""
    _interposers.append(interposer)
    try:
        yield
    finally:
        _interposers.pop()


def all_ops() -> list[Op]:
    """The op of each module in a family's folder, which is the instance named after the module."""
    files = sorted(Path(__file__).parents[1].glob("*/[!_]*.py"), key=lambda path: path.stem)
    modules = (importlib.import_module(f"..{f.parent.name}.{f.stem}", __package__) for f in files)
    found = (vars(module).get(file.stem) for module, file in zip(modules, files, strict=True))
    return [op for op in found if isinstance(op, Op)]


def require(holds: Any, rule: str) -> None:
    if not holds:
        raise ValueError(rule)
