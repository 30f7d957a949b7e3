"""Train the demo model from nothing: `python -m examples.train_demo OUT`.

Writes OUT/stored, which is what the package holds, and OUT/demo in the published format.
"""

import argparse
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

from examples.train_demo import data
from examples.train_demo.network import Network, initial_weights
from examples.train_demo.optimizer import Optimizer
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.demo import STORED, phrases, tasks
from kimi_k3_vl.weights import narrow

DEVICE = torch.device("cuda" if torch.cuda.device_count() else "cpu")
REPORTS = 10
WARM_UP_STEPS = 100
# cuDNN is left out because it compiles a plan for every shape.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def on_device(batch: data.Batch) -> dict[str, Tensor]:
    return {key: torch.tensor(array, device=DEVICE) for key, array in batch.items()}


def run(network: Network, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    with torch.autocast(DEVICE.type, torch.bfloat16, cache_enabled=False), sdpa_kernel(ATTENTION):
        return network(batch)


def make_step(
    network: Network, batch: dict[str, Tensor]
) -> tuple[Callable[[], None], Optimizer, Tensor]:
    """A step on whatever `batch` then holds, as one CUDA graph. Also returns its two losses."""
    # A classifier on the pictures' embeddings teaches the tower before the text model reads it.
    classes = len(phrases.COLOURS) * len(phrases.SHAPES)
    probe = torch.zeros(classes, network.config.hidden_size, device=DEVICE)
    trained = {k: w for k, w in network.weights.items() if "correction_bias" not in k}
    trained = {k: w.requires_grad_() for k, w in (trained | {"probe.lm_head": probe}).items()}
    optimizer, losses = Optimizer(trained), torch.zeros(2, device=DEVICE)

    def step() -> None:
        for weight in trained.values():
            weight.grad = None
        logits, pictures = run(network, batch)
        text = F.cross_entropy(logits.flatten(0, 1).float(), batch["targets"].flatten())
        vision = F.cross_entropy(F.linear(pictures.float(), probe), batch["labels"])
        (text + 0.1 * vision).backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 0.5)
        optimizer.step()
        losses.lerp_(torch.stack([text, vision]).detach(), 0.02)
        for name, load in network.loads.items():
            network.weights[name] += 2e-4 * (load.mean() - load).sign()

    if DEVICE.type == "cpu":
        return step, optimizer, losses
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    graph.step = step  # keeps alive the tensors that the graph reads
    return graph.replay, optimizer, losses


@torch.no_grad()
def score(network: Network, held_out: dict[str, dict[str, Tensor]]) -> str:
    """The share of cases in which every token of every reply is the likeliest."""
    scores = []
    for task, batch in held_out.items():
        right = run(network, batch)[0].argmax(-1) == batch["targets"]
        right = (right | (batch["targets"] == data.IGNORED)).all(1)
        scores.append(f"{task} {right.float().mean():.1%}")
    return ", ".join(scores)


def train(out: Path, seconds: float, rows: int, cases: int, seed: int) -> None:
    stored = out / "stored"
    stored.mkdir(parents=True, exist_ok=True)
    for path in STORED.glob("*.json"):
        shutil.copyfile(path, stored / path.name)
    config = ModelConfig.load(stored)
    data.write_vocabulary(stored, size=config.raw["bos_token_id"])
    workers = max(0, (os.cpu_count() or 1) - 2)
    batches = iter(
        DataLoader(data.Batches(stored, rows, seed), None, num_workers=workers, collate_fn=dict)
    )
    torch.manual_seed(seed)
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.enabled = False  # torch's own depthwise convolution needs no plan
    network = Network(config, {k: w.to(DEVICE) for k, w in initial_weights(config).items()})
    encoder = data.Encoder(stored)
    held_out = {task: on_device(data.held_out_batch(encoder, task, cases)) for task in tasks.TASKS}
    batch = on_device(next(batches))
    step, optimizer, losses = make_step(network, batch)

    start, steps = time.monotonic(), 0
    for report in range(1, REPORTS + 1):
        while (done := (time.monotonic() - start) / seconds) < report / REPORTS:
            for key, array in next(batches).items():
                batch[key].copy_(torch.from_numpy(array))
            steps += 1
            optimizer.set_rate(min(steps / WARM_UP_STEPS, 1, (1 - done) / 0.6))
            step()
        # What is scored is what is stored, after its rounding to int8 and MXFP4.
        compressed = narrow.compress(network.weights)
        save_file(compressed, stored / narrow.FILE)
        rounded = {k: w.to(DEVICE) for k, w in narrow.decompress(compressed).items()}
        print(
            f"{done * seconds:.0f} s, {steps} steps, loss {losses[0]:.4f} and {losses[1]:.4f}:",
            score(Network(config, rounded), held_out),
            flush=True,
        )
    narrow.publish(stored, out / "demo")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m examples.train_demo", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--seconds", type=float, default=140, help="of training, by the clock")
    parser.add_argument("--rows", type=int, default=24, help="conversations in a step")
    parser.add_argument("--cases", type=int, default=200, help="held-out cases of each task")
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
