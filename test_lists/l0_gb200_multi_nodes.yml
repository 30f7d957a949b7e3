# The targets' gates with a GPU of any supported kind for each rank. For several nodes, start
# pytest once, inside a Slurm allocation.
version: 0.0.1
l0_gb200_multi_nodes:
- condition:
    ranges:
      system_gpu_count: {gte: 16}
    wildcards:
      gpu: ['*h100*', '*h200*', '*b200*', '*b300*']
    terms: {stage: pre_merge, backend: pytorch}
  tests:
  - tests/gates/test_tp16_moetp4ep4.py -m multi_gpu TIMEOUT (15)
  - tests/gates/test_tp16_moetp16ep1.py -m multi_gpu TIMEOUT (15)
  - tests/trtllm/test_real_host.py TIMEOUT (60)  # one test loads the published checkpoint
- condition:
    ranges:
      system_gpu_count: {gte: 8}
    wildcards:
      gpu: ['*h100*', '*h200*', '*b200*', '*b300*']
    terms: {stage: pre_merge, backend: pytorch}
  tests:
  - tests/gates/test_tp8_moetp8ep1.py -m multi_gpu TIMEOUT (15)
