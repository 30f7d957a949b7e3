"""What each optimisation of the decode step is worth: one change at a time, on the whole step.

    python benchmarks/ablations.py [--target NAME] [--json FILE]

The variants that the targets do not offer exist only here, as patches. They do a real rank's work,
but like everything in loopback their results mean nothing.
"""

import argparse
import dataclasses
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
from kimi_k3_vl.ops.comm.gather import gather
from kimi_k3_vl.ops.comm.lamport import Inbox
from kimi_k3_vl.ops.core import launch
from kimi_k3_vl.ops.gemm import gemv
from kimi_k3_vl.ops.moe import experts, select_experts
from kimi_k3_vl.weights.shard import pad_to

SHAPES = (Shape(1), Shape(8), Shape(64))

Patches = Iterator[Any]


def module(model: Any, name: str) -> Any:
    return importlib.import_module(f".{name}", vars(inspect.getmodule(model))["__package__"])


def attentions(model: Any, kind: type) -> list[Any]:
    return [layer.attention for layer in model.layers if isinstance(layer.attention, kind)]


def without_pdl(model: Any) -> Patches:
    for owner in (launch, gemv, experts):
        yield patch.object(owner, "pdl", lambda: False)


def without_l2_prefetch(model: Any) -> Patches:
    for owner in (gemv, select_experts):
        yield patch.object(owner, "switch", lambda *_, **__: False)


def kda_rows_padded(model: Any) -> Patches:
    for kda in attentions(model, Kda):
        rows = len(kda.in_proj)
        yield patch.object(kda, "in_proj", pad_to(kda.in_proj, rows + -rows % 128))


def sharded_f_a(model: Any) -> Patches:
    """Each rank projects a share of `f_a`, and a launch of its own gathers the shares."""
    head, size, project = model.head, model.config.kda_head_dim, model.project
    share, rows = size // model.comm.size, len(attentions(model, Kda)[0].in_proj)
    exchange = OneShot(model.comm, 64, share, head.dtype, head.device)
    projected = head.new_empty(64, rows).normal_()  # The KDA kernel reads this in their place.

    def sharded(site: str, x: Tensor, weight: Tensor, *rest: Any, **more: Any) -> Tensor:
        if site != "kda_in":
            return project(site, x, weight, *rest, **more)
        project(site, x, weight[: rows - size + share], exchange.outbox)
        gather(exchange.gathered(len(x)))
        return projected[: len(x)]

    yield patch.object(model, "project", sharded)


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
    "the KDA projection padded to 128 rows": kda_rows_padded,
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
