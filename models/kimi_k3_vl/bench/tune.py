"""Tuning a target: sweep its tilings on a few layers, then confirm the winners on whole steps."""

import copy
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kimi_k3_vl import routing
from kimi_k3_vl.bench import timing
from kimi_k3_vl.bench.step import RankBench, Shape
from kimi_k3_vl.bench.sweep import Step, Sweep
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.config.tilings import Tilings
from kimi_k3_vl.layers.moe import LatentMoe
from kimi_k3_vl.ops.core.launch import multiprocessors
from kimi_k3_vl.ops.spec.draft_paging import DraftRows
from kimi_k3_vl.runner.executor.inputs import Inputs
from kimi_k3_vl.weights.synthetic import SyntheticWeights

Report = Callable[[str], None]

# The first tiles are timed at both ends, since one token is a large part of their steps.
_COUNTS = {8: (1, 8), 16: (9, 16)}
_SLOWEST = 1.005  # A tile's winners may not slow any of its whole steps by more than this ratio.
_REPEATS = 9


def tune(
    deployment: Deployment, layers: int, tiles: Sequence[int], sites: Collection[str],
    report: Report,
) -> Tilings:  # fmt: skip
    """The target's tilings, with the winners of each tile whose whole steps they made faster."""
    short = _first_layers(deployment, layers)
    before, after = _sweep(short, tiles, sites, report)
    changed = [
        tile
        for tile in tiles
        if any(each[tile] != before.sites[site][tile] for site, each in after.sites.items())
    ]
    if not changed:
        return before
    counts = [count for tile in changed for count in _counts(tile)]
    whole = short if deployment.drafter else deployment  # A drafter's pass runs no layer.
    stages = [_whole_steps(whole, stage.index, counts, (before, after)) for stage in whole.stages]
    times = torch.tensor(stages).sum(0)
    for tile in changed:
        ratios = []
        for count in _counts(tile):
            old, new = times[counts.index(count)].tolist()
            ratios.append(new / old)
            report(f"a whole step of {count}: {old:.3f} ms before, {new:.3f} ms after")
        kept = statistics.geometric_mean(ratios) < 1 and max(ratios) < _SLOWEST
        report(f"tile {tile}: the winners are {'kept' if kept else 'dropped'}")
        for site in after.sites if kept else ():
            before.set(site, tile, after.sites[site][tile])
    return before


def _counts(tile: int) -> tuple[int, ...]:
    return _COUNTS.get(tile, (tile,))


def _first_layers(deployment: Deployment, count: int) -> Deployment:
    """One short stage, whose residual updates blend as many blocks as the whole model's do."""
    config = deployment.config.first_layers(count)
    block_size = -(-config.num_layers // deployment.config.num_attn_res_blocks)
    return replace(
        deployment,
        config=replace(config, attn_res_block_size=block_size),
        mapping=replace(deployment.mapping, pp_size=1, pp_partition=None),
    )


def _sweep(
    deployment: Deployment, tiles: Sequence[int], sites: Collection[str], report: Report
) -> tuple[Tilings, Tilings]:
    bench, timer = RankBench(deployment), timing.GraphTimer()
    # A candidate rounds differently, and a token that then chose another expert would change the
    # step's time by more than the candidate does. So a bias fixes the choice.
    for layer in bench.model.layers:
        if isinstance(moe := layer.feed_forward, LatentMoe):
            moe.router.bias[:: len(moe.router.bias) // moe.router.top_k][: moe.router.top_k] += 2
    project, step_of = _workload(bench)
    before = copy.deepcopy(tilings := project.tilings)
    for tile in tiles:
        steps = list(map(step_of, _counts(tile)))
        sweep = Sweep(tilings, tile, steps, timer, multiprocessors(bench.device))
        for site, saved in sweep.run(sites):
            report(f"tile {tile}, {site}: {saved:.1%} saved, {tilings.sites[site][tile]}")
    return before, tilings


def _whole_steps(
    deployment: Deployment, stage: int, counts: list[int], tables: Sequence[Tilings]
) -> list[list[float]]:
    """The milliseconds of each count under each table."""
    bench = RankBench(deployment, stage)
    project, step_of = _workload(bench)

    def times(count: int) -> list[float]:
        step, replays = step_of(count), []
        for tilings in tables:
            project.tilings = tilings
            replays.append(timing.captured(step))
        # The tables take turns, since a GPU that reaches its power limit slows down meanwhile.
        turns = [[timing.median_ms(each, 1, 0) for each in replays] for _ in range(_REPEATS)]
        return [statistics.median(column) for column in zip(*turns, strict=True)]

    return list(map(times, counts))


def _workload(bench: RankBench) -> tuple[Any, Callable[[int], Step]]:
    """The projections that are being tuned, and the step of each token count that runs them."""
    model, config = bench.model, bench.deployment.drafter
    if config is None:
        return model.project, lambda tokens: bench.step(Shape(tokens))
    shared = model.comm, model.embedding, model.head, MAX_WIDE_TOKENS, bench.deployment.arch
    drafter = routing.drafter_class(model)(config, SyntheticWeights(model.config), *shared)
    return drafter.project, partial(_drafter_pass, bench, drafter)


def _drafter_pass(bench: RankBench, drafter: Any, tokens: int) -> Step:
    """Caches the taps of a verify step, and drafts the next block of each request."""
    config = drafter.config
    shape = Shape(max(1, tokens // config.block), config.block)
    plan, capacity = bench.plan(shape, config.lookahead)
    batch = Inputs(capacity, bench.spec.page_stride, bench.device).load(plan, whole_table=True)
    cache, rows = bench.caches(capacity).draft, DraftRows(batch.page_table, batch.kv_lens)
    taps = drafter.head.new_empty(plan.num_tokens, len(config.taps) * config.hidden_size).normal_()
    starts, bonus_tokens = batch.kv_lens - config.block, batch.input_ids[: shape.requests]

    def step() -> None:
        drafter.write_context_kv(taps, batch, cache, starts)
        drafter.draft(bonus_tokens, cache, rows)

    return step
