PYTHON ?= python3
# auto, cpu or cuda. auto takes torch's CPU build unless the machine has an NVIDIA GPU.
TORCH_BUILD ?= auto
# If this is empty, only pip's own index is asked.
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
NATIVE := CMakeLists.txt $(wildcard csrc/*)

.PHONY: run setup lint test test-full

run: .venv/installed
	@$(BIN)/lorgnette convert examples/page.pdf

setup: .venv/installed .venv/tools

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

test-full: lint
	$(BIN)/pytest -n 2 --dist worksteal -m ""

# This installs nothing, so that it also works on a machine without a network.
.PHONY: test-gpu
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu

.venv/builder: constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) scikit-build-core nanobind cmake ninja
	touch $@

# Only the last choice keeps its stamp, so that going back to an earlier one installs it again.
.venv/torch-$(TORCH_BUILD): .venv/builder
	@$(BIN)/python scripts/install_torch.py "$(TORCH_BUILD)" "$(TORCH_CPU_INDEX)" constraints.txt
	@rm -f .venv/torch-*
	touch $@

# Editable, with the build folder kept, so that a change to one kernel recompiles in seconds.
.venv/installed: .venv/torch-$(TORCH_BUILD) pyproject.toml $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable . \
		--config-settings build-dir=build --config-settings cmake.define.LORGNETTE_EMULATE=ON
	touch $@

.venv/tools: .venv/installed
	$(PIP) $$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]["dev"])')
	touch $@
