name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-base-ubuntu24.04
    timeout-minutes: 45
    steps:
      - name: Install the compilers
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends \
            cuda-cudart-dev-13-0 cuda-nvcc-13-0 g++ git make python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run
