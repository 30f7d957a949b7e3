"""The start-up log's account of what an engine runs."""

import torch

from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.runner.executor.worker import Worker


def summary(worker: Worker, options: Options, has_tokenizer: bool) -> str:
    deployment, capacity, ranks = worker.deployment, worker.capacity, worker.ranks
    device, ops, last = "cpu", "torch references", worker.stages[-1]
    if deployment.arch != "cpu":
        name, used = torch.cuda.get_device_name(ranks.device), torch.cuda.memory_allocated()
        device = f"{ranks.device} ({name}, {deployment.arch}, {used / 1e9:.1f} GB in use)"
        sizes = last.graphs.sizes((1, None)) if last.graphs else []
        ops = f"kernels, in CUDA graphs at batch sizes {sizes}" if sizes else "kernels"
        if last.piecewise:
            ops += f", with prompts of up to {max(last.piecewise)} tokens in piecewise graphs"
    lines = [
        f"target {worker.name} on {device} in {deployment.dtype}, {ranks.description}, "
        f"running {ops}"
    ]
    if len(deployment.stages) > 1:
        lines.append(f"pipeline of {', '.join(map(str, deployment.stages))}")
    if capacity.drafting:
        lines.append(f"{deployment.drafter}, for up to {capacity.drafting.requests} requests")
    states = capacity.slots + capacity.snapshots
    specs = (CacheSpec.of(deployment, stage) for stage in deployment.stages)
    size = max(capacity.pages * spec.page_bytes + states * spec.slot_bytes for spec in specs)
    reuse = f"on, with {capacity.snapshots} snapshots" if capacity.snapshots else "off"
    overlap = "off" if options.disable_overlap_scheduler else "on"
    lines += [
        f"cache of {capacity.pages * TOKENS_PER_PAGE} tokens and {states} KDA states, "
        f"{size / 1e9:.2f} GB a rank; prefix reuse {reuse}",
        f"MLA's pages are in {CacheSpec.of(deployment).page_format}",
        f"max_seq_len {capacity.max_seq_len}, max_batch_size {capacity.slots}, "
        f"max_num_tokens {capacity.max_num_tokens}; overlap scheduler {overlap}",
        f"prompts are {'text or token ids' if has_tokenizer else 'token ids: no tokenizer'}",
    ]
    return "\n".join(f"  {line}" for line in lines)
