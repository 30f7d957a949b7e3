"""What each optimisation of the decode step is worth: one change at a time, on the whole step.

    python benchmarks/ablations.py [--target NAME] [--json FILE]

The variants that the targets do not offer exist only here, as patches. They do a real rank's work,
but like everything in loopback their results mean nothing.
"""

import argparse
import dataclasses
import functools
import importlib
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.bench.pipeline import deployment_for
from kimi_k3_vl.bench.step import RankBench, Shape
from kimi_k3_vl.distributed.exchange import OneShot
from kimi_k3_vl.layers.kda import Kda
from kimi_k3_vl.layers.mla import Mla
from kimi_k3_vl.ops.comm.lamport import Inbox
from kimi_k3_vl.ops.core import launch
from kimi_k3_vl.ops.gemm import gemv
from kimi_k3_vl.ops.moe import experts
from kimi_k3_vl.weights.shard import pad_to

SHAPES = (Shape(1), Shape(8), Shape(64))

Patches = Iterator[Any]


def module(model: Any, name: str) -> Any:
    return importlib.import_module(f".{name}", vars(inspect.getmodule(model))["__package__"])


def attentions(model: Any, kind: type) -> list[Any]:
    return [layer.attention for layer in model.layers if isinstance(layer.attention, kind)]


def project_into(sites: Any, x: Tensor, weight: Tensor, out: Tensor, outbox: Any = None) -> None:
    if len(x) <= gemv.MAX_TOKENS:
        gemv.gemv(x, weight, sites.SITES["kda_in"], outbox, out=out)
    elif outbox:
        out.copy_(sites.project_wide("kda_in", x, weight, outbox))
    else:
        torch.mm(x, weight.T, out=out)


def without_pdl(model: Any) -> Patches:
    for owner in (launch, gemv, experts):
        yield patch.object(owner, "pdl", lambda: False)


def without_l2_prefetch(model: Any) -> Patches:
    sites = module(model, "decode_gemv").SITES
    yield patch.dict(sites, {name: dataclasses.replace(t, l2_kib=0) for name, t in sites.items()})


def split_kda_projection(model: Any) -> Patches:
    yield patch.object(module(model, "decode_gemv"), "SPLIT_KDA_PROJECTION", True)


def kda_rows_padded_to(multiple: int, model: Any) -> Patches:
    for kda in attentions(model, Kda):
        rows = sum(part.shape[1] for part in kda.core.split(kda.in_proj.T))
        yield patch.object(kda, "in_proj", pad_to(kda.in_proj[:rows], rows + -rows % multiple))

    def project_kda(_: Any, layer: Kda, x: Tensor) -> Tensor:
        rows = len(layer.in_proj)
        out = x.new_empty(len(x), rows + -rows % 8)[:, :rows]
        project_into(module(model, "decode_gemv"), x, layer.in_proj, out)
        return out

    yield patch.object(module(model, "decode_attention"), "project_kda", project_kda)


def sharded_f_a(model: Any) -> Patches:
    """Each rank projects a share of `f_a`, and a launch of its own gathers the shares."""
    head, size, first = model.head, model.config.kda_head_dim, attentions(model, Kda)[0]
    share, rows, f_a = size // model.comm.size, len(first.in_proj), 4 * len(first.core.f_b)
    exchange = OneShot(model.comm, 64, share, head.dtype, head.device)
    projected = head.new_zeros(64, rows)  # `b` is projected, but read as zero

    def project_kda(_: Any, layer: Kda, x: Tensor) -> Tensor:
        weight, out = layer.in_proj[: rows - size + share], projected[: len(x)]
        project_into(
            module(model, "decode_gemv"), x, weight, out[:, : rows - size], exchange.outbox
        )
        inbox = exchange.gathered(len(x))
        launch.run_cuda("gather", x.device, inbox.parts, inbox.timeout_ms, out[:, f_a:][:, :size])
        return out

    yield patch.object(module(model, "decode_attention"), "project_kda", project_kda)


def replicated_mla_latents(model: Any) -> Patches:
    """Every rank projects all of `q_a` and `kv_a`, and nothing is exchanged."""
    attention, config = module(model, "decode_attention"), model.config
    width, sharded = config.q_rank + config.kv_rank + config.rope_dim, attention._attend_to_pages
    for mla in attentions(model, Mla):
        latents = mla.in_proj[: mla.share].repeat(model.comm.size, 1)[:width]
        yield patch.object(mla, "in_proj", torch.cat([latents, mla.in_proj[mla.share :]]))

    def attend(project: Any, exchanges: Any, layer: Mla, x: Tensor, *rest: Any) -> Tensor:
        whole = project("kda_in", x, layer.in_proj)
        local = argparse.Namespace(outbox=None, gathered=lambda _: Inbox.of(whole[:, :width]))

        def others(site: str, *arguments: Any) -> Tensor:
            return whole[:, width:] if site == "mla_in" else project(site, *arguments)

        return sharded(others, dataclasses.replace(exchanges, mla_latents=local), layer, x, *rest)

    yield patch.object(attention, "_attend_to_pages", attend)


VARIANTS: dict[str, Callable[[Any], Patches]] = {
    "the defaults": lambda _: iter(()),
    "no PDL, so no early weight loads": without_pdl,
    "no L2 prefetch": without_l2_prefetch,
    "the KDA projection split, on a side stream": split_kda_projection,
    "the KDA projection not padded": functools.partial(kda_rows_padded_to, 1),
    "the KDA projection padded to 128 rows": functools.partial(kda_rows_padded_to, 128),
    "f_a sharded": sharded_f_a,
    "q_a and kv_a replicated": replicated_mla_latents,
}


@contextmanager
def applied(patches: Patches) -> Iterator[None]:
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield


def measure(bench: RankBench) -> dict[str, list[float]]:
    times = {}
    print("variant", *(f"{shape.requests}x1" for shape in SHAPES), sep="\t")
    for name, variant in VARIANTS.items():
        with applied(variant(bench.model)):
            times[name] = [round(bench.time(shape, 10), 2) for shape in SHAPES]
        print(name, *times[name], sep="\t", flush=True)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=routing.TARGETS, default="tp16_moetp4ep4")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    with torch.inference_mode():
        times = measure(RankBench(deployment_for(args.target, REAL_SIZE)))
    if args.json:
        args.json.write_text(json.dumps(times, indent=1) + "\n")


if __name__ == "__main__":
    main()
