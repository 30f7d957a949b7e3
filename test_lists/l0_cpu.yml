# Everything that needs no GPU. `make test` runs this list.
version: 0.0.1
l0_cpu:
- condition:
    terms: {stage: pre_merge, backend: pytorch}
  tests:
  - tests/test_claims.py TIMEOUT (2)
  - tests/test_manual.py TIMEOUT (2)
  - tests/test_public_interface.py -m "not gpu" TIMEOUT (5)
  - tests/test_combinations.py -m "not gpu" TIMEOUT (5)
  - tests/config TIMEOUT (2)
  - tests/test_routing.py TIMEOUT (2)
  - tests/weights -m "not gpu" TIMEOUT (2)
  - tests/test_packaging.py TIMEOUT (2)
  - tests/distributed -m "not gpu" TIMEOUT (5)
  - tests/bench -m "not gpu" TIMEOUT (2)
  - tests/chat TIMEOUT (2)
  - tests/ops -m "not gpu" TIMEOUT (2)
  - tests/targets -m "not gpu" TIMEOUT (5)
  - tests/cli -m "not gpu" TIMEOUT (5)
  - tests/demo -m "not gpu" TIMEOUT (5)
  - tests/layers -m "not gpu" TIMEOUT (5)
  - tests/runner -m "not gpu" TIMEOUT (5)
  - tests/server -m "not gpu" TIMEOUT (5)
  - tests/tooling TIMEOUT (5)
  - tests/trtllm -m "not gpu" TIMEOUT (5)
  - tests/gates/test_tp16_moetp4ep4.py -m "not gpu" TIMEOUT (5)
  - tests/gates/test_tp8_moetp8ep1.py -m "not gpu" TIMEOUT (5)
  - tests/gates/test_tp16_moetp16ep1.py -m "not gpu" TIMEOUT (5)
