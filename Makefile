PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
CUDA ?= cuda
PYTEST_FLAGS ?= -n 2 --dist worksteal
# Python compiles the few modules that are used far sooner than pip compiles them all.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := install -q --no-compile -c $(CURDIR)/constraints.txt
INSTALL := $(BIN)/pip $(PIP_INSTALL) -e
# The two compilation modes of tests/conftest.py. Each test runs in one of them.
PYTEST := $(BIN)/pytest -q -p no:cacheprovider
PYTEST_FAST := PUREJAXRL_TEST_FAST_COMPILE=1 $(PYTEST)
PYTEST_SHIPPED := env -u PUREJAXRL_TEST_FAST_COMPILE -u XLA_FLAGS -u JAX_DISABLE_MOST_OPTIMIZATIONS $(PYTEST)
DISTRIBUTED_TESTS := tests/experiments/execution/test_distributed.py tests/test_sharding.py
CONTRACT_TESTS := tests/agents/test_contract.py
UNIT_TESTS := $(addprefix --ignore ,tests/test_manual.py $(CONTRACT_TESTS) $(DISTRIBUTED_TESTS))
# GNU Make 3, which macOS has, cannot keep the output of parallel jobs apart.
OUTPUT_SYNC := $(if $(filter output-sync,$(.FEATURES)),--output-sync)

.PHONY: demo lint test test-fast test-shipped test-contract test-distributed test-docs test-kernels test-formats test-gpu test-gpu-tiny test-suites test-package benchmark offline-profile

demo: $(VENV)/.library
	$(BIN)/purejaxrl train ppo CartPole-v1 --seeds 8 --plot demo.png

# Two jobs at a time, so that no core is idle during a single-process job.
test: $(VENV)/.test
	$(MAKE) --no-print-directory $(if $(findstring jobserver,$(MAKEFLAGS)),,-j 2) $(OUTPUT_SYNC) test-fast test-shipped lint

lint: $(VENV)/.test
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --no-cache --check .
	$(BIN)/mypy --cache-dir $(VENV)/mypy
	$(BIN)/lint-imports --no-cache

test-fast: $(VENV)/.test
	$(PYTEST_FAST) $(PYTEST_FLAGS) -m 'not shipped' $(UNIT_TESTS)

test-shipped: $(VENV)/.test
	$(PYTEST_SHIPPED) $(PYTEST_FLAGS) -m shipped $(UNIT_TESTS)

test-contract: $(VENV)/.test
	$(PYTEST_SHIPPED) $(PYTEST_FLAGS) $(CONTRACT_TESTS)

test-distributed: $(VENV)/.test
	$(PYTEST_FAST) $(PYTEST_FLAGS) $(DISTRIBUTED_TESTS)

test-docs: $(VENV)/.test
	$(PYTEST_FAST) $(PYTEST_FLAGS) tests/test_manual.py

test-kernels: $(VENV)/.test
	$(PYTEST_FAST) $(PYTEST_FLAGS) tests/kernels

test-formats: $(VENV)/.test
	$(PYTEST_FAST) $(PYTEST_FLAGS) -m 'not shipped' tests/formats
	$(PYTEST_SHIPPED) -m shipped tests/formats

test-gpu: $(VENV)/.test $(VENV)/.benchmark $(VENV)/.$(CUDA)
	$(BIN)/python benchmarks/gpu_check.py $(GPU_FLAGS)

test-gpu-tiny: $(VENV)/.test $(VENV)/.benchmark
	PUREJAXRL_TEST_FAST_COMPILE=1 $(BIN)/python benchmarks/gpu_check.py --tiny $(GPU_FLAGS)

test-suites: $(VENV)/.test $(VENV)/.suites $(VENV)/.craftax
	$(PYTEST_FAST) $(PYTEST_FLAGS) tests/suites

test-package:
	PYTHON=$(PYTHON) tests/installs.sh $(PIP_INSTALL)

benchmark: $(VENV)/.benchmark
	$(BIN)/python benchmarks/measure.py $(BENCHMARK)
	$(BIN)/python benchmarks/report.py

# It uses a separate environment, since JAX warns about a CUDA plugin that finds no GPU.
offline-profile:
	$(MAKE) VENV=$(VENV)-offline $(VENV)-offline/.offline
	JAX_PLATFORMS=cpu $(VENV)-offline/bin/python benchmarks/measure.py offline --again
	$(VENV)-offline/bin/python benchmarks/report.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.library: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(addprefix $(VENV)/.,test suites benchmark offline cuda cuda13): $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@

$(VENV)/.craftax: constraints.txt | $(BIN)/python
	$(BIN)/pip $(PIP_INSTALL) --no-deps craftax imageio
	touch $@
