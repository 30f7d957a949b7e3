"""What a drafter reads of the target."""

from dataclasses import dataclass

from torch import Tensor

from kimi_k3_vl.ops.norm.attn_res import Tap


@dataclass(frozen=True)
class AuxLayers:
    layers: tuple[int, ...]  # each is taken once that layer has finished
    mixture: bool  # the next reader's blend before its norm, or else the running sum


@dataclass(frozen=True)
class AuxHiddenStates:
    """Where one step leaves its taps."""

    taps: AuxLayers
    features: Tensor  # [tokens, taps, hidden]

    def after(self, layer: int) -> Tap | None:
        if layer not in self.taps.layers:
            return None
        return Tap(self.features[:, self.taps.layers.index(layer)], self.taps.mixture)


@dataclass(frozen=True)
class ModelOutput:
    # float32 [contexts + generation tokens, this rank's share of the padded vocabulary]
    logits: Tensor
    features: Tensor  # [tokens, taps * hidden]
    records: Tensor | None  # of each KDA layer, if drafts were verified
