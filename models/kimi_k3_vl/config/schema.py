"""The base of the pydantic models of a checkpoint's JSON files, and the wording of their errors."""

import itertools
import json
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from kimi_k3_vl.errors import ConfigError

Count = Annotated[int, Field(strict=True, ge=1)]
Natural = Annotated[int, Field(strict=True, ge=0)]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]


class Schema(BaseModel):
    """Unknown keys are ignored. A `Literal` lists the values of a switch that are implemented."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())

    @classmethod
    def parse(cls, raw: dict[str, Any], section: str = "") -> Self:
        """Validates `raw`, or one section of it. Errors give each key's whole path."""
        try:
            return cls.model_validate(raw.get(section) if section else raw)
        except ValidationError as error:
            faults = {}
            for fault in error.errors():
                # A fault in one item of a list is reported as the list's.
                keys = itertools.takewhile(lambda key: isinstance(key, str), fault["loc"])
                path = [section] * bool(section) + list(map(str, keys))
                value: Any = raw
                for key in path:
                    value = value.get(key)
                subject = "it" if len(path) - bool(section) == len(fault["loc"]) else "each item"
                faults[".".join(path)] = value, _rule(fault, subject)
            raise ConfigError(
                "\n".join(str(refusal(path, *fault)) for path, fault in faults.items())
            ) from None


def refusal(path: str, value: Any, rule: str) -> ConfigError:
    return ConfigError(
        f"{path} is {'missing or null' if value is None else json.dumps(value)}; {rule}"
    )


def only(implemented: Any) -> AfterValidator:
    """The check of a switch whose value cannot be a `Literal`."""

    def check(value: Any) -> Any:
        if value != implemented:
            raise ValueError(f"only {json.dumps(implemented)} is implemented")
        return value

    return AfterValidator(check)


def _rule(fault: Any, subject: str) -> str:
    match fault["type"]:
        case "missing":
            return "the model needs it"
        case "model_type":
            return f"{subject} must hold keys and values"
        case "none_required":
            return "only null is implemented"
        case "literal_error":
            expected = fault["ctx"]["expected"].replace("True", "true").replace("False", "false")
            return f"only {expected} is implemented".replace("'", '"')
    return fault["msg"].removeprefix("Value error, ").replace("Input should", f"{subject} must")
