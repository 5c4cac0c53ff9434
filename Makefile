PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-full docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[test]'
	touch $@

demo: install
	test -f demo/recipe.yaml || $(BIN)/pfm init demo demo
	$(BIN)/pfm run demo/recipe.yaml

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: install
	$(BIN)/pytest -m 'not slow'

test-full: install
	$(BIN)/pytest

docs: install
	$(BIN)/python docs/make_reference.py > docs/recipe.md
