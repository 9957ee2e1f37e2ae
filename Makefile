# Every target installs what it needs into .venv. To use an environment of your own instead:
#   make test PYTHON=python
PYTHON ?= .venv/bin/python
export MMGPUAUG_DATA ?= ../shared/data
installed = $(if $(filter .venv/bin/python,$(PYTHON)),.venv/$(1).stamp)
# pip compiles nothing, which saves a minute. Python compiles and keeps what is really imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-processes test-trained test-fast test-opencv test-zoos lint test-gpu bench bench-zoos bench-beside gpu-report accuracy

demo: $(call installed,optional)
	$(PYTHON) -m mmgpuaug demo

# Many tests wait for workers, so three of them keep two cores busy.
test: lint
	$(PYTHON) -m pytest -n 3 --dist loadgroup -m 'not gpu and not trained and not processes'

test-processes: $(call installed,tests)
	$(PYTHON) -m pytest -n 2 --dist loadgroup -m 'processes and not gpu'

test-trained: $(call installed,tests)
	$(PYTHON) -m pytest -n 2 --dist loadgroup -m trained

test-fast: $(call installed,tests)
	$(PYTHON) -m pytest -n 2 -m 'not gpu and not slow and not processes'

# `make test` has the newest supported OpenCV. Of Triton's kernels, only warps and contrast follow it.
OLDEST_OPENCV = work_dirs/opencv-4.10
test-opencv: $(call installed,tests) $(OLDEST_OPENCV)
	PYTHONPATH=$(OLDEST_OPENCV) $(PYTHON) -c 'import cv2; assert cv2.__version__ == "4.10.0"'
	PYTHONPATH=$(OLDEST_OPENCV) $(PYTHON) -m pytest -n 2 -m 'not gpu' tests/transforms \
		-k 'not interpreter or Rotate or Shear or Translate or Contrast or ColorJitter'

$(OLDEST_OPENCV): | $(call installed,tests)
	$(PYTHON) -m pip install --no-compile --no-deps --target $@ opencv-python-headless==4.10.0.84

# mmseg's and mmdet's models need a compiled mmcv, which conda-forge has. So they get their own
# environment, and their maintained forks a folder that goes before it on the path.
ZOOS = .venv-zoos
FORKS = $(ZOOS)/forks
test-zoos: export MMGPUAUG_ZOOS = 1
test-zoos: $(ZOOS)/zoos.stamp
	$(ZOOS)/bin/python -m pytest -n 2 -m 'not gpu' tests/zoos/libraries
	PYTHONPATH=$(FORKS) $(ZOOS)/bin/python -c 'import mmdet; assert mmdet.__version__ == "3.5.1"'
	PYTHONPATH=$(FORKS) $(ZOOS)/bin/python -m pytest -n 2 -m 'not gpu' tests/zoos/libraries \
		-k '(test_steps and not reference) or (persistent_workers and not explicit)'

# Both libraries refuse mmcv 2.2.0 by its number alone.
$(ZOOS)/zoos.stamp: requirements/core.txt requirements/zoos.txt requirements/forks.txt
	@command -v micromamba || { echo 'This needs micromamba: https://mamba.readthedocs.io'; exit 1; }
	rm -rf $(ZOOS)
	micromamba create -y -q -p ./$(ZOOS) --override-channels -c conda-forge \
		python=3.11 'mmcv=2.2.0=cpu_py311*' torchvision pip
	$(ZOOS)/bin/python -m pip install --no-compile -r requirements/core.txt -r requirements/zoos.txt
	sed -i.orig -E "s/^(MMCV_MAX|mmcv_maximum_version) = .*/\1 = '2.3.0'/" \
		$(ZOOS)/lib/python3.11/site-packages/mmseg/__init__.py \
		$(ZOOS)/lib/python3.11/site-packages/mmdet/__init__.py
	$(ZOOS)/bin/python -m pip install --no-compile --no-deps --target $(FORKS) -r requirements/forks.txt
	touch $@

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
bench bench-zoos bench-beside gpu-report: export MALLOC_MMAP_THRESHOLD_ = 2000000000
bench bench-zoos bench-beside gpu-report: export MALLOC_TRIM_THRESHOLD_ = 4000000000
bench: $(call installed,peers)
	$(PYTHON) tools/benchmark.py '$(MMGPUAUG_DATA)' $(ARGS)
	$(PYTHON) -m mmgpuaug.kernels.benchmark

bench-zoos: $(ZOOS)/zoos.stamp
	$(ZOOS)/bin/python -m benchmarks.zoos '$(MMGPUAUG_DATA)' $(ARGS)

# The release to compare with: make bench-beside RELEASE=2c7116c
bench-beside: $(call installed,optional) $(ZOOS)/zoos.stamp
	$(PYTHON) -m benchmarks.beside '$(MMGPUAUG_DATA)' $(RELEASE) $(ARGS)
	$(ZOOS)/bin/python -m benchmarks.beside '$(MMGPUAUG_DATA)' $(RELEASE) --only zoos --rounds 3

# One page about this machine's card, in under 10 minutes. Without the data it makes its own images.
gpu-report: $(call installed,tests)
	$(PYTHON) -m benchmarks.gpu_report $(if $(wildcard $(MMGPUAUG_DATA)/flowers/train),--data '$(MMGPUAUG_DATA)') $(ARGS)

accuracy: $(call installed,optional)
	$(PYTHON) tools/compare_accuracy.py '$(MMGPUAUG_DATA)'

.venv/bin/python:
	python3 -m venv .venv

.venv/%.stamp: setup.py $(wildcard requirements/*.txt) | .venv/bin/python
	@echo 'Installing mmgpuaug and what it needs into .venv. That takes a few minutes, once.'
	@$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[optional,$*]'
	@touch $@
