# Right: routes to tp16_moetp4ep4 with the drafter. A block_size equal to the drafter's own is accepted too.
tensor_parallel_size: 16
moe_expert_parallel_size: 4
max_batch_size: 8
max_num_tokens: 4096
max_seq_len: 8192
disable_overlap_scheduler: true
enable_chunked_prefill: false
cuda_graph_config: {max_batch_size: 8}
kv_cache_config: {free_gpu_memory_fraction: 0.2, tokens_per_block: 64}
speculative_config:
  decoding_type: DSpark
  speculative_model: SpecForge/kimi-k3-dspark
  max_draft_len: 7
  attention_backend: TRTLLM
