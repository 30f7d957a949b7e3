"""What fits on a device, decided before any weight is read. Imports no torch."""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from kimi_k3_vl.config import requirements
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, Deployment, Mapping, pages_for
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.config.vision import VisionConfig
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.runner.memory.footprint import Footprint

# The default for the pages of all ranks together, where they share a CPU or a GPU.
SHARED_DEVICE_BYTES = 2 << 30

# The kernels' code, cuBLAS and the collectives' buffers; and what the allocator cannot hand out.
_LIBRARY_BYTES, _SLACK = 1 << 30, 0.005
_ACTIVATION_SLACK = 0.25  # Steps of other sizes leave blocks that the longest cannot use.


@dataclass(frozen=True)
class MemoryPlan:
    """Of a device that `ranks` ranks share. `free` is None where memory does not bound a cache."""

    directory: Path
    options: Options
    deployment: Deployment
    free: int | None
    ranks: int = 1

    @property
    def slots(self) -> int:
        return min(self.options.max_batch_size, self.options.max_num_tokens)

    @property
    def snapshots(self) -> int:
        wanted = self.options.kv_cache_config.max_state_snapshots or max(8, 2 * self.slots)
        return wanted if self.deployment.block_reuse else 0

    @cached_property
    def fixed(self) -> dict[str, int]:
        """The bytes of all but the caches."""
        rank, options = self._rank, self.options
        parts = {
            "weights": rank.weights(),
            "drafter": rank.drafter(),
            "workspaces": rank.workspaces(),
            "CUDA graphs": rank.graphs(options.cuda_graph_config, self.slots),
            "activations": rank.activations(options.max_num_tokens, self.slots),
        }
        parts = {name: self.ranks * size for name, size in parts.items() if size}
        if vision := VisionConfig.of(self.deployment.config):
            parts["vision tower"] = rank.tower(vision)
            if (self.directory / "preprocessor_config.json").exists():
                parts["vision tower"] += rank.image(vision, vision.patch_limits(self.directory)[0])
        slack = _SLACK * parts["weights"] + _ACTIVATION_SLACK * parts["activations"]
        return parts | {"libraries and slack": _LIBRARY_BYTES + int(slack)}

    @cached_property
    def pages(self) -> int:
        cache, page = self.options.kv_cache_config, self._rank.page()
        pages = self._states * pages_for(self._longest)
        if cache.max_tokens:
            pages = min(pages, pages_for(cache.max_tokens))
        elif self.ranks > 1 or self.free is None:
            default = SHARED_DEVICE_BYTES // self.ranks // page
            pages = min(pages, max(default, pages_for(self.options.max_seq_len or 1)))
        if self.free is not None:
            left = self.free - sum(self.fixed.values())
            budget = int(left * cache.free_gpu_memory_fraction) // self.ranks
            # One slot and one page are reserved for padding.
            pages = min(pages, (budget - (1 + self._states) * self._rank.slot()) // page - 1)
        return max(0, pages)

    @property
    def tokens(self) -> int:
        return self.pages * TOKENS_PER_PAGE

    @property
    def parts(self) -> dict[str, int]:
        return self.fixed | {
            f"{self._states} KDA states": self.ranks * (1 + self._states) * self._rank.slot(),
            f"{self.tokens} cached tokens": self.ranks * (1 + self.pages) * self._rank.page(),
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
        parts = self.parts
        if self.free is not None and (unused := self.free - sum(parts.values())) >= 0:
            parts["unused"] = unused
        return "\n".join(f"  {name:24}{size / 1e9:8.2f} GB" for name, size in parts.items())

    def refusal(self) -> str:
        if self._longest > (most := self.deployment.config.max_positions):
            return (
                f"option max_seq_len is {self._longest}: the checkpoint's "
                f"max_position_embeddings is {most}"
            )
        needed = sum(self.fixed.values())
        if self.tokens:
            cause = f"max_seq_len is {self._longest}, but the cache holds {self.tokens} tokens"
        elif self.free is not None and needed > self.free:
            whose = "a rank needs" if self.ranks == 1 else f"{self.ranks} ranks on one GPU need"
            cause = (
                f"{whose} {needed / 1e9:.1f} GB before any cache, of which weights are "
                f"{self.fixed['weights'] / 1e9:.1f} GB, but {self.free / 1e9:.1f} GB are free"
            )
        else:
            cause = f"the free GPU memory holds no cache beside {self._states} KDA states"
        remedies = "".join(f"\n  {remedy}" for remedy in self._remedies())
        return f"{cause}; any one of these would fit:{remedies}" if remedies else cause

    @cached_property
    def _rank(self) -> Footprint:
        return Footprint(self.deployment)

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
        yield from self._more_ranks()
        larger = range(self.free + 10**8, 10**14, 10**8)
        if enough := _first(larger, lambda free: replace(self, free=free)):
            yield f"{(enough - self.free) / 1e9:.1f} GB more of free GPU memory"

    def _more_ranks(self) -> Iterator[str]:
        """The fewest ranks that fit with a GPU each."""
        now = self.deployment.mapping
        for size in range(now.tp_size, requirements.MAX_GPU_RANKS + 1):
            mapping = now if size == now.tp_size else Mapping(size)
            other = replace(self, deployment=replace(self.deployment, mapping=mapping), ranks=1)
            if all(each.met for each in requirements.criteria(other.deployment)) and other.fits:
                yield f"tensor_parallel_size {size}, with a process and a GPU for each rank"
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
