"""The host's settings, as a deployment and as the criteria that only this host can fail."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import torch
from tensorrt_llm._utils import mpi_disabled

from kimi_k3_vl import routing
from kimi_k3_vl.config.deployment import Deployment, Mapping
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.requirements import Criterion, one_of
from kimi_k3_vl.ops.core.launch import arch_of


def deployment(model_config: Any, llm_args: Any) -> Deployment:
    mapping, quant, cache = (
        model_config.mapping,
        model_config.quant_config,
        llm_args.kv_cache_config,
    )
    explicit = mapping.moe_tp_ep_user_specified  # Otherwise the host has filled in its own sizes.
    speculation = model_config.spec_config
    return Deployment(
        config=ModelConfig.from_dict(model_config.pretrained_config.to_dict()),
        mapping=Mapping(
            tp_size=mapping.tp_size,
            pp_size=mapping.pp_size,
            moe_tp_size=mapping.moe_tp_size if explicit else None,
            moe_ep_size=mapping.moe_ep_size if explicit else None,
            attention_dp=mapping.enable_attention_dp,
        ),
        arch=arch_of(torch.device("cuda")) if torch.cuda.is_available() else "cpu",
        dtype=name_of(model_config.torch_dtype),
        # The algorithm may come from the checkpoint, and some mixed-precision caches have none.
        kv_dtype=name_of(quant.kv_cache_quant_algo or cache.dtype),
        state_dtype=name_of(quant.mamba_ssm_cache_dtype),
        tokens_per_block=cache.tokens_per_block,
        block_reuse=cache.enable_block_reuse,
        speculation=None if speculation is None else speculation.decoding_type,
    )


def route(deployment: Deployment, model_config: Any, llm_args: Any) -> routing.Decision:
    decision, ours = routing.route(deployment), tuple(_criteria(model_config, llm_args))
    target = decision.target if all(criterion.met for criterion in ours) else None
    return dataclasses.replace(decision, shared=decision.shared + ours, target=target)


def name_of(value: Any) -> str:
    """The name of a dtype, or of a setting that the host holds as an enum member or as a string."""
    name = value.name if isinstance(value, enum.Enum) else str(value)
    return name.removeprefix("torch.").lower()


def _criteria(model_config: Any, llm_args: Any) -> Iterator[Criterion]:
    # A requantized checkpoint can keep the original's config.json.
    algorithm = name_of(model_config.quant_config.quant_algo)
    yield Criterion("quant_algo", algorithm, "mxfp4" in algorithm, "use the MXFP4 checkpoint")
    yield one_of("context_parallel_size", model_config.mapping.cp_size, 1)
    yield one_of("attn_backend", name_of(model_config.attn_backend), "trtllm")
    strategy = name_of(model_config.allreduce_strategy)
    yield one_of("allreduce_strategy", strategy, "auto", "mnnvl", "nccl")
    yield one_of("load_format", name_of(llm_args.load_format), "auto", "lazy_safetensors", "dummy")
    stages = model_config.mapping.pp_size
    remedy = "TensorRT-LLM has no pipelines for K3: set it to 1, or serve with `kimi-k3 serve`"
    yield Criterion("pipeline_parallel_size", stages, stages == 1, remedy)
    yield one_of("max_beam_width", llm_args.max_beam_width or 1, 1)
    prefill_graphs = name_of(llm_args.prefill_cuda_graph_backend)
    yield one_of("prefill_cuda_graph_backend", prefill_graphs, "disabled")
    # Views of the pools are made once, and a rebalance resizes the pools.
    rebalance = llm_args.kv_cache_config.enable_kv_pool_rebalance
    yield one_of("kv_cache_config.enable_kv_pool_rebalance", rebalance, False)
    yield Criterion(
        "orchestrator_type",
        "ray" if mpi_disabled() else None,
        not mpi_disabled(),
        "remove it, since the ranks meet through MPI",
    )
    for setting, value in (
        # Whatever a target implements, the adapter has no hooks for the host's drafters.
        ("speculative_config", model_config.spec_config),
        ("lora_config", model_config.lora_config),
        ("sparse_attention_config", model_config.sparse_attention_config),
        ("torch_compile_config", llm_args.torch_compile_config),
        ("cache_transceiver_config", llm_args.cache_transceiver_config),
    ):
        remedy = "remove it, since the adapter does not support it"
        yield Criterion(setting, None if value is None else "set", value is None, remedy)
