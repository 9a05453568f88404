# Each target sets up what it needs in .venv. The machine needs Python 3.11 or newer, and a C compiler.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test sweep lint benchmark
.NOTPARALLEL:

demo: .venv/has-examples
	$(BIN)/python examples/read_digits.py $(ARGS)

test: .venv/has-examples .venv/has-test .venv/cudnn .venv/browser .venv/aarch64 .venv/opencl
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -ra $(ARGS)

# `make test` runs a sample of the cases that compile and of the GPU's tiles, and a short demo. This runs the slow rest.
sweep: .venv/has-examples .venv/has-test .venv/cudnn .venv/aarch64 .venv/opencl
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -ra -m sweep $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# OpenVINO brings a package that reports its use, and runs without it.
benchmark: .venv/has-benchmarks .venv/opencl
	$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry
	$(BIN)/python -m benchmarks $(ARGS)
	$(BIN)/python -m benchmarks.ops
	$(BIN)/python -m benchmarks.reader
	$(BIN)/python -m benchmarks.gpt
	$(BIN)/python -m benchmarks.onnx_models
	$(BIN)/python -m benchmarks.start_up
	$(BIN)/python -m benchmarks.depth
	$(BIN)/python benchmarks/ranks.py
	$(BIN)/python -m benchmarks.cuda_call
	$(BIN)/python -m benchmarks.opencl

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The HTML view is tested in Chromium: the machine's own, Debian's if this is root, or else Playwright's.
.venv/browser: | .venv/has-test
	command -v chromium || command -v chromium-browser || command -v google-chrome \
	  || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq -y --no-install-recommends chromium fonts-dejavu-core; } \
	  || $(BIN)/playwright install --only-shell chromium
	touch $@

# An export for aarch64 is tested under qemu-user: the machine's own, or Debian's if this is root. Else it is skipped.
.venv/aarch64: | .venv/has-test
	{ command -v qemu-aarch64 && command -v aarch64-linux-gnu-gcc; } \
	  || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq -y --no-install-recommends qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross; } \
	  || true
	touch $@

# OpenCL is tested on PoCL and under oclgrind: the machine's own, or Debian's if this is root. Else those tests are skipped.
.venv/opencl: | $(BIN)/python
	{ command -v oclgrind && ls /etc/OpenCL/vendors/pocl*; } \
	  || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq -y --no-install-recommends pocl-opencl-icd ocl-icd-libopencl1 oclgrind; } \
	  || true
	touch $@

# Only if there is none: its wheels for CUDA 12 and 13 overwrite each other, and PyTorch may have brought one.
.venv/cudnn: | .venv/has-test
	$(BIN)/python -m pip freeze | grep -q '^nvidia.cudnn.cu' \
	  || $(BIN)/python -m pip install --quiet "nvidia-cudnn-cu13>=9.12,<10; sys_platform == 'linux'"
	touch $@

.venv/has-%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
