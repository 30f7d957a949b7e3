"""The logprobs of a prompt's own tokens, without ever gathering or holding a chunk's logits.

Each rank reduces its share of the vocabulary, a few rows at a time, to a log-sum-exp, the target's
logit and its own top k. Only those are gathered and merged.
"""

import math

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.distributed.ranks import Ranks
from kimi_k3_vl.layers import heartbeat
from kimi_k3_vl.layers.output import LmHead, ModelOutput
from kimi_k3_vl.runner.request import Logprobs
from kimi_k3_vl.runner.scheduler.output import ScoredPrompt
from kimi_k3_vl.runner.transfer import Download, upload

_ROWS_AT_ONCE = 128


def score_prompt(
    ranks: Ranks, outputs: dict[int, ModelOutput], batch: Batch, prompt: ScoredPrompt
) -> Download:
    """Starts the work on the device. `read_scores` takes the result."""
    first = sum(batch.seq_lens[: prompt.context])
    targets = upload(prompt.targets, torch.int64, ranks.device)

    def gather(comm: Communicator) -> Tensor:
        output = outputs[comm.rank]
        rows = output.hidden[first : first + len(targets)]
        parts = zip(rows.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True)
        return comm.all_gather(torch.cat([_summary(output.head, *p, prompt.top_k) for p in parts]))

    summaries = ranks.run(gather)[0].transpose(0, 1)
    total = summaries[..., 0].logsumexp(1, keepdim=True)
    logits, ids = (part.flatten(1) for part in summaries[..., 2:].tensor_split(2, dim=2))
    top, places = logits.topk(min(prompt.top_k, logits.shape[1]))
    return Download(
        [summaries[..., 1].amax(1) - total[:, 0], top - total, ids.gather(1, places).int()]
    )


def read_scores(scores: Download) -> list[Logprobs]:
    rows = zip(*(x.tolist() for x in scores.wait()), strict=True)
    return [Logprobs(chosen, dict(zip(ids, top, strict=True))) for chosen, top, ids in rows]


def _summary(head: LmHead, x: Tensor, targets: Tensor, top_k: int) -> Tensor:
    """For each row: the log-sum-exp, the target's logit or -inf, the top logits, and their ids."""
    heartbeat.beat()
    logits = head.shard(x)
    share = logits.shape[1]
    first_id = head.comm.rank * share
    logits[:, max(0, head.vocab_size - first_id) :] = -math.inf
    places = targets[:, None] - first_id
    own = logits.gather(1, places.clamp(0, share - 1))
    own.masked_fill_((places < 0) | (places >= share), -math.inf)
    top, ids = logits.topk(min(top_k, share))
    return torch.cat([logits.logsumexp(1, keepdim=True), own, top, (ids + first_id).float()], 1)
