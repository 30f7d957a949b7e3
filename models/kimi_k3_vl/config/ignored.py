"""Keys of TensorRT-LLM's YAML that the embedded runner accepts and ignores.

They tune that host's logging, workers, scheduler or kernels, so they cannot change a result here.
"""

from typing import Any

# These may have any value. A section lists its keys, so that a misspelt one is still an error.
_TUNING = {
    "": """
        agent_percentage agent_types attn_backend batch_wait_max_tokens_ratio
        batch_wait_timeout_iters batch_wait_timeout_ms checkpoint_io_policy disable_mm_encoder
        enable_autotuner enable_early_first_token_response enable_energy_metrics
        enable_in_graph_sampling enable_iter_perf_stats enable_iter_req_stats
        enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp enable_locality_domains
        enable_low_latency_host_dispatch enable_min_latency enable_tokenization_cache
        encoder_max_batch_size encoder_max_num_tokens fail_fast_on_attention_window_too_large
        garbage_collection_gen0_threshold gather_generation_logits guided_decoding_backend
        iter_perf_stats_interval iter_stats_max_iterations lm_head_output_dtype max_input_len
        max_stats_len num_input_processor_workers num_media_load_workers num_postprocess_workers
        num_serve_frontends otlp_traces_endpoint per_request_spec_decode_stats
        perf_metrics_max_requests perf_metrics_output_dir postprocess_tokenizer_dir
        prefill_capture_num_tokens prefill_cuda_graph_backend print_iter_log
        prometheus_metrics_config request_stats_max_iterations return_perf_metrics
        sampler_force_async_worker sampler_type telemetry telemetry_config tokenizer_mode
        use_cute_dsl_bf16_bmm use_cute_dsl_bf16_gemm use_cute_dsl_blockscaling_bmm
        use_cute_dsl_blockscaling_mm use_fine_grained_sync
    """,
    "attention_dp_config.": """
        batching_wait_iters enable_balance enable_kv_cache_aware_routing timeout_iters
    """,
    "kv_cache_config.": """
        attention_dp_events_gather_period_ms avg_seq_len block_reuse_config
        cold_tier_offload_min_priority copy_on_partial_reuse disk_cache_path disk_cache_size
        enable_kv_pool_rebalance enable_partial_reuse event_buffer_max_size host_cache_size
        iteration_stats_interval kv_events_config mamba_ssm_philox_rounds
        mamba_ssm_stochastic_rounding mamba_state_cache_interval max_util_for_resume onboard_blocks
        secondary_offload_min_priority
    """,
    "kv_cache_config.mamba_state_config.": """
        additional_snapshot_offsets_from_end additional_snapshot_offsets_from_start
        enable_branch_snapshot periodic_snapshot_interval
    """,
    "moe_config.": """
        backend disable_finalize_fusion load_balancer max_num_tokens use_low_precision_moe_combine
    """,
    "nvfp4_gemm_config.": "allowed_backends",
    "scheduler_config.": """
        capacity_scheduler_policy context_chunking_policy dynamic_batch_config use_python_scheduler
        waiting_queue_policy
    """,
    "speculative_config.": """
        allow_advanced_sampling attention_backend confidence_cost_table_path
        enable_confidence_scheduling use_rejection_sampling
    """,
    "torch_compile_config.": """
        capture_num_tokens enable_fullgraph enable_inductor enable_piecewise_cuda_graph
        enable_userbuffers max_num_streams
    """,
}
_UNSUPPORTED = """
    cache_transceiver_config chat_template cp_config custom_tokenizer enable_lora
    force_dynamic_quantization kv_cache_config.max_attention_window kv_cache_config.use_uvm
    kv_connector_config lora_config mm_encoder_only model_kwargs orchestrator_type revision
    skip_tokenizer_init sparse_attention_config tokenizer_revision
"""
# These would change a result, so they may only be unset, false, or one of the values given.
RESTRICTED: dict[str, tuple[str, ...]] = {
    "checkpoint_format": ("hf",),
    "cuda_graph_config.mode": ("decode",),
    "generation_config": ("auto", "trtllm"),  # K3's generation_config.json sets no sampling.
    "kv_cache_config.max_gpu_total_bytes": ("0",),
    "max_beam_width": ("1",),
    "moe_cluster_parallel_size": ("1", "-1"),
    "reasoning_parser": ("kimi_k3", "auto"),
    "tool_parser": ("kimi_k3", "auto"),
} | dict.fromkeys(_UNSUPPORTED.split(), ())
# These values of our own options choose among that host's kernels and loaders.
_VALUES = {
    "allreduce_strategy": ("minlatency", "nccl_symmetric", "oneshot", "twoshot", "ub"),
    "load_format": ("lazy_safetensors",),
}

KEYS = {section + key for section, keys in _TUNING.items() for key in keys.split()}
_OUR_SECTIONS = ("cuda_graph_config", "kv_cache_config", "speculative_config")


def set_aside(values: dict[Any, Any], section: str = "") -> tuple[dict[Any, Any], list[str]]:
    """The values that are left to validate, and the paths of those that are ignored."""
    kept, ignored = {}, []
    for key, value in zip(map(str, values), values.values(), strict=True):
        path = section + key
        if _has_no_effect(path, value):
            ignored.append(path)
        elif path in _OUR_SECTIONS and isinstance(value, dict):
            kept[key], inner = set_aside(value, f"{path}.")
            ignored += inner
        elif path not in _OUR_SECTIONS and f"{path}." in _TUNING and isinstance(value, dict | None):
            unknown, inner = set_aside(value or {}, f"{path}.")
            kept |= {f"{key}.{name}": each for name, each in unknown.items()}
            ignored += inner
        else:
            kept[key] = value
    return kept, ignored


def _has_no_effect(path: str, value: Any) -> bool:
    text = str(value).strip().lower()
    if path in RESTRICTED:
        return not value or text in RESTRICTED[path]
    return path in KEYS or text in _VALUES.get(path, ())
