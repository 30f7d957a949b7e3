# One node of any supported kind, with a GPU for each rank.
version: 0.0.1
l0_gb200_multi_gpus:
- condition:
    ranges:
      system_gpu_count: {gte: 4}
    wildcards:
      gpu: ['*h100*', '*h200*', '*b200*', '*b300*']
    terms: {stage: pre_merge, backend: pytorch}
  tests:
  - tests -m "multi_gpu and not gate" TIMEOUT (15)
