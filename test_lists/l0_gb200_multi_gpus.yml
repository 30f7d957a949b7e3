# One node, with a GPU for each rank.
version: 0.0.1
l0_gb200_multi_gpus:
- condition:
    ranges:
      system_gpu_count: {gte: 4}
    wildcards:
      gpu: ['*gb200*']
    terms: {stage: pre_merge, backend: pytorch}
  tests:
  - tests -m "multi_gpu and not gate" TIMEOUT (15)
