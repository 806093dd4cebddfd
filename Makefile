# Each target installs what it needs into $(VENV). To use an environment of your own: make test VENV=/path/to/it
PYTHON ?= python3
VENV ?= .venv
# The torch that development and the published figures use. The package itself accepts older ones.
TORCH ?= torch==2.13.0
BIN := $(abspath $(VENV))/bin
PYTEST := "$(BIN)/python" -m pytest

.PHONY: demo test test-long test-all test-simulated lint bench soak test-deepspeed test-s3 test-libraries test-trl test-large test-pretrained test-oldest test-newest gpu packages screenshot

$(VENV)/.nanguard-base:
	test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -c "import torch" 2>/dev/null || "$(BIN)/python" -m pip install --quiet "$(TORCH)"
	touch $@

$(VENV)/.nanguard-with-%: pyproject.toml $(VENV)/.nanguard-base
	"$(BIN)/python" -m pip install --quiet --editable ".[$*]"
	touch $@

# Trains on real digits without the guard, with it, and with its repairs.
demo: $(VENV)/.nanguard-with-demo
	"$(BIN)/python" examples/demo.py

BOTH_CORES := --numprocesses 2 --dist worksteal
SIMULATED := $(PYTEST) $(BOTH_CORES) --simulated -k "sim and not simulated"
# The quick tests. The main ones also run on CUDA and MPS where present.
test: $(VENV)/.nanguard-with-test
	$(PYTEST) $(BOTH_CORES) -m "not slow and not long"

# Those that start processes or try many cases, and those on a simulated accelerator with late copies and limited memory.
test-long: $(VENV)/.nanguard-with-test
	$(PYTEST) $(BOTH_CORES) -m "long and not slow"
	$(SIMULATED) tests/device tests/test_cases.py

test-all: test test-long

# Every promise of every stack on that simulated accelerator.
test-simulated: $(VENV)/.nanguard-with-test
	$(SIMULATED) tests/test_promises.py

# ruff, mypy and the rules on what may import what.
lint: $(VENV)/.nanguard-with-lint
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

# glibc would hand large blocks back to the system after each step, and the page faults would drown what is measured.
STEADY := MALLOC_TRIM_THRESHOLD_=8589934592 MALLOC_MMAP_THRESHOLD_=33554432
bench: $(VENV)/.nanguard-with-test
	$(STEADY) "$(BIN)/python" -m benchmarks $(ONLY)

# The CUDA tests and a timing of two real architectures. On a CPU it runs what it can.
# For a machine with no network. It installs nothing, and needs Lightning, transformers, accelerate and pytest with
# its timeout and xdist plug-ins. Without make: python -m benchmarks.gpu
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu:
	"$(GPU_PYTHON)" -m benchmarks.gpu $(ONLY)

# 100,000 steps with random faults, in which memory, checkpoints and the time per step must not grow.
soak: $(VENV)/.nanguard-with-test
	"$(BIN)/python" -m benchmarks.soak

# The real DeepSpeed engine at stages 1 to 3, in the release that Lightning pins and in the newest.
test-deepspeed: $(VENV)/.nanguard-with-test
	for release in "deepspeed<0.17" deepspeed; do \
		"$(BIN)/python" -m pip install --quiet --upgrade "$$release" && \
		PATH="$(BIN):$$PATH" $(PYTEST) -m slow tests/distributed/test_deepspeed.py || exit 1; \
	done

# The journal and bundles through s3fs, against a local stand-in for S3.
test-s3: $(VENV)/.nanguard-with-test $(VENV)/.nanguard-with-s3
	$(PYTEST) -m slow tests/reporting/test_s3.py

# Models of four Lightning libraries, and four libraries with loops of their own.
# They pin their own dependencies, so they get an environment of their own.
LIBRARIES ?= .venv-libraries
test-libraries:
	test -x "$(LIBRARIES)/bin/python" || $(PYTHON) -m venv "$(LIBRARIES)"
	"$(LIBRARIES)/bin/python" -m pip install --quiet "$(TORCH)" --editable ".[libraries]"
	"$(LIBRARIES)/bin/python" -m pytest -m slow tests/test_libraries.py tests/test_library_loops.py

# TRL's SFTTrainer with LoRA.
test-trl: $(VENV)/.nanguard-with-test $(VENV)/.nanguard-with-trl
	$(PYTEST) -m slow tests/integrations

# A graph that is thousands of steps deep, and a checkpoint of 2 GB.
test-large: $(VENV)/.nanguard-with-test
	$(PYTEST) -m slow tests/replay tests/cli

# Faults planted in downloaded models, and the fine-tuning example.
test-pretrained: $(VENV)/.nanguard-with-test
	$(PYTEST) -m slow tests/test_pretrained.py

# The wheel, the sdist and a git URL, each installed and run outside the checkout.
packages: $(VENV)/.nanguard-with-test
	$(PYTEST) -m slow tests/test_packages.py

# The README's picture, from a real TensorBoard. It needs Chromium and its driver on PATH.
DEMO_FOLDER ?= /tmp/demo
screenshot: $(VENV)/.nanguard-with-demo $(VENV)/.nanguard-with-screenshot
	PATH="$(BIN):$$PATH" "$(BIN)/python" docs/screenshot.py "$(DEMO_FOLDER)"

# The oldest supported versions. An environment that already has that torch saves the download: OLDEST=/path/to/it
OLDEST ?= .venv-oldest
test-oldest:
	test -x "$(OLDEST)/bin/python" || $(PYTHON) -m venv "$(OLDEST)"
	"$(OLDEST)/bin/python" -m pip install --quiet --editable ".[test]" \
		"torch==2.4.*" "lightning==2.4.0" "pytorch-lightning==2.4.0" "transformers<5"
	"$(OLDEST)/bin/python" -m pytest $(BOTH_CORES)

# The newest releases that install.
NEWEST ?= .venv-newest
test-newest:
	test -x "$(NEWEST)/bin/python" || $(PYTHON) -m venv "$(NEWEST)"
	"$(NEWEST)/bin/python" -m pip install --quiet --upgrade torch lightning pytorch-lightning --editable ".[test]"
	"$(NEWEST)/bin/python" -m pytest $(BOTH_CORES)
