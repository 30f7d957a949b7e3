"""From a deployment to the model class that runs it. No torch until a class is returned."""

import importlib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from kimi_k3_vl.config import requirements
from kimi_k3_vl.config.deployment import Deployment, Mapping
from kimi_k3_vl.config.requirements import Criterion
from kimi_k3_vl.errors import ConfigError

MODES = ("off", "auto", "require")
MODE_VARIABLE = "TRTLLM_MODELING_V2"

# Tried in this order. `kimi-k3 new-target` appends to it.
TARGETS = (
    "tp16_moetp4ep4",
    "tp16_moetp16ep1",
    "tp8_moetp8ep1",
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decision:
    """Every criterion that routing looked at, and the target that met them all, if any."""

    shared: tuple[Criterion, ...]
    by_target: dict[str, tuple[Criterion, ...]]
    target: str | None

    def explanation(self) -> str:
        lines = []
        for title, criteria in {"every target": self.shared, **self.by_target}.items():
            lines.append(f"{title}:")
            lines += [f"  {'ok' if each.met else 'FAIL':4}  {each}" for each in criteria]
        if self.target is None:
            return "\n".join([*lines, self.refusal()])
        return "\n".join([*lines, f"target: {self.target}", f"directory: {directory(self.target)}"])

    def refusal(self) -> str:
        """What to change to reach the targets that are nearest."""
        unmet = {
            name: [str(each) for each in (*self.shared, *criteria) if not each.met]
            for name, criteria in self.by_target.items()
        }
        fewest = min(map(len, unmet.values()), default=0)
        return "no target matches" + "".join(
            f"\n  for {name}: {reason}"
            for name, reasons in unmet.items()
            if len(reasons) == fewest
            for reason in reasons
        )


def read_mode(option: str | None) -> str:
    """The `modeling_v2` option if it is set, else the variable, else "off". Both must be valid."""
    given = {"modeling_v2": option, MODE_VARIABLE: os.environ.get(MODE_VARIABLE)}
    modes = [_mode(source, value) for source, value in given.items() if value and value.strip()]
    return modes[0] if modes else "off"


def route(deployment: Deployment) -> Decision:
    shared = tuple(requirements.criteria(deployment))
    by_target = {}
    for name in TARGETS:
        by_target[name] = tuple(_module(name, "requirements").criteria(deployment))
        if all(criterion.met for criterion in (*shared, *by_target[name])):
            return Decision(shared, {name: by_target[name]}, name)
    return Decision(shared, by_target, None)


def resolve(deployment: Deployment, mode: str) -> type:
    """The matching target's class, or the generic model's where `mode` allows it."""
    mode = _mode("modeling_v2", mode)
    if mode != "off":
        decision = route(deployment)
        if decision.target is not None:
            return target_class(decision.target)
        if mode == "require":
            raise ConfigError(
                f"modeling_v2 is require, and routing found:\n{decision.explanation()}"
            )
        logger.warning("Running the generic model, because %s", decision.refusal())
    return importlib.import_module("kimi_k3_vl.layers.model").KimiK3


def drafter_class(model_class: Any) -> type:
    """The drafter that goes with what `resolve` returned."""
    if model_class.name in TARGETS:
        return _module(model_class.name, "decode_drafter").DecodeDrafter
    return importlib.import_module("kimi_k3_vl.layers.drafter").Drafter


def target_mapping(name: str) -> Mapping:
    return _module(name, "requirements").MAPPING


def target_sites(name: str) -> tuple[str, ...]:
    """The call sites that have tilings."""
    return _module(name, "decode_gemv").SITES


def target_class(name: str) -> type:
    return getattr(_module(name, "modeling"), class_name(name))


def class_name(target: str) -> str:
    """`tp8_moetp2ep4` gives `Tp8Moetp2Ep4`."""
    return re.sub(r"[a-z]+", lambda word: word[0].capitalize(), target).replace("_", "")


def directory(target: str) -> Path:
    return Path(__file__).parent / "targets" / target


def _module(target: str, name: str) -> ModuleType:
    if target not in TARGETS:
        raise ConfigError(f"there is no target {target!r}; the targets are {', '.join(TARGETS)}")
    return importlib.import_module(f"kimi_k3_vl.targets.{target}.{name}")


def _mode(source: str, value: str) -> str:
    if (mode := value.strip().lower()) not in MODES:
        raise ConfigError(f"{source} is {value!r}; set it to one of {', '.join(MODES)}")
    return mode
