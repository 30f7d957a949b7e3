"""Kimi Delta Attention over pooled state."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.batch import Batch, KdaCache
from kimi_k3_vl.checkpoint import CheckpointError
from kimi_k3_vl.layers.shard import Shard, pad_to
from kimi_k3_vl.ops.kda_decode import KdaCore, kda_decode
from kimi_k3_vl.ops.kda_verify import kda_verify
from kimi_k3_vl.ops.mailbox import share_of


class Kda:
    def __init__(self, shard: Shard, name: str) -> None:
        config = shard.config
        rows = [shard.heads(f"{name}.{part}_proj.weight") for part in "qkvg"]
        rows += [shard.whole(f"{name}.f_a_proj.weight"), shard.heads(f"{name}.b_proj.weight")]
        self.in_proj = pad_to(torch.cat(rows), share_of(sum(map(len, rows)), 1))
        self.out_proj = shard.heads(f"{name}.o_proj.weight", axis=1)
        a_log = shard.whole(f"{name}.A_log")
        if not a_log.is_meta and a_log[config.kda_heads :].any():
            raise CheckpointError(
                f"{config.tensor_prefix}{name}.A_log has values past its {config.kda_heads} heads; "
                "it must hold one value a head, then zeros"
            )
        self.core = KdaCore(
            conv=torch.cat([shard.heads(f"{name}.{part}_conv1d.weight")[:, 0] for part in "qkv"]),
            f_b=shard.heads(f"{name}.f_b_proj.weight"),
            decay_rate=a_log[: config.kda_heads].view(shard.size, -1)[shard.rank].exp(),
            dt_bias=shard.heads(f"{name}.dt_bias"),
            norm=shard.whole(f"{name}.o_norm.weight"),
            decay_bound=config.decay_bound,
            eps=config.eps,
        )

    def __call__(self, x: Tensor, batch: Batch, cache: KdaCache) -> Tensor:
        """This rank's partial output."""
        return F.linear(self.attend(F.linear(x, self.in_proj), batch, cache), self.out_proj)

    def attend(self, projected: Tensor, batch: Batch, cache: KdaCache) -> Tensor:
        slots = batch.state_slots
        outputs = [
            self.prefill(projected[rows], cache, slots[request, None], fresh=not cached)
            for request, rows, cached in batch.contexts()
        ]
        if batch.num_contexts < len(slots):
            rows = slice(batch.num_ctx_tokens, None)
            path = self.verify if batch.verifies else self.decode
            outputs.append(path(projected[rows], cache, slots[batch.num_contexts :]))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def decode(self, projected: Tensor, cache: KdaCache, slots: Tensor) -> Tensor:
        return kda_decode(projected, self.core, cache, slots)

    def verify(self, projected: Tensor, cache: KdaCache, slots: Tensor) -> Tensor:
        return kda_verify(projected, self.core, cache, slots)

    def prefill(self, projected: Tensor, cache: KdaCache, slot: Tensor, fresh: bool) -> Tensor:
        """One request's tokens. A fresh request ignores whatever its slot holds."""
        core = self.core
        raw, gate, f_a, b = core.split(projected)
        history, state = cache.conv[slot][0], cache.state[slot][0]
        if fresh:
            history, state = torch.zeros_like(history), torch.zeros_like(state)
        inputs = torch.cat([history.T, raw])
        q, k, v = core.heads(inputs.unfold(0, core.conv.shape[1], 1))
        # A chunk's decay is split into two factors, each of which must stay within e^±80.
        chunk = max(1, min(16, int(80 / -core.decay_bound)))
        o, state = _delta_rule(q, k, v, core.log_decay(f_a), b.float().sigmoid(), state, chunk)
        cache.conv[slot], cache.state[slot] = inputs[len(raw) :].T[None], state[None]
        return core.output(o, gate)


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """The gated delta rule in chunks. Inputs are [tokens, heads, dim]; `state` is value by key."""
    tokens = len(q)
    q, k, v, log_decay, beta = (  # [chunks, heads, chunk, dim]; a token of zeros changes nothing
        pad_to(x, -(-tokens // chunk) * chunk).unflatten(0, (-1, chunk)).transpose(1, 2)
        for x in (q, k, v, log_decay, beta[..., None])
    )
    total = log_decay.cumsum(2)
    middle, end = total[:, :, chunk // 2, None], total[:, :, -1:]
    later, earlier = (total - middle).exp(), (k * (middle - total).exp()).mT
    overlap = (beta * k * later) @ earlier
    right = beta * torch.cat([v, k * total.exp()], -1)
    solved = torch.linalg.solve_triangular(overlap.tril(-1), right, upper=False, unitriangular=True)
    fresh_values, state_keys = solved.chunk(2, -1)
    attention, state_queries = ((q * later) @ earlier).tril(), q * total.exp()
    end_keys, end_decay = k * (end - total).exp(), end.exp()
    outputs = []
    for i in range(len(q)):
        innovation = fresh_values[i] - state_keys[i] @ state.mT
        outputs.append(torch.baddbmm(attention[i] @ innovation, state_queries[i], state.mT))
        state = torch.baddbmm(state * end_decay[i], innovation.mT, end_keys[i])
    return torch.cat(outputs, 1).transpose(0, 1)[:tokens], state
