# Each target does its own set-up, in .venv. It needs Python 3.11 or later and a C++20 compiler.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
TORCH := .venv/torch-installed

.PHONY: install demo test test-slow conformance test-lowest arm-runtime lint wheel docs models gpu-kit gpu-kit-results

install: $(INSTALLED)

$(INSTALLED): pyproject.toml CMakeLists.txt $(wildcard featurize/native/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

# Only the tests and `make models` need torch, which is large. Its own table of operators imports expecttest.
$(TORCH): $(INSTALLED)
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 expecttest
	touch $@

demo: $(INSTALLED)
	$(BIN)/tircost demo

# Without bytecode, each process that a test starts would compile TVM's sources again.
test: $(TORCH)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

# The notebooks, the wheel, Arm under qemu, and other tests that take several seconds.
test-slow: $(TORCH)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 --dist worksteal -m slow

# All of ONNX's node tests and torch's op_db, and many random graphs. `make test` runs a slice of each.
conformance: $(TORCH)
	TIRCOST_CONFORMANCE=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -rP -n 2 --dist worksteal tests/conformance tests/cuda_driver

# The tests again, with the lowest version that pyproject.toml allows of each dependency.
test-lowest:
	$(PYTHON) -m venv --clear build/lowest
	build/lowest/bin/pip install --quiet uv
	build/lowest/bin/uv pip install --quiet --python build/lowest --resolution lowest-direct \
		-r pyproject.toml --extra onnx --extra report --extra dask --extra rpc
	build/lowest/bin/pip install --quiet --editable '.[dev]'
	build/lowest/bin/pytest -q -n 2 --dist worksteal

# TVM's runtime for Arm, on which a test runs a whole library under qemu-user.
arm-runtime: $(INSTALLED)
	$(BIN)/pip install --quiet --upgrade --no-deps --no-compile --target build/arm --only-binary :all: \
		--platform manylinux_2_28_aarch64 $$($(BIN)/pip freeze | grep -i '^apache.tvm')

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# The wheel holds the compiled walker, so installing it needs no compiler.
wheel:
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .

docs: $(INSTALLED)
	$(BIN)/python docs/make_feature_reference.py

# PUBLIC is a folder of the public CUDA logs that docs/pretrained.md lists.
models: $(TORCH)
	$(BIN)/python -m costmodel.pretrained.rebuild cpu
	$(BIN)/python -m costmodel.pretrained.rebuild gpu --public "$(PUBLIC)"

# One folder to run on a machine with a card and torch. Building it needs nvcc, and no card. See docs/gpu.md.
KIT ?= build/gpu-kit
CARDS ?= a100 l4 h100

gpu-kit: $(TORCH)
	$(BIN)/python benchmarks/gpu_kit/build.py $(KIT) $(CARDS)

gpu-kit-results: $(INSTALLED)
	$(BIN)/python benchmarks/gpu_kit/results.py $(KIT)
