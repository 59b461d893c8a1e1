PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

# The releases that servers have. Each gets an environment of its own under COMPAT.
COMPAT ?= .cache/compat
OLD_TORCHES := 2.1.0 2.7.1
TORCH_NPU_2.1.0 := 2.1.0.post8
TORCH_NPU_2.7.1 := 2.7.1
# The oldest Python that we support. torch 2.1 cannot load numpy 2.
PYTHON_2.1.0 ?= python3.10
PINS_2.1.0 := "numpy<2"
PYTHON_2.7.1 ?= $(PYTHON)

# The tests start many interpreters. Without cached bytecode, each one compiles this project and torch_npu again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all test-compat lint bench

demo: $(READY)
	$(BIN)/python mc2_test.py --xlsx excel/aclnnMatmulAllReduce.xlsx --device cpu --world_size 8 --out out/demo

test: $(READY)
	$(BIN)/python -m pytest -m "not slow"

test-slow: $(READY)
	$(BIN)/python -m pytest -m slow

test-all: $(READY)
	$(BIN)/python -m pytest

test-compat: $(OLD_TORCHES:%=test-torch-%)

test-torch-%: $(COMPAT)/torch-%/ready
	$(<D)/bin/python -m pip install --quiet --no-deps --editable .
	MC2_TEST_TORCH_NPU_VERSION=$(TORCH_NPU_$*) $(<D)/bin/python -m pytest -m "not slow or compat"

bench: $(READY)
	$(BIN)/python -m benchmarks.cost

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): requirements.txt requirements-test.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

.PRECIOUS: $(COMPAT)/torch-%/ready
$(COMPAT)/torch-%/ready: requirements.txt requirements-test.txt
	test -d $(@D) || $(PYTHON_$*) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==$* $(PINS_$*) -r requirements-test.txt
	touch $@
