# Many long conversations on two nodes of eight H200s, for `kimi-k3 serve`. Each rank holds an
# eighth of the tokens, in FP8. See docs/mla.md, and measure FP8's effect on your own tasks.
tensor_parallel_size: 8
moe_tensor_parallel_size: 8
moe_expert_parallel_size: 1
pipeline_parallel_size: 2
decode_context_parallel_size: 8
gpus_per_node: 8
max_batch_size: 64
max_num_tokens: 8192
enable_chunked_prefill: true
kv_cache_config:
  dtype: fp8
  enable_block_reuse: true
  free_gpu_memory_fraction: 0.96
