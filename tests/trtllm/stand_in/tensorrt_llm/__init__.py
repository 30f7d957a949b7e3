"""A stand-in for TensorRT-LLM, written from what its source does with a model.

It has a subset of the real package's names and none of its own under the paths below. Its objects
have slots, so reading or writing an attribute that the real host lacks raises.
"""

import sys
from types import ModuleType

from . import _caches, _models, _ranks, _settings

__version__ = "1.3.0rc26+stand.in"

_MODULES = {
    "_utils": (_ranks, "mpi_allgather mpi_disabled"),
    "logger": (_ranks, "logger"),
    "mapping": (_settings, "Mapping"),
    "llmapi.llm_args": (_settings, "TorchLlmArgs KvCacheConfig"),
    "models.modeling_utils": (_settings, "QuantConfig"),
    "inputs.registry": (_models, "register_input_processor MULTIMODAL_PLACEHOLDER_REGISTRY"),
    "_torch.model_config": (_settings, "ModelConfig"),
    "_torch.distributed": (_ranks, "AllReduce AllReduceStrategy allgather reducescatter"),
    "_torch.metadata": (_caches, "KVCacheParams"),
    "_torch.attention.backends.trtllm": (_caches, "TrtllmAttentionMetadata"),
    "_torch.modules.mamba.mamba2_metadata": (_caches, "Mamba2Metadata"),
    "_torch.modules.kimi_kda.cache_manager": (_caches, "KimiK3HybridCacheManager"),
    "_torch.pyexecutor.kv_cache.mamba_cache_manager.common": (_caches, "MambaLayerCache"),
    "_torch.models.modeling_utils": (
        _models,
        "DecoderModel DecoderModelForCausalLM register_auto_model get_registered_model_class "
        "export_external_model_modules register_external_model_modules",
    ),
    "_torch.models.modeling_kimi_linear": (_models, "KimiLinearForCausalLM"),
    "_torch.models.modeling_kimi_k3_vl": (
        _models,
        "KimiK3ForConditionalGeneration KimiK3InputProcessor KimiK3VisionModel",
    ),
    "_torch.models.modeling_multimodal_utils": (
        _models,
        "find_input_mm_embeds get_multimodal_embeddings",
    ),
}


def _module(path):
    if path not in sys.modules:
        parent, _, name = path.rpartition(".")
        sys.modules[path] = ModuleType(path)
        sys.modules[path].__path__ = []
        setattr(_module(parent), name, sys.modules[path])
    return sys.modules[path]


for _path, (_source, _names) in _MODULES.items():
    vars(_module(f"{__name__}.{_path}")).update({n: getattr(_source, n) for n in _names.split()})
