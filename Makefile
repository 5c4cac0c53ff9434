PYTHON ?= python3
BIN := .venv/bin
HUB_MODELS ?= $(shell cat tests/hub-models.txt)

.PHONY: install demo lint test test-full hub-models services kenlm docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[fp8,s3,test]'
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

test-full: hub-models services kenlm
	$(BIN)/pytest

# Tests never download; those that compare with these models are skipped without them.
hub-models: install
	for model in $(HUB_MODELS); do \
		$(BIN)/hf download --quiet $$model --exclude '*/*' \
			--include '*.json' --include vocab.txt --include model.safetensors || exit; \
	done

# Programs that the slow tests start. Those that need one are skipped without it.
services: .services/bin/llama-server

.services/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.services --channel conda-forge \
		seaweedfs postgresql docker-compose shellcheck 'llama.cpp=*=cpu*'

# The reference for ARPA files, which takes a C++ compiler to install. Its test is skipped without it.
kenlm: install
	$(BIN)/pip install --constraint constraints.txt kenlm

docs: install
	$(BIN)/python docs/make_reference.py > docs/recipe.md
