PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

# The tests start many interpreters. Without cached bytecode, each one compiles this project and torch_npu again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all lint bench

demo: $(READY)
	$(BIN)/python mc2_test.py --xlsx excel/aclnnMatmulAllReduce.xlsx --device cpu --world_size 8 --out out/demo

test: $(READY)
	$(BIN)/python -m pytest -m "not slow"

test-slow: $(READY)
	$(BIN)/python -m pytest -m slow

test-all: $(READY)
	$(BIN)/python -m pytest

bench: $(READY)
	$(BIN)/python -m benchmarks.cost

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@
