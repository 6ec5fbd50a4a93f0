PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEURON_VENV ?= .venv-neuron
ENGINE ?= $(shell docker info >/dev/null 2>&1 && echo docker || echo $(CURDIR)/scripts/local-engine)

.PHONY: run setup test test-neuron lint image-cpu image-cuda image-neuron test-images test-image-cuda test-engine \
	test-install benchmark

run: $(VENV)/.installed
	$(BIN)/genbench suite quick

setup: $(VENV)/.dev-installed $(NEURON_VENV)/.installed

test: $(VENV)/.dev-installed
	$(BIN)/pytest

# Two processes, since the first fakes AWS's packages for good.
test-neuron: $(NEURON_VENV)/.installed
	$(NEURON_VENV)/bin/pytest -o cache_dir=$(NEURON_VENV)/.pytest_cache -m neuron
	$(NEURON_VENV)/bin/pytest -o cache_dir=$(NEURON_VENV)/.pytest_cache -k "$(SHARED_TESTS)"

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror genbench/kernels/*.h genbench/kernels/*.cpp
	$(BIN)/hadolint --config docker/hadolint.yaml docker/Dockerfile.*

image-cpu image-cuda image-neuron: image-%:
	scripts/build-image $(ENGINE) $*

test-images: $(VENV)/.dev-installed image-cpu
	GENBENCH_TEST_ENGINE=$(ENGINE) $(BIN)/pytest -m images tests/test_images.py

test-image-cuda: $(VENV)/.dev-installed image-cuda
	GENBENCH_TEST_ENGINE=$(ENGINE) $(BIN)/pytest -m images tests/test_images_cuda.py

test-engine: $(VENV)/.dev-installed
	GENBENCH_TEST_ENGINE=$(ENGINE) $(BIN)/pytest -m engine

test-install: $(VENV)/.dev-installed
	command -v git >/dev/null || scripts/install-system-packages git
	$(BIN)/pytest -m install

benchmark: $(VENV)/.installed
	$(BIN)/python scripts/benchmark_engines.py
	$(BIN)/python scripts/benchmark_kernels.py
	$(BIN)/python scripts/benchmark_vocoder.py
	$(BIN)/python scripts/benchmark_train.py
	$(BIN)/python scripts/benchmark_compare.py

$(VENV)/.installed: pyproject.toml docker/requirements-cpu.txt
	scripts/make-venv $(PYTHON) $(VENV) docker/requirements-cpu.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

$(VENV)/.dev-installed: $(VENV)/.installed requirements-dev.txt
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -c docker/requirements-cpu.txt
	$(BIN)/python -m pip install --quiet --no-deps bigvgan==2.4.1
	touch $@

# optimum-neuron needs transformers 4.57 and Python 3.11.
$(NEURON_VENV)/.installed: pyproject.toml docker/requirements-neuron.txt requirements-dev.txt
	scripts/make-venv $(PYTHON) $(NEURON_VENV) docker/requirements-neuron.txt
	$(NEURON_VENV)/bin/python -m pip install --quiet --no-deps --editable .
	$(NEURON_VENV)/bin/python -m pip install --quiet hypothesis jsonschema pytest -c requirements-dev.txt
	touch $@
