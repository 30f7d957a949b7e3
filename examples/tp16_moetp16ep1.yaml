# For `kimi-k3 serve MODEL --config FILE`, and for TensorRT-LLM: see docs/deployment.md.
tensor_parallel_size: 16
moe_tensor_parallel_size: 16
moe_expert_parallel_size: 1
enable_attention_dp: false
trust_remote_code: true
max_batch_size: 8
max_num_tokens: 8192
max_seq_len: 8192
enable_chunked_prefill: true
disable_overlap_scheduler: false
stream_interval: 10
cuda_graph_config: {max_batch_size: 8, enable_padding: true}   # or batch_sizes: [...]
kv_cache_config:
  dtype: auto
  tokens_per_block: 64
  enable_block_reuse: false
  use_kv_cache_manager_v2: true
  mamba_ssm_cache_dtype: float32
  free_gpu_memory_fraction: 0.25  # or max_tokens
