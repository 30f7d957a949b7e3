# One node of eight B300s, for either host.
# See docs/deployment.md.
tensor_parallel_size: 8
moe_tensor_parallel_size: 8
moe_expert_parallel_size: 1
gpus_per_node: 8
max_batch_size: 32
max_num_tokens: 8192
# max_seq_len is left unset, which gives the checkpoint's whole context: 1,048,576 tokens.
enable_chunked_prefill: true
cuda_graph_config: {max_batch_size: 32, enable_padding: true}
kv_cache_config:
  enable_block_reuse: true
  free_gpu_memory_fraction: 0.9
  tokens_per_block: 64
  mamba_ssm_cache_dtype: float32
  # Only TensorRT-LLM reads these two. Without an interval it turns reuse off.
  use_kv_cache_manager_v2: true
  mamba_state_config: {periodic_snapshot_interval: 4096}
trust_remote_code: true
