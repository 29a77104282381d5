PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
VENV ?= .venv
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

.PHONY: run test lint compare gpu survey

run: $(VENV)/installed
	$(VENV)/bin/warmline chat $(MODEL)

test: $(VENV)/installed-dev
	$(VENV)/bin/pytest -n 2 --dist worksteal

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

compare: $(VENV)/installed-dev
	$(VENV)/bin/python benchmarks/compare.py $(ARGS)

# With whichever Python has Warmline, its test tools and a CUDA build of PyTorch.
gpu:
	$(PYTHON) -m pytest tests/backends/torch -k 'not every_feature or qwen3_5'
	$(PYTHON) benchmarks/gpu.py

# The same Python. Offline, in under ten minutes: a sweep of threads, and with a GPU, its checks.
survey:
	$(PYTHON) benchmarks/survey.py

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(VENV)/bin/pip
	$(VENV)/bin/pip install --editable .
	touch $@

$(VENV)/installed-dev: $(BUILD_INPUTS) | $(VENV)/bin/pip
	$(VENV)/bin/pip install --no-compile --editable '.[dev]'
	touch $@ $(VENV)/installed
