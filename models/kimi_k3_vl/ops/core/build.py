"""Builds kernels ahead of time, and keeps the libraries in a cache.

A library's name holds its source, constants and the versions of the packages that built it.
A hit imports no `cutlass` and needs no compiler. A miss builds under a file lock, so ranks that
share the folder build each kernel once.
"""

import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kimi_k3_vl import csrc
from kimi_k3_vl.config.environment import cache_folder
from kimi_k3_vl.config.requirements import GPU_ARCHS
from kimi_k3_vl.config.scratch import clear_scratch, scratch_for

SOURCES = Path(csrc.__file__).parent
_INCLUDE = SOURCES / "include"

_NVCC_OPTIONS = ("-std=c++17", "-O3")
_DSL_OPTIONS = "--enable-tvm-ffi --divmod-semantics=legacy"
_dsl_lock = threading.Lock()  # The DSL's compiler keeps global state.

logger = logging.getLogger(__name__)


class BuildError(OSError):
    """A kernel is not in the cache and could not be built."""


@dataclass(frozen=True)
class Kernel:
    """A source file and, for CuTe DSL, the constants that it is compiled with."""

    name: str
    constants: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, name: str, **constants: int) -> "Kernel":
        return cls(name, tuple(constants.items()))


def library_path(kernel: Kernel, arch: str) -> Path:
    recipe = repr((kernel.constants, _NVCC_OPTIONS, _DSL_OPTIONS))
    key = hashlib.sha256(_source_digest(kernel.name) + recipe.encode())
    folder, (ffi, dsl) = cache_folder() / arch, versions()
    stem = f"{kernel.name}-{key.hexdigest()[:16]}-ffi{ffi}"
    if kernel_sources()[kernel.name].suffix == ".cu":
        return folder / f"{stem}.so"
    if dsl:
        return folder / f"{stem}-dsl{dsl}.so"
    # A machine without the DSL takes what any version of it built.
    return max(folder.glob(f"{stem}-dsl*.so"), default=folder / f"{stem}-dsl.so")


def build(kernels: Iterable[Kernel], arch: str) -> int:
    """Fill the cache. Returns how many kernels were not in it."""
    if arch not in GPU_ARCHS:
        raise BuildError(f"kernels build for {', '.join(GPU_ARCHS)}, not for {arch}")
    clear_scratch(cache_folder())
    absent = [kernel for kernel in set(kernels) if not library_path(kernel, arch).exists()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        builds = {pool.submit(_build, kernel, arch): kernel for kernel in absent}
        try:
            for count, done in enumerate(as_completed(builds), start=1):
                done.result()
                logger.info("built kernel %d of %d: %s", count, len(absent), builds[done].name)
        finally:
            pool.shutdown(cancel_futures=True)
    return len(absent)


@functools.cache
def load(kernel: Kernel, arch: str) -> Callable[..., None]:
    import tvm_ffi

    build([kernel], arch)
    return tvm_ffi.load_module(str(library_path(kernel, arch)))[kernel.name]


@functools.cache
def kernel_sources() -> dict[str, Path]:
    """Each kernel's source file, by the kernel's name."""
    files = (path for pattern in ("*/*.cu", "*/[!_]*.py") for path in SOURCES.glob(pattern))
    return {path.stem: path for path in sorted(files) if path.parent.name != "dsl"}


@functools.cache
def versions() -> tuple[str | None, ...]:
    """The versions of TVM FFI and CuTe DSL, with None for one that is not installed."""
    return tuple(
        next((found.version for found in importlib.metadata.distributions(name=name)), None)
        for name in ("apache-tvm-ffi", "nvidia-cutlass-dsl")
    )


def _with_headers(source: Path) -> set[Path]:
    """As the preprocessor does, this looks for a header beside the file before `include/`."""
    names = re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE)
    headers = (p if (p := source.with_name(name)).exists() else _INCLUDE / name for name in names)
    return {source}.union(*map(_with_headers, headers))


@functools.cache
def _source_digest(name: str) -> bytes:
    source = kernel_sources()[name]
    files = _with_headers(source) if source.suffix == ".cu" else {source, *SOURCES.glob("dsl/*.py")}
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).digest()


def _build(kernel: Kernel, arch: str) -> None:
    from tvm_ffi import libinfo

    path = library_path(kernel, arch)
    if not (nvcc := shutil.which("nvcc")):
        raise BuildError(
            f"{path} is not built and nvcc is not on PATH: install the CUDA toolkit, or fill the "
            "cache on another machine with `kimi-k3 build`"
        )
    with scratch_for(path) as work:
        if path.exists():
            return
        if (source := kernel_sources()[kernel.name]).suffix == ".cu":
            number = arch.removeprefix("sm_")
            inputs = [
                str(source), *_NVCC_OPTIONS,
                f"-gencode=arch=compute_{number}a,code=sm_{number}a",
                *(f"-I{folder}" for folder in (_INCLUDE, *libinfo.include_paths())),
            ]  # fmt: skip
        else:
            inputs = _compile_dsl(kernel, arch, work)
        built = work / path.name
        command = [
            nvcc, "-shared", "-Xcompiler=-fPIC", "-Xlinker=-s", "-o", str(built), *inputs,
            f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi",
        ]  # fmt: skip
        environment = os.environ | {"TMPDIR": str(work)}  # This is for nvcc's intermediate files.
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if done.returncode:
            raise BuildError(f"nvcc failed on {kernel.name} for {arch}:\n{done.stderr}")
        built.replace(path)


def _compile_dsl(kernel: Kernel, arch: str, work: Path) -> list[str]:
    """The object file of a CuTe DSL kernel, and the runtime that it links with."""
    if not importlib.util.find_spec("cutlass"):
        raise BuildError(
            f"{kernel.name} {dict(kernel.constants)} is not in {cache_folder()} and "
            "nvidia-cutlass-dsl is not installed: install it, or fill the cache on another "
            "machine with `kimi-k3 build`"
        )
    with _dsl_lock:
        import cutlass
        from cutlass import cute
        from cutlass.cute.runtime import make_fake_stream

        family = kernel_sources()[kernel.name].parent.name
        module: Any = importlib.import_module(f"{csrc.__name__}.{family}.{kernel.name}")
        program = module.Program(**dict(kernel.constants))
        options = f"--gpu-arch {arch}a {_DSL_OPTIONS}"
        if not hasattr(cute, "DivmodSemantics"):  # Before 4.9, `legacy` is the only behaviour.
            options = options.removesuffix(" --divmod-semantics=legacy")
        cute.compile(
            program,
            *program.arguments(),
            make_fake_stream(use_tvm_ffi_env_stream=True),
            options=options,
        ).export_to_c(str(work / "kernel.o"), function_name=kernel.name)
    runtime = next(Path(cutlass.__file__).parents[2].rglob("libcuda_dialect_runtime_static.a"))
    return [str(work / "kernel.o"), str(runtime)]
