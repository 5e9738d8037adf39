PYTHON ?= python3
VENV ?= .venv
FUZZ_SECONDS ?= 600
BENCHMARKS ?= race warm scaling calls details chat batches reports paths limits mixing vocabularies weights cluster
BENCH := build/bench
LOWEST := build/lowest
# These run with the lowest versions: the help, the directories that transformers reads, and the use of `regex`.
LOWEST_TESTS := \
	tests/cli/test_cli_process.py \
	tests/execution/test_processes.py \
	tests/formats/test_saving.py \
	tests/jobs/test_convert.py::test_a_version_2_file_becomes_usable_in_transformers \
	tests/engine/test_patterns.py \
	tests/training/test_train_recipes.py
# transformers 4.57 lower-cases XLM's text a character at a time, and so differs from version 5, which tokcli follows.
LOWEST_LEFT_OUT := --deselect "tests/training/test_train_recipes.py::test_exact_size_same_bytes_and_the_same_ids_everywhere[{'preset': 'xlm'}]"
# That environment has no PyTorch. `make test-slow` runs this case.
LOWEST_LEFT_OUT += --deselect "tests/execution/test_processes.py::test_a_script_may_end_while_its_workers_run[import torch]"
BIN := $(abspath $(VENV))/bin
# The tests start tokcli a thousand times, so its bytecode is compiled first, even where Python is told not to write any.
PYTEST := $(BIN)/python -m compileall -q tokcli && $(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile
KERNELS := $(wildcard tokcli/engine/kernels/src/*/*)

.PHONY: setup setup-all demo test test-slow lint test-sanitized test-threads test-lowest test-arm fuzz fuzz-kernels check-install check-changed check-unicode bench format clean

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

# Also PyTorch, Ray and datasets, without which their tests skip.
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
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) scripts/*.cpp

test-sanitized: setup
	PATH="$(BIN):$$PATH" sh scripts/sanitized.sh test

test-threads: setup
	PATH="$(BIN):$$PATH" sh scripts/sanitized.sh threads

# Every dependency is at its lower bound, beside transformers 4.57. The oldest wheels need Python 3.11.
test-lowest: $(VENV)/package.stamp
	$(BIN)/python -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --upgrade "pip>=25.1"
	$(LOWEST)/bin/python scripts/lowest_versions.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/constraints.txt --group lowest --editable ".[parquet,xlm]" \
		"-Ccmake.define.BUILT_KERNELS=$$(echo $(abspath $(VENV))/lib/python*/site-packages/tokcli/engine/kernels/_native*.so)"
	$(LOWEST)/bin/python -m pip install --quiet --no-deps --target $(LOWEST)/tokenizers-1 "tokenizers>=1,<2"
	$(LOWEST)/bin/python scripts/main_job.py native
	$(LOWEST)/bin/python -m pytest --quiet -m "not slow or quick_cases" $(LOWEST_LEFT_OUT) $(LOWEST_TESTS)

fuzz: setup
	PATH="$(BIN):$$PATH" sh scripts/sanitized.sh fuzz $(FUZZ_SECONDS)

fuzz-kernels:
	sh scripts/fuzz_kernels.sh $(FUZZ_SECONDS)

test-arm: setup
	PATH="$(BIN):$$PATH" sh scripts/arm.sh

# A real install outside the checkout, with a compiler, without one, and with an error in the C++.
check-install:
	PYTHON="$(PYTHON)" sh scripts/check_install.sh

check-changed:
	bash scripts/check_changed.sh

check-unicode: setup
	$(BIN)/python scripts/generate_unicode_tables.py --check

# About 40 minutes. tokcli is installed as a user would have it, beside its peers.
bench:
	test -x $(BENCH)/bin/python || $(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/python -m pip install --quiet --upgrade "pip>=25.1"
	$(BENCH)/bin/python -m pip install --quiet --group bench ".[xlm]"
	$(BENCH)/bin/python -m pip install --quiet --upgrade --no-deps --target $(BENCH)/tokenizers-1 "tokenizers>=1,<2"
	TOKCLI_BACKEND=native $(BENCH)/bin/tokcli --version
	set -e; for name in $(BENCHMARKS); do $(BENCH)/bin/python benchmarks/$$name.py; echo; done

format: setup
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS) scripts/*.cpp
	$(BIN)/python scripts/command_reference.py

clean:
	rm -rf $(VENV) build dist
