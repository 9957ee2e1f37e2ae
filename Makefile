# Every target installs what it needs into .venv. To use an environment of your own instead:
#   make test PYTHON=python
PYTHON ?= .venv/bin/python
export MMGPUAUG_DATA ?= ../shared/data
installed = $(if $(filter .venv/bin/python,$(PYTHON)),.venv/$(1).stamp)
# pip compiles nothing, which saves a minute. Python compiles and keeps what is really imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-gpu bench accuracy

demo: $(call installed,optional)
	$(PYTHON) -m mmgpuaug demo

test: lint
	$(PYTHON) -m pytest -n 2 --dist loadgroup -m 'not gpu'

lint: $(call installed,tests)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

test-gpu: $(call installed,tests)
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No CUDA device.")'
	$(PYTHON) -m pytest -m gpu

bench: $(call installed,peers)
	$(PYTHON) tools/benchmark.py '$(MMGPUAUG_DATA)'
	$(PYTHON) -m mmgpuaug.kernels.benchmark

accuracy: $(call installed,optional)
	$(PYTHON) tools/compare_accuracy.py '$(MMGPUAUG_DATA)'

.venv/bin/python:
	python3 -m venv .venv

.venv/%.stamp: setup.py $(wildcard requirements/*.txt) | .venv/bin/python
	$(PYTHON) -m pip install --no-compile --editable '.[optional,$*]'
	touch $@
