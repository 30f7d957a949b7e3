"""The classes that take Kimi K3's places in the host's registry. Constructing one routes.

A worker imports this module by name, so importing it must be all that registration takes.
"""

import os
from typing import Any, ClassVar

from tensorrt_llm._torch.models import modeling_kimi_k3_vl, modeling_kimi_linear
from tensorrt_llm._torch.models.modeling_utils import DecoderModelForCausalLM, register_auto_model
from tensorrt_llm._utils import mpi_allgather, mpi_disabled
from tensorrt_llm.inputs.registry import MULTIMODAL_PLACEHOLDER_REGISTRY, register_input_processor
from tensorrt_llm.logger import logger

from kimi_k3_vl import routing
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.trtllm import OWN_MODE_VARIABLE, settings
from kimi_k3_vl.trtllm.model import TrtllmModel


class _Factory:
    """Not a model class, so that the host's metaclass does not act on the model a second time."""

    built_in: ClassVar[Any]
    _llm_args: ClassVar[Any] = None

    def __new__(cls, model_config: Any) -> Any:
        mode, mapping = _mode(), model_config.mapping
        target, deployment, refusal = None, None, ""
        if mode != "off":
            if cls._llm_args is None:
                raise RuntimeError(
                    "the host built the model without calling get_model_defaults, so its "
                    "settings are unknown; run `kimi-k3 trtllm check`"
                )
            try:
                deployment = settings.deployment(model_config, cls._llm_args)
                decision = settings.route(deployment, model_config, cls._llm_args)
                target = decision.target
                refusal = decision.explanation() if mode == "require" else decision.refusal()
            except ConfigError as error:
                refusal = f"no target matches: {error}"
        if mapping.world_size > 1 and not mpi_disabled():
            _require_agreement(f"{target or 'the built-in model'} (modeling_v2 is {mode})")
        if target and deployment:
            logger.info(f"kimi-k3: rank {mapping.rank} runs the target {target}")
            return TrtllmModel(model_config, deployment, routing.target_class(target))
        if mode == "require":
            raise ConfigError(f"modeling_v2 is require, and routing found:\n{refusal}")
        if mode == "auto":
            logger.warning(f"kimi-k3: running the built-in model, because {refusal}")
        return cls._build_built_in(model_config)

    @classmethod
    def _build_built_in(cls, model_config: Any) -> Any:
        # The host does this for a class of its own, which it cannot see behind the factory.
        if issubclass(cls.built_in, DecoderModelForCausalLM):
            model_config._frozen = False
            model_config.skip_create_weights_in_init = True
            model_config._frozen = True
        return cls.built_in(model_config)

    @classmethod
    def get_model_defaults(cls, llm_args: Any) -> dict[str, Any]:
        """A model's only sight of the engine's arguments. The host then completes them in place."""
        # Both classes share it, as the host may yet flatten the config and build the other.
        _Factory._llm_args = llm_args
        has_defaults = hasattr(cls.built_in, "get_model_defaults")
        defaults = cls.built_in.get_model_defaults(llm_args) if has_defaults else {}
        if _mode() == "off":
            return defaults
        if (theirs := getattr(llm_args, "modeling_v2", "off")) != "off":  # Older hosts lack it.
            raise ConfigError(
                f"the option modeling_v2 is {theirs}, which selects TensorRT-LLM's own targets "
                f"over kimi-k3's; remove it, and set {routing.MODE_VARIABLE} instead"
            )
        ours = {"tokens_per_block": TOKENS_PER_PAGE, "enable_block_reuse": False}
        return defaults | {"kv_cache_config": defaults.get("kv_cache_config", {}) | ours}

    @classmethod
    def get_preferred_kv_cache_manager_version(cls, pretrained_config: Any = None) -> str | None:
        if _mode() == "off":
            return cls.built_in.get_preferred_kv_cache_manager_version(pretrained_config)
        return "V2"

    @classmethod
    def get_preferred_transceiver_runtime(cls, pretrained_config: Any = None) -> str | None:
        return cls.built_in.get_preferred_transceiver_runtime(pretrained_config)


@register_auto_model("KimiLinearForCausalLM")
class KimiLinearForCausalLM(_Factory):
    built_in = modeling_kimi_linear.KimiLinearForCausalLM


@register_auto_model("KimiK3ForConditionalGeneration")
@register_input_processor(  # The host finds a processor by the registered class.
    modeling_kimi_k3_vl.KimiK3InputProcessor,
    model_type="kimi_k3",
    placeholder_metadata=MULTIMODAL_PLACEHOLDER_REGISTRY.get_placeholder_metadata("kimi_k3"),
)
class KimiK3ForConditionalGeneration(_Factory):
    built_in = modeling_kimi_k3_vl.KimiK3ForConditionalGeneration


def _mode() -> str:
    return routing.read_mode(os.environ.get(OWN_MODE_VARIABLE))


def _require_agreement(choice: str) -> None:
    """Ranks that built different models would wait for each other for ever."""
    choices = mpi_allgather(choice)
    for rank, other in enumerate(choices):
        if other != choices[0]:
            raise ConfigError(
                f"rank 0 chose {choices[0]}, but rank {rank} chose {other}; start every rank "
                "through `kimi-k3 trtllm launch`, with the same environment and kind of GPU"
            )
