# Everything that needs no GPU. `make test` runs this list.
version: 0.0.1
l0_cpu:
- condition:
    terms: {stage: pre_merge, backend: pytorch}
  tests:
  - tests/test_routing.py TIMEOUT (2)
  - tests/tooling TIMEOUT (5)
  - tests/gates/test_tp16_moetp4ep4.py -m "not gpu" TIMEOUT (5)
  - tests/gates/test_tp16_moetp16ep1.py -m "not gpu" TIMEOUT (5)
