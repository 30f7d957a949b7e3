"""The registries, the base classes, and built-in models that can be built but not run."""

import importlib
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ._caches import Mamba2Metadata

_classes, _providers, input_processors = {}, {}, {}


def register_auto_model(name):
    def register(cls):
        _classes[name] = cls
        return cls

    return register


def export_external_model_modules():
    return {name: cls.__module__ for name, cls in _classes.items() if cls.__module__ != __name__}


def register_external_model_modules(modules):
    _providers.update(modules)


def get_registered_model_class(name):
    if name in _providers:
        importlib.import_module(_providers[name])
    return _classes.get(name)


class _Placeholders:
    __slots__ = ()

    def get_placeholder_metadata(self, model_type):
        return {"kimi_k3": "<|kimi_image_placeholder|>"}[model_type]


MULTIMODAL_PLACEHOLDER_REGISTRY = _Placeholders()


def register_input_processor(processor_cls, model_type, placeholder_metadata=None):
    assert placeholder_metadata is not None

    def register(cls):
        input_processors[cls] = processor_cls
        return cls

    return register


class MetaInitMode(TorchDispatchMode):
    """`empty` gives meta tensors, and computing with one raises."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten.empty.memory_format:
            return func(*args, **kwargs | {"device": torch.device("meta")})
        on_meta = any(torch.is_tensor(x) and x.is_meta for x in tree_leaves((args, kwargs)))
        if on_meta and func is not torch.ops.aten.detach.default:  # as `nn.Parameter` calls
            raise RuntimeError(f"{func} was given a meta tensor")
        return func(*args, **kwargs)


class DecoderModel(nn.Module):
    def __init__(self, model_config):
        super().__init__()
        self.model_config = model_config


class _PostInitCaller(type):
    def __call__(cls, *args, **kwargs):
        model = super().__call__(*args, **kwargs)
        model.__post_init__()
        return model


class DecoderModelForCausalLM(nn.Module, metaclass=_PostInitCaller):
    def __init__(self, model, *, config, hidden_size, vocab_size):
        super().__init__()
        self.model, self.model_config, self.lm_head = model, config, nn.Module()
        self._head_shape = -(-vocab_size // config.mapping.tp_size), hidden_size

    def __post_init__(self):
        weight = torch.empty(self._head_shape, dtype=self.model_config.torch_dtype)
        self.lm_head.weight = nn.Parameter(weight, requires_grad=False)

    @property
    def config(self):
        return self.model_config.pretrained_config

    @classmethod
    def get_preferred_kv_cache_manager_version(cls, pretrained_config=None):
        return None

    def forward(self, attn_metadata, input_ids=None, return_context_logits=False, **kwargs):
        raise AssertionError("the stand-in has no arithmetic")


@register_auto_model("KimiLinearForCausalLM")
class KimiLinearForCausalLM(DecoderModelForCausalLM):
    mamba_metadata_cls = Mamba2Metadata

    def __init__(self, model_config):
        assert model_config.skip_create_weights_in_init, "quantized layers need it"
        super().__init__(
            DecoderModel(model_config), config=model_config, hidden_size=1, vocab_size=1
        )

    @classmethod
    def get_model_defaults(cls, llm_args):
        return {"kv_cache_config": {"enable_block_reuse": False, "tokens_per_block": 64}}

    @classmethod
    def get_preferred_transceiver_runtime(cls, pretrained_config=None):
        return "PYTHON"


class KimiK3InputProcessor:
    pass


@register_auto_model("KimiK3ForConditionalGeneration")
@register_input_processor(KimiK3InputProcessor, "kimi_k3", "<|kimi_image_placeholder|>")
class KimiK3ForConditionalGeneration(nn.Module):
    """Like the real one, neither a `DecoderModelForCausalLM` nor a source of defaults."""

    def __init__(self, model_config):
        super().__init__()
        assert model_config.pretrained_config.text_config
        assert not model_config.skip_create_weights_in_init, "the vision tower needs its weights"
        self.model_config = model_config

    @classmethod
    def get_preferred_kv_cache_manager_version(cls, pretrained_config=None):
        return "V2"

    @classmethod
    def get_preferred_transceiver_runtime(cls, pretrained_config=None):
        return "PYTHON"


@dataclass(slots=True)
class MultimodalParams:
    """One request's images, which a test gives as the embeddings that they encode to."""

    _embeddings: torch.Tensor
    _in_chunk: slice


@dataclass(slots=True)
class LlmRequest:
    _tokens: list[int]
    py_multimodal_data: dict | None = None

    def get_tokens(self, beam):
        return self._tokens


class KimiK3VisionModel(nn.Module):
    def __init__(self, model_config):
        super().__init__()
        assert model_config.pretrained_config.vision_config
        assert not torch.empty(1).is_meta, "the tower cannot be built under meta-init"
        self._loaded = False

    def load_weights(self, weights):
        self._loaded = any(name.startswith("vision_tower.") for name, _ in weights.items())

    def forward(self, multimodal_params):
        assert self._loaded
        return [torch.cat([params._embeddings for params in multimodal_params])]


def get_multimodal_embeddings(encoder_forward_fn, multimodal_params):
    return encoder_forward_fn(multimodal_params)


def find_input_mm_embeds(mm_embeds, multimodal_params):
    (joined,) = mm_embeds
    each = joined.split([len(params._embeddings) for params in multimodal_params])
    chunks = [x[params._in_chunk] for x, params in zip(each, multimodal_params, strict=True)]
    return [torch.cat(chunks)] if any(map(len, chunks)) else []
