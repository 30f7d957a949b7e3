"""What every process needs in order to load its ranks."""

from dataclasses import dataclass
from pathlib import Path

from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.layers.model import KimiK3
from kimi_k3_vl.runner.scheduler.output import Capacity, Drafting
from kimi_k3_vl.weights.checkpoint import Checkpoint, WeightSource
from kimi_k3_vl.weights.drafter import open_drafter
from kimi_k3_vl.weights.synthetic import SyntheticWeights


@dataclass(frozen=True)
class Setup:
    """What rank 0 has decided, and sends to the other ranks."""

    directory: Path
    options: Options
    deployment: Deployment
    model_class: type[KimiK3]

    def open_weights(self) -> WeightSource:
        if self.options.load_format == "dummy":
            return SyntheticWeights(self.deployment.config)
        return Checkpoint(self.directory, self.deployment.config)

    def open_drafter(self) -> WeightSource | None:
        drafter, config = self.deployment.drafter, self.deployment.config
        if drafter and self.options.load_format == "dummy":
            return SyntheticWeights(config)
        return open_drafter(drafter, config) if drafter else None

    def drafting(self, capacity: Capacity) -> Drafting | None:
        drafter, wanted = self.deployment.drafter, self.options.speculative_config
        if not (drafter and wanted):
            return None
        if (rows := drafter.drafts + 1) > capacity.max_num_tokens:
            raise ConfigError(f"max_num_tokens must be at least {rows}, to verify the drafts")
        # By default a step drafts only while it stays on the targets' decode path.
        requests = wanted.max_concurrency or MAX_WIDE_TOKENS // rows
        requests = min(requests, capacity.slots, capacity.max_num_tokens // rows)
        return Drafting(rows, drafter.lookahead, requests, wanted.acceptance_length_threshold)
