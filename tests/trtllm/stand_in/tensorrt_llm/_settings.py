"""The engine's arguments, and the configuration objects that it makes from them."""

import copy
import enum
from dataclasses import dataclass, field

import torch

QuantAlgo = enum.StrEnum("QuantAlgo", {n: n for n in ("W4A16_MXFP4", "NVFP4", "FP8")})
AllReduceStrategy = enum.IntEnum("AllReduceStrategy", "NCCL AUTO LOWPRECISION MNNVL")
LoadFormat = enum.Enum("LoadFormat", "AUTO DUMMY GMS")
PrefillCudaGraphBackend = enum.StrEnum("PrefillCudaGraphBackend", "DISABLED PIECEWISE BREAKABLE")


@dataclass(slots=True)
class KvCacheConfig:
    dtype: str = "auto"
    tokens_per_block: int = 32
    enable_block_reuse: bool = True
    enable_kv_pool_rebalance: bool = False
    use_kv_cache_manager_v2: bool | str = "auto"
    mamba_ssm_cache_dtype: str = "float32"


@dataclass(slots=True)
class DecodingConfig:
    decoding_type: str


@dataclass(slots=True)
class TorchLlmArgs:
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    context_parallel_size: int = 1
    moe_tensor_parallel_size: int = -1
    moe_expert_parallel_size: int = -1
    enable_attention_dp: bool = False
    modeling_v2: str = "off"
    attn_backend: str = "TRTLLM"
    allreduce_strategy: str = "AUTO"
    load_format: LoadFormat = LoadFormat.AUTO
    max_beam_width: int | None = 1
    prefill_cuda_graph_backend: PrefillCudaGraphBackend = PrefillCudaGraphBackend.DISABLED
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)
    speculative_config: DecodingConfig | None = None
    lora_config: object = None
    sparse_attention_config: object = None
    torch_compile_config: object = None
    cache_transceiver_config: object = None
    disable_mm_encoder: bool = False


class Mapping:
    __slots__ = (
        "cp_size", "enable_attention_dp", "moe_ep_size", "moe_tp_ep_user_specified",
        "moe_tp_size", "pp_size", "rank", "tp_size", "world_size",
    )  # fmt: skip

    def __init__(self, args, rank=0):
        self.rank, self.enable_attention_dp = rank, args.enable_attention_dp
        self.tp_size, self.pp_size = args.tensor_parallel_size, args.pipeline_parallel_size
        self.cp_size = args.context_parallel_size
        self.world_size = self.tp_size * self.pp_size * self.cp_size
        sliced, grouped = args.moe_tensor_parallel_size, args.moe_expert_parallel_size
        self.moe_tp_ep_user_specified = (sliced, grouped) != (-1, -1)
        self.moe_tp_size = sliced if sliced > 0 else self.tp_size // abs(grouped)
        self.moe_ep_size = self.tp_size // self.moe_tp_size


@dataclass(slots=True)
class QuantConfig:
    quant_algo: QuantAlgo | None
    kv_cache_quant_algo: str | None  # the loader stores a value, not a member
    mamba_ssm_cache_dtype: torch.dtype


class PretrainedConfig:
    """Has the keys of config.json and nothing else."""

    def __init__(self, raw, dtype):
        vars(self).update(raw, torch_dtype=dtype)
        if "text_config" in raw:
            self.text_config = PretrainedConfig(raw["text_config"], dtype)
            self.quantization_config = self.text_config.quantization_config

    def to_dict(self):
        return {
            key: value.to_dict() if isinstance(value, PretrainedConfig) else copy.deepcopy(value)
            for key, value in vars(self).items()
            if key != "torch_dtype"
        }


@dataclass
class ModelConfig:
    pretrained_config: PretrainedConfig
    mapping: Mapping
    quant_config: QuantConfig
    attn_backend: str
    allreduce_strategy: AllReduceStrategy
    spec_config: DecodingConfig | None
    lora_config: object
    sparse_attention_config: object
    disable_mm_encoder: bool
    skip_create_weights_in_init: bool = False
    _frozen: bool = True

    @property
    def torch_dtype(self):
        return self.pretrained_config.torch_dtype

    def __setattr__(self, name, value):
        frozen = vars(self).get("_frozen") and name not in ("_frozen", "pretrained_config")
        if frozen or name not in self.__annotations__:
            raise AttributeError(f"cannot set ModelConfig.{name}")
        super().__setattr__(name, value)
