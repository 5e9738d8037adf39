PYTHON ?= python3
VENV ?= .venv
FUZZ_SECONDS ?= 600
BENCHMARKS ?= race scaling calls batches reports limits cluster
BENCH := build/bench
BIN := $(abspath $(VENV))/bin
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile
KERNELS := $(wildcard tokcli/kernels/src/*/*)

.PHONY: setup setup-all demo test test-slow lint test-sanitized fuzz check-install check-unicode bench format clean

# The package, installed in place. It is built again whenever a kernel changes.
$(VENV)/package.stamp: pyproject.toml CMakeLists.txt $(KERNELS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	$(BIN)/python -P -m tokcli --version
	touch $@

# tokenizers 1.x has the same import name as 0.23, and transformers 4 as 5, so each gets a directory of its own.
$(VENV)/tools.stamp: pyproject.toml | $(VENV)/package.stamp
	$(BIN)/python -m pip install --quiet --group dev
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/tokenizers-1 "tokenizers>=1,<2"
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/transformers-4 --group transformers-4
	touch $@

setup: $(VENV)/package.stamp $(VENV)/tools.stamp

# Also PyTorch and Ray, without which their tests skip.
setup-all: setup
	$(BIN)/python -m pip install --quiet --group heavy

demo: $(VENV)/package.stamp
	PATH="$(BIN):$$PATH" sh scripts/demo.sh

test: setup
	$(PYTEST) -m "not slow"

test-slow: setup
	$(PYTEST) -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/command_reference.py --check
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

test-sanitized: setup
	PATH="$(BIN):$$PATH" sh scripts/sanitized.sh test

fuzz: setup
	PATH="$(BIN):$$PATH" sh scripts/sanitized.sh fuzz $(FUZZ_SECONDS)

# A real install outside the checkout, with a compiler and without.
check-install:
	PYTHON="$(PYTHON)" sh scripts/check_install.sh

check-unicode: setup
	$(BIN)/python scripts/generate_unicode_tables.py --check

# About 35 minutes. tokcli is installed as a user would have it, beside its peers.
bench:
	test -x $(BENCH)/bin/python || $(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/python -m pip install --quiet --upgrade "pip>=25.1"
	$(BENCH)/bin/python -m pip install --quiet --group bench .
	$(BENCH)/bin/python -m pip install --quiet --upgrade --no-deps --target $(BENCH)/tokenizers-1 "tokenizers>=1,<2"
	TOKCLI_BACKEND=native $(BENCH)/bin/tokcli --version
	set -e; for name in $(BENCHMARKS); do $(BENCH)/bin/python benchmarks/$$name.py; echo; done

format: setup
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS)
	$(BIN)/python scripts/command_reference.py

clean:
	rm -rf $(VENV) build dist
