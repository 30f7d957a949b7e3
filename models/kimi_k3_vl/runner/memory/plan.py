"""What fits on a device, decided before any weight is read. Imports no torch."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from kimi_k3_vl import routing
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, Deployment, Stage, pages_for
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.config.vision import VisionConfig
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.runner.memory.footprint import Footprint

# The default for the pages of all ranks together, where they share a CPU or a GPU.
SHARED_DEVICE_BYTES = 2 << 30

# The kernels' code, cuBLAS and the collectives' buffers; and what the allocator cannot hand out.
_LIBRARY_BYTES, _SLACK = 1 << 30, 0.005
_ACTIVATION_SLACK = 0.25  # Steps of other sizes leave blocks that the longest cannot use.
# With reuse on, the cache is divided between pages and snapshots as conversations of this length
# need it, each with two snapshots. It is sized for at most so many conversations.
_CONVERSATION_TOKENS, _MOST_CONVERSATIONS = 16384, 1024
# FP8 and sharding are chosen for longer conversations, so they scale that length, by at most this.
_MOST_CONVERSATION_SCALE = 8
_SPLIT = ", moe_tensor_parallel_size {} and moe_expert_parallel_size {}"


@dataclass(frozen=True)
class DeviceNeeds:
    """The bytes that the ranks on one device take: apart from the caches, a state, and a page."""

    name: str
    fixed: dict[str, int]
    slot: int
    page: int


@dataclass(frozen=True)
class MemoryPlan:
    """`ranks` ranks share a device. `free` is None where memory does not bound a cache.

    Every stage has the same slots and pages, so the fullest stage sets their numbers.
    """

    directory: Path
    options: Options
    deployment: Deployment
    free: int | None
    ranks: int = 1

    @property
    def slots(self) -> int:
        return min(self.options.max_batch_size, self.options.max_num_tokens)

    @cached_property
    def devices(self) -> list[DeviceNeeds]:
        """One for each stage, unless the ranks share a device."""
        stages = self.deployment.stages
        if self.ranks == 1:
            return [self.needs([stage]) for stage in stages]
        return [self.needs(stages, -(-self.ranks // len(stages)))]

    def needs(self, stages: list[Stage], ranks_of_each: int = 1) -> DeviceNeeds:
        options, parts, slot, page = self.options, Counter[str](), 0, 0
        speculation = options.speculative_config
        for stage in stages:
            rank = Footprint(
                self.deployment, stage, speculation.max_concurrency if speculation else None
            )
            own = {
                "weights": rank.weights(),
                "drafter": rank.drafter(),
                "workspaces": rank.workspaces(),
                "CUDA graphs": rank.graphs(options, self.slots, self.ranks > 1),
                "activations": rank.activations(options.max_num_tokens, self.slots),
            }
            parts += {name: ranks_of_each * size for name, size in own.items()}
            parts += {"vision tower": self._tower} if stage.is_last else {}
            slot += ranks_of_each * rank.cache.slot_bytes
            page += ranks_of_each * rank.cache.page_bytes
        slack = _SLACK * parts["weights"] + _ACTIVATION_SLACK * parts["activations"]
        fixed = {**parts, "libraries and slack": _LIBRARY_BYTES + int(slack)}
        return DeviceNeeds(", ".join(map(str, stages)), fixed, slot, page)

    @cached_property
    def snapshots(self) -> int:
        if not self.deployment.block_reuse:
            return 0
        if wanted := self.options.kv_cache_config.max_state_snapshots:
            return wanted
        return max(8, 2 * self.slots, min(map(self._snapshots_on, self.devices)))

    @cached_property
    def pages(self) -> int:
        return max(0, min(self.pages_on(device, self._states) for device in self.devices))

    def pages_on(self, device: DeviceNeeds, states: int) -> int:
        """It is negative if even the states do not fit."""
        pages = self._wanted_pages
        if self._uses_default_budget:
            by_default = SHARED_DEVICE_BYTES // max(1, device.page)
            pages = min(pages, max(by_default, pages_for(self.options.max_seq_len or 1)))
        if self.free is None:
            return pages
        return min(pages, self._budget(device, states) // max(1, device.page))

    @property
    def tokens(self) -> int:
        return self.pages * TOKENS_PER_PAGE

    def parts(self, device: DeviceNeeds) -> dict[str, int]:
        return device.fixed | {
            f"{self._states} KDA states": (1 + self._states) * device.slot,
            f"{self.tokens} cached tokens": (1 + self.pages) * device.page,
        }

    @property
    def max_seq_len(self) -> int:
        return min(self._longest, self.tokens, self.deployment.config.max_positions)

    @property
    def fits(self) -> bool:
        return self.max_seq_len >= (self.options.max_seq_len or 1)

    def check(self) -> None:
        if not self.fits:
            raise ConfigError(self.refusal())

    def table(self) -> str:
        lines = []
        for device in self.devices:
            parts = self.parts(device)
            if self.free is not None and (unused := self.free - sum(parts.values())) >= 0:
                parts["unused"] = unused
            lines += [f"{device.name}:"] if len(self.devices) > 1 else []
            lines += [f"  {name:24}{size / 1e9:8.2f} GB" for name, size in parts.items()]
        return "\n".join(lines)

    def refusal(self) -> str:
        if self._longest > (most := self.deployment.config.max_positions):
            return (
                f"option max_seq_len is {self._longest}: the checkpoint's "
                f"max_position_embeddings is {most}"
            )
        fullest = max(self.devices, key=lambda device: sum(device.fixed.values()))
        needed = sum(fullest.fixed.values())
        if self.tokens:
            cause = f"max_seq_len is {self._longest}, but the cache holds {self.tokens} tokens"
        elif self.free is not None and needed > self.free:
            whose = "a rank needs" if self.ranks == 1 else f"{self.ranks} ranks on one GPU need"
            if len(self.devices) > 1:
                whose = f"a rank of {fullest.name} needs"
            cause = (
                f"{whose} {needed / 1e9:.1f} GB before any cache, of which weights are "
                f"{fullest.fixed['weights'] / 1e9:.1f} GB, but {self.free / 1e9:.1f} GB are free"
            )
        else:
            cause = f"the free GPU memory holds no cache beside {self._states} KDA states"
        remedies = "".join(f"\n  {remedy}" for remedy in self._remedies())
        return f"{cause}; any one of these would fit:{remedies}" if remedies else cause

    @cached_property
    def _tower(self) -> int:
        if not (vision := VisionConfig.of(self.deployment.config)):
            return 0
        rank = Footprint(self.deployment)
        if not (self.directory / "preprocessor_config.json").exists():
            return rank.tower(vision)
        return rank.tower(vision) + rank.image(vision, vision.patch_limits(self.directory)[0])

    @property
    def _wanted_pages(self) -> int:
        """More could not be used."""
        sequences = max(self.slots, _MOST_CONVERSATIONS * self.deployment.block_reuse)
        pages, most = sequences * pages_for(self._longest), self.options.kv_cache_config.max_tokens
        return min(pages, pages_for(most)) if most else pages

    @property
    def _uses_default_budget(self) -> bool:
        shared = self.ranks > 1 or self.free is None
        return shared and not self.options.kv_cache_config.max_tokens

    def _budget(self, device: DeviceNeeds, states: int) -> int:
        """The bytes for caches beside these states. One slot and one page are kept for padding."""
        assert self.free is not None
        left = self.free - sum(device.fixed.values())
        share = int(left * self.options.kv_cache_config.free_gpu_memory_fraction)
        return share - (1 + states) * device.slot - device.page

    def _snapshots_on(self, device: DeviceNeeds) -> int:
        """Snapshots get their share of the budget, and whatever the pages leave. They never crowd
        out the longest sequence, and more than one a page could not be used."""
        budget = SHARED_DEVICE_BYTES if self.free is None else self._budget(device, self.slots)
        if self.ranks > 1:
            budget = min(budget, SHARED_DEVICE_BYTES)
        slot, longest = max(1, device.slot), pages_for(self._longest)
        scale = self.deployment.mapping.dcp_size * (2 if self.deployment.kv_dtype == "fp8" else 1)
        tokens = _CONVERSATION_TOKENS * min(scale, _MOST_CONVERSATION_SCALE)
        conversation = pages_for(min(tokens, self._longest // 2)) * device.page
        share = 2 * (budget // (2 * slot + conversation))
        if self.free is not None and self.ranks == 1:
            share = min(share, (budget - longest * device.page) // slot)
        unused = (budget - self._wanted_pages * device.page) // slot
        return min(max(share, unused), self._wanted_pages, 2 * _MOST_CONVERSATIONS)

    @property
    def _states(self) -> int:
        return self.slots + self.snapshots

    @property
    def _longest(self) -> int:
        return self.options.max_seq_len or self.deployment.config.max_positions

    def _remedies(self) -> Iterator[str]:
        if self.tokens:
            yield f"max_seq_len of at most {self.tokens}"
        option = "kv_cache_config.max_tokens"
        if least := _first(range(1, self._longest + 1), partial(self._with, option)):
            yield f"{option} of at least {least}"
        if self.free is None:
            return
        for option, value in (
            ("max_batch_size", self.slots),
            ("max_num_tokens", self.options.max_num_tokens),
            ("kv_cache_config.max_state_snapshots", self.snapshots),
        ):
            if most := _first(range(value - 1, 0, -1), partial(self._with, option)):
                yield f"{option} of at most {most}"
        option = "kv_cache_config.free_gpu_memory_fraction"
        if percent := _first(range(1, 99), lambda percent: self._with(option, percent / 100)):
            yield f"{option} of at least {percent / 100}"
        yield from self._more_stages()
        yield from self._more_ranks()
        larger = range(self.free + 10**8, 10**14, 10**8)
        if enough := _first(larger, lambda free: replace(self, free=free)):
            yield f"{(enough - self.free) / 1e9:.1f} GB more of free GPU memory"

    def _more_stages(self) -> Iterator[str]:
        """The fewest stages that fit. An even split is tried, and the default is no worse."""
        now = self.deployment.mapping
        if self.ranks > 1:
            return
        for stages in range(now.pp_size + 1, self.deployment.config.num_layers + 1):
            mapping = replace(now, pp_size=stages, pp_partition=None)
            if replace(self, deployment=replace(self.deployment, mapping=mapping)).fits:
                given = ", without pp_partition" if now.pp_partition else ""
                yield f"pipeline_parallel_size {stages}, on {mapping.world_size} GPUs{given}"
                return

    def _more_ranks(self) -> Iterator[str]:
        """The fewest ranks that fit with a GPU each, in this layout or in a target's."""
        now = self.deployment.mapping
        targets = sorted(map(routing.target_mapping, routing.TARGETS), key=lambda m: m.tp_size)
        for layout in (now, *(each for each in targets if each.tp_size > now.tp_size)):
            mapping = replace(layout, pp_size=now.pp_size, pp_partition=now.pp_partition)
            other = replace(self, deployment=replace(self.deployment, mapping=mapping), ranks=1)
            if (layout is now or routing.route(other.deployment).target) and other.fits:
                split = "" if layout is now else _SPLIT.format(*layout.expert_split)
                yield (
                    f"tensor_parallel_size {layout.tp_size}, with a process and a GPU for each "
                    f"rank{split}"
                )
                return

    def _with(self, option: str, value: float) -> "MemoryPlan":
        section, _, key = option.rpartition(".")
        update: dict[str, object] = {key: value}
        if section:
            update = {section: getattr(self.options, section).model_copy(update=update)}
        return replace(self, options=self.options.model_copy(update=update))


def _first(values: range, plan_for: Callable[[int], MemoryPlan]) -> int | None:
    """The first value whose plan fits, where all later ones do too."""
    place = bisect.bisect_left(values, True, key=lambda value: plan_for(value).fits)
    return values[place] if place < len(values) else None
