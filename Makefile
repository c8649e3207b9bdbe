PYTHON ?= python3
BIN := .venv/bin
# A file's tests share their servers and models, so each file stays in one process.
# In their own order, the slow cluster files start early and the quick ones even out the end.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: serve test test-quick lint

serve: .venv/serving
	exec $(BIN)/warmkv serve --config serve_config.yaml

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
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/developing: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/serving
