# One Blackwell GPU, which all ranks of a target share.
version: 0.0.1
l0_b200:
- condition:
    ranges:
      system_gpu_count: {gte: 1}
    wildcards:
      gpu: ['*b100*', '*b200*', '*b300*']
    terms: {stage: pre_merge, backend: pytorch}
  tests:
  - tests -m "gpu and not multi_gpu and not gate" TIMEOUT (15)
  - tests/gates/test_tp16_moetp4ep4.py -m "gpu and not multi_gpu" TIMEOUT (15)
  - tests/gates/test_tp8_moetp8ep1.py -m "gpu and not multi_gpu" TIMEOUT (15)
  - tests/gates/test_tp16_moetp16ep1.py -m "gpu and not multi_gpu" TIMEOUT (15)
