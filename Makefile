# Every goal sets up .venv first. To use an interpreter that already has the dependencies, with
# nothing installed or downloaded: make test-gpu PYTHON=python3
VENV := .venv
ifeq ($(origin PYTHON),command line)
SETUP :=
else
PYTHON := $(VENV)/bin/python
SETUP := $(VENV)/installed
endif

export PYTHONPATH := $(CURDIR)/models$(if $(PYTHONPATH),:$(PYTHONPATH))
KIMI_K3 := $(PYTHON) -m kimi_k3_vl.cli.main

.PHONY: run test test-gpu lint kernels

run: $(SETUP)
	$(PYTHON) examples/first_run.py

# A process for each core, since the tests' tensors are too small to share among threads.
# On a GPU too, the host sets their time.
WORKERS := --numprocesses auto --maxprocesses 8 --dist worksteal
test test-gpu: export OMP_NUM_THREADS := 1

test: export CUDA_VISIBLE_DEVICES :=
test: $(SETUP)
	$(KIMI_K3) test-list --context l0_cpu --output build/l0_cpu.txt
	$(PYTHON) -m pytest --test-list build/l0_cpu.txt --check-lists $(WORKERS) $(PYTEST_ARGS)

# Idle workers keep GPU memory, so the tests that need all of it run after they have exited.
# Status 5 means that a pass had no test, as when PYTEST_ARGS narrows the list.
GPU_TESTS := $(PYTHON) -m pytest --test-list build/l0_gpu.txt
test-gpu: $(SETUP)
	$(KIMI_K3) test-list --gpu --output build/l0_gpu.txt
	$(GPU_TESTS) -m 'not whole_gpu' $(WORKERS) $(PYTEST_ARGS) || test $$? = 5
	$(GPU_TESTS) -m whole_gpu $(PYTEST_ARGS) --numprocesses 0 || test $$? = 5

lint: $(SETUP)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

kernels: $(SETUP)
	$(KIMI_K3) build --cells --sm 9.0
	$(KIMI_K3) build --cells --sm 10.0
	$(KIMI_K3) build --cells --sm 10.3

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@
