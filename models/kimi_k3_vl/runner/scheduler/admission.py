"""Starting a request: its slot and pages, and the prefix that it need not compute."""

import bisect
from collections.abc import Iterable

from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, pages_for
from kimi_k3_vl.runner.request import Request
from kimi_k3_vl.runner.scheduler.block_pool import BlockPool
from kimi_k3_vl.runner.scheduler.output import SchedulerOutput
from kimi_k3_vl.runner.scheduler.prefix_cache import PrefixCache
from kimi_k3_vl.runner.scheduler.running import RunningRequest


def admit(
    request: Request, running: Iterable[RunningRequest], slots: BlockPool, cache: PrefixCache,
    plan: SchedulerOutput,
) -> RunningRequest | None:  # fmt: skip
    """Takes pages for the whole prompt, or returns None if there are too few.

    The prefix comes from the cache, or from a leader: a running request that is about to prefill
    more of it. The follower shares the leader's pages, and starts from its state at their end.
    """
    length, match = len(request.tokens), cache.match(request)
    leader, common = _leader(request, running, cache.enabled, match.usable)
    shared = [cache.pages.by_key[key] for key in match.keys[: match.usable]]
    shared = leader.pages[:common] if leader else shared
    # Without room for one more token, it could be preempted before its first, again and again.
    fresh, free = pages_for(length + 1) - len(shared), cache.pages.free
    if fresh > len(free) or fresh + sum(page in free for page in shared) > len(free):
        return None
    if request.cached_tokens is None:
        request.cached_tokens = len(shared) * TOKENS_PER_PAGE if cache.enabled else 0
        if not leader:
            cache.count_miss(match)
    pages = [*map(cache.pages.share, shared), *(cache.take_page() for _ in range(fresh))]
    seq = RunningRequest(request, slots.take(), pages, length, len(shared) * TOKENS_PER_PAGE)
    # One checkpoint is the prompt's last whole page. The other is where it leaves the cached
    # pages, since other prompts may leave there too.
    if seq.cached < (branch := match.known * TOKENS_PER_PAGE):
        seq.branches.add(branch)
    for checkpoint in (branch, len(match.keys) * TOKENS_PER_PAGE):
        if checkpoint > seq.cached:
            seq.checkpoints[checkpoint] = []
    if leader:
        seq.leader = leader
        leader.checkpoints.setdefault(seq.cached, []).append(seq)
        leader.branches.add(seq.cached)
    elif match.usable:
        plan.restores.append((cache.resume(seq, match), seq.slot))
    return seq


def _leader(
    request: Request, running: Iterable[RunningRequest], reuse: bool, cached_pages: int
) -> tuple[RunningRequest | None, int]:
    """The request that has yet to prefill the most pages of this prompt, and their number.

    With reuse off, only the choices of one call share.
    """
    best, most, params = None, cached_pages, request.params
    if params.prompt_logprobs is not None or not (reuse or params.n > 1):
        return best, most
    for seq in running:
        if seq.prefilling and (reuse or seq.request.tokens is request.tokens):
            ours = request.page_keys(len(request.tokens) - 1)
            theirs = seq.request.page_keys(seq.context_len)
            # The keys are a hash chain, so once they differ they never agree again.
            pages = range(min(len(ours), len(theirs)))
            common = bisect.bisect_left(pages, True, key=lambda page: ours[page] != theirs[page])
            if common > max(most, seq.cached // TOKENS_PER_PAGE):
                best, most = seq, common
    return best, most
