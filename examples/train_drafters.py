"""Train the demo model's drafters on its frozen taps: `python -m examples.train_drafters OUT`.

Writes OUT/dspark and OUT/dflash. The labels are the tasks' own replies, which the demo model gives.
"""

import argparse
import itertools
import math
import shutil
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from examples.train_demo import data
from examples.train_demo.network import Network
from examples.train_demo.optimizer import Optimizer
from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.demo import DRAFTERS, STORED
from kimi_k3_vl.ops.core.maths import rms_norm
from kimi_k3_vl.ops.spec.draft_append import Rope
from kimi_k3_vl.ops.spec.draft_attend import furthest
from kimi_k3_vl.weights import narrow

DEVICE = torch.device("cuda" if torch.cuda.device_count() else "cpu")
ROWS, ANCHORS = 16, 32  # A step has this many conversations, and each this many blocks.
PATIENCE = 4  # Each later draft weighs e^(-1/4) of the one before.


@torch.no_grad()
def record(target: Network, count: int, seed: int) -> dict[str, Tensor]:
    """Conversations, the token that the target generates after each position, and its taps."""
    parts = []
    for batch in itertools.islice(data.Batches(STORED, ROWS, seed), count // ROWS):
        batch = {key: torch.tensor(array, device=DEVICE) for key, array in batch.items()}
        target(batch)
        parts.append((batch["ids"], batch["targets"], torch.stack(target.mixtures, 2)))
    return dict(zip(("ids", "next", "taps"), map(torch.cat, zip(*parts, strict=True)), strict=True))


class Student:
    """A drafter's forward pass over many blocks of each conversation at once."""

    def __init__(self, config: DrafterConfig, target: Network) -> None:
        self.config, self.weights = config, {}
        self.embedding = target.weights["language_model.model.embed_tokens.weight"]
        self.head = target.weights["language_model.lm_head.weight"]
        self.rope = Rope(torch.tensor(config.frequencies, device=DEVICE), config.amplitude)
        for name, shape in config.tensors():
            small = name.endswith(("o_proj.weight", "down_proj.weight", "w2.weight"))
            weight = torch.randn(shape) * (0.3 if small else 1) / math.sqrt(shape[-1])
            weight = weight if len(shape) > 1 else torch.ones(shape)
            self.weights[name] = weight.to(DEVICE).requires_grad_()

    def linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"])

    def norm(self, x: Tensor, name: str) -> Tensor:
        return rms_norm(x, self.weights[f"{name}.weight"], self.config.eps)

    def heads(self, x: Tensor, name: str, positions: Tensor | None = None) -> Tensor:
        x = self.linear(x, f"{name}_proj").unflatten(2, (-1, self.config.head_dim))
        if positions is not None:
            x = self.rope.rotate(self.norm(x, f"{name}_norm"), positions[..., None])
        return x.transpose(1, 2)

    def __call__(self, taps: Tensor, anchors: Tensor, previous: Tensor) -> Tensor:
        """`anchors` [rows, blocks] are positions, and `previous` the token before each draft."""
        config, size = self.config, self.config.block
        context = self.norm(self.linear(taps[:, :, config.taps].flatten(2), "fc"), "hidden_norm")
        y = self.embedding[F.pad(previous[..., :1], (0, size - 1), value=config.mask_token)]
        y, order = y.flatten(1, 2), torch.arange(context.shape[1], device=DEVICE)
        queries = (anchors[..., None] + order[:size]).flatten(1)
        keys = torch.cat([order.expand(len(y), -1), queries], 1)
        # A block sees itself, and the context before its anchor: the anchor's taps hold the answer.
        blocks = torch.arange(y.shape[1], device=DEVICE) // size
        own = (blocks[:, None] == blocks).expand(len(y), -1, -1)
        allowed = torch.cat([order < anchors[:, blocks, None], own], 2)
        distance = queries[..., None] - keys[:, None]
        for index, (behind, ahead) in enumerate(map(furthest, config.windows)):
            layer, attention = f"layers.{index}", f"layers.{index}.self_attn"
            x = self.norm(y, f"{layer}.input_layernorm")
            both, group = torch.cat([context, x], 1), config.heads // config.kv_heads
            out = F.scaled_dot_product_attention(
                self.heads(x, f"{attention}.q", queries),
                self.heads(both, f"{attention}.k", keys).repeat_interleave(group, 1),
                self.heads(both, f"{attention}.v").repeat_interleave(group, 1),
                (allowed & (distance <= behind) & (-distance <= ahead))[:, None],
            )
            y = y + self.linear(out.transpose(1, 2).flatten(2), f"{attention}.o_proj")
            x = self.norm(y, f"{layer}.post_attention_layernorm")
            gate, up = (self.linear(x, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
            y = y + self.linear(F.silu(gate) * up, f"{layer}.mlp.down_proj")
        hidden = self.norm(y, "norm").unflatten(1, (-1, size))[:, :, config.first_slot :]
        logits = F.linear(hidden, self.head)
        if config.markov_rank:
            embedded = F.embedding(previous, self.weights["markov_head.markov_w1.weight"])
            logits = logits + self.linear(embedded, "markov_head.markov_w2")
        return logits


def train(student: Student, recorded: dict[str, Tensor], steps: int) -> None:
    optimizer, offsets = Optimizer(student.weights), torch.arange(student.config.drafts).to(DEVICE)
    ids, following = recorded["ids"], F.pad(recorded["next"], (0, len(offsets)), value=data.IGNORED)
    odds = (recorded["next"] != data.IGNORED) + 1e-9
    for step in range(steps):
        rows = torch.randint(len(ids), (ROWS,), device=DEVICE)
        anchors = torch.multinomial(odds[rows], ANCHORS)
        places = anchors[..., None] + offsets
        labels = following[rows[:, None, None], places]
        counted = (labels != data.IGNORED).cumprod(2)
        previous = ids[rows[:, None, None], places.clamp(max=ids.shape[1] - 1)]
        logits = student(recorded["taps"][rows], anchors, previous)
        losses = F.cross_entropy(logits.flatten(0, 2), labels.flatten(), reduction="none")
        shares = (counted * (-offsets / PATIENCE).exp()).flatten()
        loss = (losses * shares).sum() / shares.sum()
        for weight in student.weights.values():
            weight.grad = None
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.weights.values(), 1)
        optimizer.set_rate(min((step + 1) / 20, 1, (1 - step / steps) / 0.6))
        optimizer.step()
        if (step + 1) % max(1, steps // 10) == 0:
            run = ((logits.argmax(-1) == labels) * counted).cumprod(2).sum(2).float().mean()
            print(f"step {step + 1}: loss {loss:.3f}, {run:.2f} drafts right in a row", flush=True)


def main(out: Path, drafters: list[str], conversations: int, steps: int, seed: int) -> None:
    torch.manual_seed(seed)
    torch.set_float32_matmul_precision("high" if DEVICE.type == "cuda" else "highest")
    stored = narrow.decompress(load_file(STORED / narrow.FILE, device="cpu"))
    target = Network(ModelConfig.load(STORED), {k: w.to(DEVICE) for k, w in stored.items()})
    recorded = record(target, conversations, seed)
    for source in map(DRAFTERS.get, drafters):
        student = Student(DrafterConfig.load(source), target)
        train(student, recorded, steps)
        (out / source.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / "config.json", out / source.name / "config.json")
        rounded = {name: w.detach().bfloat16().cpu() for name, w in student.weights.items()}
        save_file(rounded, out / source.name / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m examples.train_drafters", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--drafters", nargs="+", choices=DRAFTERS, default=list(DRAFTERS))
    parser.add_argument("--conversations", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
