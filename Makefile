# Each target sets up what it needs under .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CC_FILES := $(shell find cc benchmarks -name '*.cc' -o -name '*.h')
BUILD_INPUTS := $(filter-out cc/tests/% benchmarks/%,$(CC_FILES)) setup.py pyproject.toml build_support/sources.bzl

.PHONY: demo test lint format

demo: $(VENV)/installed
	$(BIN)/python examples/movielens.py $(RATINGS)

test: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CC_FILES)

format: $(VENV)/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CC_FILES)

# TensorFlow comes first, or pip would fetch a second copy just to build against.
$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet tensorflow
	touch $@

$(VENV)/installed: $(VENV)/created $(BUILD_INPUTS)
	@echo "Compiling tf_sparse, which takes a minute or two."
	$(BIN)/python -m pip install --quiet --editable ".[examples,test,lint]"
	touch $@
