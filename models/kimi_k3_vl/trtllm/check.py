"""The names of TensorRT-LLM's that the adapter relies on, and a search for them.

The cache managers move between modules from release to release, so the first step checks them.
"""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from kimi_k3_vl.config.model import ARCHITECTURES

SOURCE_COMMIT = "00458fc23dafc82f8201bdff8867ed4da9c9d8c8"
# Earlier releases lack K3, or may keep its convolution window in another shape.
LEAST_VERSION = "1.3.0rc26"

_PREFERENCES = "get_preferred_kv_cache_manager_version get_preferred_transceiver_runtime"

# Each `module:name` under `tensorrt_llm` must have these members. `member(a,b)` names a method's
# parameters, and `(a,b)` those of the function or constructor itself.
CONTRACT = {
    "_utils:mpi_allgather": "",
    "_utils:mpi_disabled": "",
    "logger:logger": "info warning",
    "mapping:Mapping": "world_size rank tp_size pp_size cp_size moe_tp_size moe_ep_size "
    "moe_tp_ep_user_specified enable_attention_dp",
    "llmapi.llm_args:TorchLlmArgs": "kv_cache_config load_format max_beam_width "
    "prefill_cuda_graph_backend torch_compile_config cache_transceiver_config",
    "llmapi.llm_args:KvCacheConfig": "dtype tokens_per_block enable_block_reuse "
    "enable_kv_pool_rebalance",
    "models.modeling_utils:QuantConfig": "quant_algo kv_cache_quant_algo mamba_ssm_cache_dtype",
    "inputs.registry:register_input_processor": "(model_type,placeholder_metadata)",
    "inputs.registry:MULTIMODAL_PLACEHOLDER_REGISTRY": "get_placeholder_metadata",
    "_torch.model_config:ModelConfig": "pretrained_config mapping quant_config spec_config "
    "lora_config sparse_attention_config torch_dtype attn_backend allreduce_strategy "
    "disable_mm_encoder skip_create_weights_in_init _frozen",
    "_torch.distributed:AllReduce": "(mapping,strategy,dtype) strategy mnnvl_allreduce",
    "_torch.distributed:AllReduceStrategy": "NCCL",
    "_torch.distributed:reducescatter": "(mapping,dim)",
    "_torch.distributed:allgather": "(mapping,dim)",
    "_torch.models.modeling_utils:register_auto_model": "",
    "_torch.models.modeling_utils:get_registered_model_class": "",
    "_torch.models.modeling_utils:export_external_model_modules": "",
    "_torch.models.modeling_utils:DecoderModel": "(model_config)",
    "_torch.models.modeling_utils:DecoderModelForCausalLM": "(config,hidden_size,vocab_size) "
    "model_config lm_head forward(attn_metadata,input_ids,return_context_logits)",
    "_torch.models.modeling_kimi_linear:KimiLinearForCausalLM": "mamba_metadata_cls "
    + _PREFERENCES,
    "_torch.models.modeling_kimi_k3_vl:KimiK3ForConditionalGeneration": _PREFERENCES,
    "_torch.models.modeling_kimi_k3_vl:KimiK3InputProcessor": "",
    "_torch.models.modeling_kimi_k3_vl:KimiK3VisionModel": "(model_config) load_weights forward",
    "_torch.models.modeling_multimodal_utils:find_input_mm_embeds": "",
    "_torch.models.modeling_multimodal_utils:get_multimodal_embeddings": "(encoder_forward_fn,"
    "multimodal_params)",
    "_torch.attention.backends.trtllm:TrtllmAttentionMetadata": "num_contexts num_seqs num_tokens "
    "seq_lens kv_cache_params kv_lens_cuda_runtime kv_cache_block_offsets "
    "host_kv_cache_pool_mapping kv_cache_manager mamba_metadata",
    "_torch.metadata:KVCacheParams": "num_cached_tokens_per_seq",
    "_torch.modules.mamba.mamba2_metadata:Mamba2Metadata": "state_indices",
}


def _differences() -> Iterator[str]:
    for entry, members in CONTRACT.items():
        module, name = entry.split(":")
        path = f"tensorrt_llm.{module}.{name}"
        try:
            found = getattr(importlib.import_module(f"tensorrt_llm.{module}"), name)
        except Exception as error:  # Importing runs the host's code, which may raise anything.
            yield f"{path} cannot be imported: {error}"
            continue
        for member in members.split():
            attribute, _, parameters = member.rstrip(")").partition("(")
            if attribute and not _has(found, attribute):
                yield f"{path} has no {attribute}"
            elif parameters:
                own = found.__init__ if inspect.isclass(found) else found
                taken = inspect.signature(
                    getattr(found, attribute) if attribute else own
                ).parameters
                for parameter in parameters.split(","):
                    if parameter not in taken:
                        yield f"{path}{attribute and '.'}{attribute} does not take {parameter}"


def _has(owner: Any, attribute: str) -> bool:
    """Most of these classes need an engine to be built, so their source is searched as well."""
    if hasattr(owner, attribute):
        return True
    for cls in owner.__mro__ if inspect.isclass(owner) else ():
        try:
            assigned = re.search(rf"\bself\.{attribute}\b[^=\n(]*=[^=]", inspect.getsource(cls))
        except (OSError, TypeError):  # A compiled or built-in class has no source.
            assigned = None
        if assigned or attribute in inspect.get_annotations(cls):
            return True
    return False


def _registration_faults() -> Iterator[str]:
    from tensorrt_llm._torch.models import modeling_utils

    from kimi_k3_vl.trtllm import factory

    for name in ARCHITECTURES:
        if modeling_utils.get_registered_model_class(name) is not getattr(factory, name):
            yield f"the host's registry does not resolve {name} to the adapter"
        if modeling_utils.export_external_model_modules().get(name) != factory.__name__:
            yield f"the host would not tell its workers where to find {name}"


def main() -> int:
    try:
        import tensorrt_llm
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "tensorrt_llm":
            print(
                "TensorRT-LLM is not installed. Install kimi-k3 inside NVIDIA's TensorRT-LLM "
                "container, or run `pip install '.[trtllm]'` in the checkout. `kimi-k3 serve` "
                "does not need it."
            )
        else:
            print(f"TensorRT-LLM is installed, but cannot be imported: {error!r}")
        return 2
    host = f"TensorRT-LLM {tensorrt_llm.__version__}"
    if Version(tensorrt_llm.__version__) < Version(LEAST_VERSION):
        print(f"{host} is too old: the adapter needs {LEAST_VERSION} or later")
        return 1
    faults = list(_differences()) or list(_registration_faults())
    if faults:
        print(f"{host} differs from commit {SOURCE_COMMIT[:8]}, which the adapter follows:")
        print(*(f"  {fault}" for fault in faults), sep="\n")
        return 1
    print(f"{host} has every name that the adapter uses. The first step checks its caches.")
    return 0
