PYTHON ?= python3
BIN := .venv/bin
# A file's tests share their servers and models, so each file stays in one process.
# In their own order, the slow cluster files start early and the quick ones even out the end.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
export RAY_USAGE_STATS_ENABLED ?= 0
# On any system, this gives the Ray node the address 127.0.0.1.
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER ?= 0
# By default Ray lets any other busy process starve the replicas.
export RAY_worker_niceness ?= 0

.PHONY: serve test test-quick lint

serve: .venv/serving
	$(BIN)/serve run serve_config.yaml

test: .venv/developing
	$(PYTEST)

test-quick: .venv/developing
	$(PYTEST) -m "not cluster"

lint: .venv/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/serving: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/developing: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/serving
