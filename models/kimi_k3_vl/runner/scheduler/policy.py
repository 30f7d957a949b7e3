"""Who gets a place in a step: microbatches of decoding requests, and prompts' shares of it."""

from kimi_k3_vl.runner.scheduler.running import RunningRequest

_OLDEST_SHARE = 4  # The oldest prompt gets at least this fraction of a step, so it never starves.


def microbatch(
    generating: list[RunningRequest], step: int, stages: int, may_be_empty: bool
) -> list[RunningRequest]:
    """Divides the decoding requests into as many groups as there are stages, which take turns.

    A request is ready once its last step has had time to leave the pipeline. If none is, and the
    step has no other work, it takes those that have waited longest, and waits for them on the
    device.
    """
    ready = [seq for seq in generating if seq.last_step <= step - stages]
    if not ready and generating and not may_be_empty:
        oldest = min(seq.last_step for seq in generating)
        ready = [seq for seq in generating if seq.last_step == oldest]
    if not ready or stages == 1:
        return ready
    ready.sort(key=lambda seq: seq.last_step)
    ahead = {seq.last_step for seq in generating if seq.last_step > ready[-1].last_step}
    even = -(-len(generating) // stages)
    return ready[: min(even, -(-len(ready) // (stages - len(ahead))))]


def share_budget(remaining: list[int], budget: int) -> list[int]:
    """Each prompt's tokens in this step, by shortest remaining first. The oldest is listed
    first."""
    shares = [min(remaining[0], budget // _OLDEST_SHARE), *[0] * (len(remaining) - 1)]
    budget -= shares[0]
    for index in sorted(range(len(remaining)), key=remaining.__getitem__):
        extra = min(remaining[index] - shares[index], budget)
        shares[index] += extra
        budget -= extra
    return shares


def whole_prompts(prefilling: list[RunningRequest], budget: int) -> list[int]:
    """Without chunked prefill, prompts go whole and in order.

    A preempted request may have outgrown a step, so it is chunked whatever the setting.
    """
    shares = [0] * len(prefilling)
    for index, seq in enumerate(prefilling):
        remaining = seq.context_len - seq.cached
        if remaining > budget and not seq.request.num_generated:
            break
        shares[index] = min(remaining, budget)
        budget -= shares[index]
    return shares
