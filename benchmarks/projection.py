"""A projection of a step's time on two nodes of eight H200s. No cluster has been measured.

    kimi-k3 bench step --target tp8_moetp8ep1 --pp 2 --json tp8.json
    kimi-k3 bench step --target tp16_moetp4ep4 --collectives --json tp16.json
    python benchmarks/projection.py tp8.json tp16.json        # needs no GPU

`bench step` times a rank without its links. This runs the same step on torch's meta device, records
each exchange, and adds the time that others have published for an exchange of that kind and size.
Nothing is taken to overlap, and the host's work and the sampling are left out.
"""

import argparse
import functools
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_k3_vl import routing
from kimi_k3_vl.batch import Batch
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.bench.step import Shape
from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.config.deployment import Deployment, pages_for
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.config.topology import NETWORK_EXCHANGE_US
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.ops.core.launch import recording
from kimi_k3_vl.runner.memory.caches import LayerCaches
from kimi_k3_vl.runner.memory.partition import partitioned
from kimi_k3_vl.runner.memory.plan import MemoryPlan
from kimi_k3_vl.runner.scheduler.output import Capacity, Drafting
from kimi_k3_vl.weights.synthetic import SyntheticWeights

GPUS, GPUS_PER_NODE, GPU_BYTES = 16, 8, 143_771 << 20
META = torch.device("meta")

# These are microseconds on eight H200s with NVSwitch, by the whole buffer's bytes, from the data of
# NVIDIA's ai-dynamo/aiconfigurator.
NODE_BYTES = [kib << 10 for kib in (16, 64, 128, 256, 1024, 4096, 16384, 131072)]
NCCL_US = {
    "all-reduce": (18.3, 19.9, 21.4, 20.8, 26.1, 51.4, 122, 565),
    "all-gather": (12.3, 13.1, 14.6, 14.6, 17.0, 41.3, 66.9, 380),
    "reduce-scatter": (13.3, 13.0, 11.8, 13.2, 14.4, 30.4, 69.5, 376),
    "all-to-all": (7.3, 12.1, 9.8, 14.1, 16.2, 26.6, 73.4, 404),
}
PEER_ALL_REDUCE_US = {
    "TensorRT-LLM": (3.5, 4.6, 6.4, 10.1, 25.7, 47.5, 121, 563),
    "SGLang": (3.7, 5.0, 6.7, 8.0, 13.1, 32.1, 108, 563),
}
# Large all-reduces on 16 H100s over InfiniBand are from drmysore/nebius-h100-16gpu-benchmark.
# A small one takes `NETWORK_EXCHANGE_US`, from the trace of K3 on 16 H200s in mnmehta/kimi-k3.
NETWORK_BYTES, NETWORK_US = (16 << 10, 10**6, 10**7, 10**8, 10**9), (88, 157, 647, 4520)
# No clean measurement of a send between nodes was found, so this latency is an estimate. Each GPU
# has a port of 400 Gb/s.
HOP_US, PORT_BYTES_PER_US = (20, 50), 46_000

Row = dict[str, Any]


class Exchange(NamedTuple):
    kind: str  # It is a key of `NCCL_US`, or "send" for a hop between stages.
    nbytes: int  # A collective counts its whole buffer.


@dataclass
class Recorder(Loopback):
    """Without peer memory, each exchange of the decode path is one call here, with its payload."""

    exchanges: list[Exchange] = field(default_factory=list)

    def all_reduce(self, x: Tensor) -> Tensor:
        self.exchanges.append(Exchange("all-reduce", x.nbytes))
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        self.exchanges.append(Exchange("reduce-scatter", x.nbytes))
        return x[0]

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        self.exchanges.append(Exchange("all-gather", x.nbytes * self.size))
        return x.new_empty(self.size, *x.shape) if out is None else out

    def all_to_all(self, x: Tensor) -> Tensor:
        self.exchanges.append(Exchange("all-to-all", x.nbytes))
        return x


@functools.cache
def stage_models(
    directory: Path, target: str, stages: int, kv_dtype: str = "auto", dcp_size: int = 1
) -> tuple[Deployment, list[Any]]:
    """The layers are split as `bench step` splits them on an H200."""
    mapping = replace(routing.target_mapping(target), pp_size=stages, dcp_size=dcp_size)
    deployment = Deployment(ModelConfig.load(directory), mapping, "sm_90", kv_dtype=kv_dtype)
    deployment = partitioned(MemoryPlan(directory, Options(), deployment, GPU_BYTES)).deployment
    model_class, weights = routing.target_class(target), SyntheticWeights(deployment.config)
    return deployment, [
        model_class(deployment, weights, Recorder(mapping.tp_size, peer_memory=False), META, stage)
        for stage in range(stages)
    ]


def record(deployment: Deployment, models: list[Any], shape: Shape) -> list[list[Exchange]]:
    """Each stage's exchanges in one step, up to the send that ends its part."""
    requests, pages = shape.requests, pages_for(shape.context)
    tokens = requests * shape.tokens
    ids = torch.empty(tokens, dtype=torch.int32, device=META)
    cached = (shape.context - shape.tokens,) * requests if shape.prefills else ()
    column, table = ids[:requests], ids.new_empty(requests, pages)
    batch = Batch(ids, (shape.tokens,) * requests, cached, column, table, column)
    drafting = Drafting(shape.tokens, 0, requests) if batch.verifies else None
    capacity = Capacity(requests, requests * pages, shape.context, tokens, 0, drafting)
    recorded, sent = [], None
    for model in models:
        model.comm.exchanges = exchanges = []
        caches = LayerCaches(CacheSpec.of(deployment, model.stage), capacity, META)
        output = model.forward(batch, caches.recording(tokens * batch.verifies), sent)
        if model.stage.is_last:
            output.logits(batch)
        sent = ids[: len(output.last_rows(batch))] if model.stage.is_last else output.hidden
        recorded.append(exchanges + [Exchange("send", sent.nbytes)] * (len(models) > 1))
    return recorded


def interpolate(nbytes: int, sizes: Any, microseconds: Any) -> float:
    """It is flat below the smallest size, and keeps the bandwidth of the largest above it."""
    return float(np.interp(nbytes, sizes, microseconds)) * max(1, nbytes / sizes[-1])


def link_us(exchange: Exchange, ranks: int, peer_memory: bool) -> tuple[float, float]:
    """A low and a high estimate of one exchange in a group of `ranks`."""
    kind, nbytes = exchange
    if kind == "send":
        times = [latency + nbytes / PORT_BYTES_PER_US for latency in HOP_US]
    elif ranks > GPUS_PER_NODE:
        # An all-gather or a reduce-scatter moves the bytes of an all-reduce of half its size.
        moved = nbytes if kind == "all-reduce" else nbytes // 2
        curves = ((latency, *NETWORK_US) for latency in NETWORK_EXCHANGE_US)
        times = [interpolate(moved, NETWORK_BYTES, curve) for curve in curves]
    elif peer_memory:
        # In a gather each rank writes its part to every peer, as in a one-shot sum of that part.
        moved = nbytes if kind == "all-reduce" else nbytes // ranks
        times = [interpolate(moved, NODE_BYTES, curve) for curve in PEER_ALL_REDUCE_US.values()]
    else:
        times = [interpolate(nbytes, NODE_BYTES, NCCL_US[kind])]
    return min(times), max(times)


def project(row: Row, directory: Path) -> Row | str:
    """The projection of one row of `bench step`, or the reason why there is none."""
    ranks, stage_ms = routing.target_mapping(row["target"]).tp_size, row["stage_ms"]
    if "ms" not in row:
        return "a drafter's exchanges are not recorded"
    if ranks * len(stage_ms) != GPUS:
        return f"it runs on {ranks * len(stage_ms)} GPUs, not {GPUS}; see --pp"
    shape = Shape.parse(f"{row['step']}@{row['context']}", 0, ModelConfig.load(directory))
    tokens = shape.requests * shape.tokens
    peer_memory = row["exchanges"] == "peer memory" and tokens <= MAX_WIDE_TOKENS
    if peer_memory and ranks > GPUS_PER_NODE:
        return "two Hopper nodes share no memory; time it with --collectives"
    kv_dtype, dcp_size = row.get("kv_dtype", "auto"), row.get("dcp_size", 1)
    with recording(), torch.inference_mode():
        models = stage_models(directory, row["target"], len(stage_ms), kv_dtype, dcp_size)
        recorded = record(*models, shape)

    def time(exchange: Exchange) -> tuple[float, float]:
        """Only the ranks that share a cache take part in an all-to-all."""
        return link_us(exchange, dcp_size if exchange.kind == "all-to-all" else ranks, peer_memory)

    links = np.array([np.sum(list(map(time, stage)), 0) for stage in recorded])
    cache = f", DCP{dcp_size}" * (dcp_size > 1) + ", FP8" * (kv_dtype == "fp8")
    stages = np.array(stage_ms)[:, None] + links / 1000
    return {key: row[key] for key in ("target", "step", "context")} | {
        "layout": f"TP{ranks}" + f"×PP{len(stage_ms)}" * (len(stage_ms) > 1) + cache,
        "exchanges": sum(map(len, recorded)),
        "measured_ms": row["ms"],
        "projected_link_ms": (links.sum(0) / 1000).round(3).tolist(),
        "projected_ms": stages.sum(0).round(3).tolist(),
        # With a step in flight for each stage, one ends as often as the slowest stage does.
        "projected_tokens_per_s": sorted((1000 * tokens / stages.max(0)).round().tolist()),
    }


def print_table(rows: list[Row]) -> None:
    print("A projection for 2×8 H200 from published link times, not a measurement of a cluster.\n")
    print(
        "| Layout | Target | Step | Measured without links, ms | Exchanges | Projected links, ms "
        "| Projected step, ms | Projected tokens/s with every stage busy |"
    )
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for row in rows:
        links, step = (span(row[key], ".1f") for key in ("projected_link_ms", "projected_ms"))
        print(
            f"| {row['layout']} | `{row['target']}` | `{row['step']}@{row['context']}` "
            f"| {row['measured_ms']:.1f} | {row['exchanges']} | {links} | {step} "
            f"| {span(row['projected_tokens_per_s'], ',.0f')} |"
        )


def span(ends: list[float], style: str) -> str:
    return " to ".join(dict.fromkeys(format(end, style) for end in ends))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, help="of `bench step --json` or versus.py")
    parser.add_argument("--model", type=Path, default=REAL_SIZE, help="as `bench step` was given")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    args = parser.parse_args(argv)
    rows, left_out = [], []
    for path in args.files:
        try:
            for row in json.loads(path.read_bytes()):
                if isinstance(result := project(row, args.model), str):
                    left_out.append(f"Left out {row['target']} {row['step']}: {result}.")
                else:
                    rows.append(result)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot take rows of `bench step` from {path}: {error!r}")
    if not rows:
        parser.error("\n".join(["there is nothing to project", *left_out]))
    print_table(rows)
    if left_out:
        print("", *left_out, sep="\n")
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
