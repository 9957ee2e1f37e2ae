# Every target installs what it needs into .venv. To use an environment of your own instead:
#   make test PYTHON=python
PYTHON ?= .venv/bin/python
export MMGPUAUG_DATA ?= ../shared/data
installed = $(if $(filter .venv/bin/python,$(PYTHON)),.venv/$(1).stamp)
# pip compiles nothing, which saves a minute. Python compiles and keeps what is really imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-opencv lint test-gpu bench accuracy

demo: $(call installed,optional)
	$(PYTHON) -m mmgpuaug demo

test: lint
	$(PYTHON) -m pytest -n 2 --dist loadgroup -m 'not gpu'

test-fast: $(call installed,tests)
	$(PYTHON) -m pytest -n 2 -m 'not gpu and not slow'

# `make test` has the newest supported OpenCV.
OLDEST_OPENCV = work_dirs/opencv-4.10
test-opencv: $(call installed,tests) $(OLDEST_OPENCV)
	PYTHONPATH=$(OLDEST_OPENCV) $(PYTHON) -c 'import cv2; assert cv2.__version__ == "4.10.0"'
	PYTHONPATH=$(OLDEST_OPENCV) $(PYTHON) -m pytest -n 2 -m 'not gpu' tests/transforms

$(OLDEST_OPENCV): | $(call installed,tests)
	$(PYTHON) -m pip install --no-compile --no-deps --target $@ opencv-python-headless==4.10.0.84

lint: $(call installed,tests)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter import cli; cli.lint_imports_command()' --no-logo

test-gpu: $(call installed,tests)
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No CUDA device.")'
	$(PYTHON) -m pytest -m gpu

# Without these, malloc returns each freed batch to the system, and page faults double some of
# stock's times. Other flags go in ARGS: make bench ARGS='--cores 4 --only training'
bench: export MALLOC_MMAP_THRESHOLD_ = 2000000000
bench: export MALLOC_TRIM_THRESHOLD_ = 4000000000
bench: $(call installed,peers)
	$(PYTHON) tools/benchmark.py '$(MMGPUAUG_DATA)' $(ARGS)
	$(PYTHON) -m mmgpuaug.kernels.benchmark

accuracy: $(call installed,optional)
	$(PYTHON) tools/compare_accuracy.py '$(MMGPUAUG_DATA)'

.venv/bin/python:
	python3 -m venv .venv

.venv/%.stamp: setup.py $(wildcard requirements/*.txt) | .venv/bin/python
	$(PYTHON) -m pip install --no-compile --editable '.[optional,$*]'
	touch $@
