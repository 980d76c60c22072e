# Each target first sets up what it needs in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
# The tests run in one process for each core, and in at most four.
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
BENCHMARKS := $(subst /,.,$(patsubst %/__main__.py,%,$(wildcard benchmarks/*/__main__.py))) \
	benchmarks.paper.mnist benchmarks.paper.sphere benchmarks.links.recipe

.PHONY: demo test test-slow lint docs benchmarks

demo: .venv/with-demo
	$(BIN)/python examples/demo.py

test: .venv/with-test
	$(PYTEST) -m 'not slow'

test-slow: .venv/with-test
	$(PYTEST) -m slow

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: .venv/with-dev
	$(BIN)/sphinx-build -q -W --keep-going docs docs/_build

benchmarks: .venv/with-benchmark
	set -e; out=$$(mktemp -d); for module in $(BENCHMARKS); do \
		echo $$module; $(BIN)/python -m $$module --quick --data '$(SPECTRAL_DATA)' --out $$out > /dev/null; \
	done; rm -r $$out

.venv/with-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
