PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint lock

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".[clip,onnx,dev]"
	touch $@

demo: install
	$(BIN)/python jobs/pretrain.py --recipe demo

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what .venv holds. To upgrade a package, install it there first.
lock:
	echo "# Constraints for pip, from Python 3.11 on Linux x86-64. Written by 'make lock'." > requirements.lock
	$(BIN)/pip list --format freeze --exclude retlab --exclude pip >> requirements.lock
