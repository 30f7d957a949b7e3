# The targets' gates with a GPU for each rank. Start pytest once, inside a Slurm allocation.
version: 0.0.1
l0_gb200_multi_nodes:
- condition:
    ranges:
      system_gpu_count: {gte: 16}
    wildcards:
      gpu: ['*gb200*']
    terms: {stage: pre_merge, backend: pytorch}
  tests:
  - tests/gates/test_tp16_moetp4ep4.py -m multi_gpu TIMEOUT (15)
  - tests/gates/test_tp16_moetp16ep1.py -m multi_gpu TIMEOUT (15)
  - tests/trtllm/test_real_host.py TIMEOUT (15)  # needs TensorRT-LLM
