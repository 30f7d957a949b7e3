"""The residual update outside the decode path, fused and unfused, at the real width.

    python benchmarks/attn_res.py

Each figure is the mean of a whole step's 186 updates, replayed as a graph, in microseconds.
"""

import functools

import torch

from kimi_k3_vl.bench import REAL_SIZE, timing
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.layers.attn_res import AttnResNorm, AuxLayers, ResidualStream
from kimi_k3_vl.ops.comm.lamport import Inbox

FORMS = ("unfused", "per_token", "persistent")


def updates(
    config: ModelConfig, blends: list[AttnResNorm], output: torch.Tensor, form: str
) -> None:
    stream = ResidualStream(config, AuxLayers(), len(output), output)
    stream.embedded.copy_(output)
    for blend in blends:
        stream.add(Inbox.of(output), blend, form)


def main() -> None:
    config = ModelConfig.load(REAL_SIZE)
    normal = functools.partial(torch.randn, device="cuda")
    hidden, block, count = config.hidden_size, 2 * config.attn_res_block_size, 2 * config.num_layers
    blends = [
        AttnResNorm(normal(hidden) / hidden**0.5, normal(hidden).bfloat16(), (i + 1) % block == 0)
        for i in range(count)
    ]
    print("rows", *FORMS, sep="\t")
    for rows in (1, 8, 16, 32, 64, 512):
        step = functools.partial(updates, config, blends, normal(rows, hidden).bfloat16())
        times = [timing.median_ms(timing.captured(functools.partial(step, f)), 5) for f in FORMS]
        print(rows, *(f"{1000 * ms / count:.1f}" for ms in times), sep="\t")


if __name__ == "__main__":
    main()
