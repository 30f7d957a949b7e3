"""Where a rank stands among the pipeline stages and their tensor-parallel groups."""

from dataclasses import dataclass

from kimi_k3_vl.config.deployment import Mapping


@dataclass(frozen=True)
class ParallelContext:
    """Consecutive ranks of the world form a stage's group, so that a group stays in one node.

    The first group is the last stage, and the stages follow from the second group on. That puts
    rank 0, which has the scheduler and the grammars, beside the logits.
    """

    mapping: Mapping
    rank: int

    @property
    def stage(self) -> int:
        return (self.rank // self.mapping.tp_size - 1) % self.mapping.pp_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.mapping.tp_size

    def group(self, stage: int) -> range:
        """The world ranks of a stage."""
        first = (stage + 1) % self.mapping.pp_size * self.mapping.tp_size
        return range(first, first + self.mapping.tp_size)

    def counterpart(self, stage: int) -> int:
        """The world rank that has this one's place in another stage."""
        return self.group(stage)[self.tp_rank]
