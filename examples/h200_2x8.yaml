# Two nodes of eight H200s or B200s, with a stage on each, for `kimi-k3 serve`.
# See docs/deployment.md.
tensor_parallel_size: 8
moe_tensor_parallel_size: 8
moe_expert_parallel_size: 1
pipeline_parallel_size: 2
gpus_per_node: 8
max_batch_size: 32
max_num_tokens: 8192
# max_seq_len is left unset, which gives the checkpoint's whole context: 1,048,576 tokens.
enable_chunked_prefill: true
cuda_graph_config: {max_batch_size: 32, enable_padding: true}
kv_cache_config:
  enable_block_reuse: true
  free_gpu_memory_fraction: 0.96
  max_state_snapshots: 96  # A conversation uses two, and fewer leave more room for tokens.
