PYTHON ?= python3
WORKERS ?= 2
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# The top-level kernels/ must not hide Hugging Face's package of that name.
export PYTHONSAFEPATH := 1

# With a GPU, SGLang's own pins choose the versions.
PACKAGE := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '-e ".[cuda,dev]"' \
	|| echo '-c constraints.txt -e ".[dev]"')

# A file's tests share its servers, so each file stays with one worker.
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder
PURE_TESTS := $(addprefix tests/,runtime/speculation/policy runtime/speculation/test_stats.py \
	runtime/reasoning/test_leaks.py runtime/reasoning/test_prompts.py checkpoint/test_check.py \
	launch/test_plan.py memory/test_speculation.py launch/test_hardware.py launch/test_output.py doctor check client bench \
	patching test_pure_modules.py) --ignore tests/patching/test_real_wheel.py

.PHONY: serve test test-fast test-full test-image lint setup gpu-bundle

serve: $(INSTALLED)  ## make serve ARGS="MODEL --port 8000"
	exec $(BIN)/sgl-eagle serve $(ARGS)

test: $(INSTALLED)
	$(PYTEST) -m "not full" $(ARGS)

test-fast: $(INSTALLED)  ## the pure cores: no server, no training, no kernel
	$(PYTEST) -m "not full" $(PURE_TESTS) $(ARGS)

test-full: $(INSTALLED)
	$(PYTEST) $(ARGS)

test-image:  ## as root, with buildah and debootstrap; see docs/deployment.md
	$(PYTHON) deploy/try_image.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-bundle: $(INSTALLED)  ## see docs/gpu-bundle.md
	$(BIN)/python gpu/pack.py

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("sgl-eagle needs Python 3.11 or newer. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(PACKAGE)
	touch $@
