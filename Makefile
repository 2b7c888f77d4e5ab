# Each target sets up what it needs under .venv and .tools.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 3
BIN := $(VENV)/bin
CC_FILES := $(shell find cc benchmarks -name '*.cc' -o -name '*.cu' -o -name '*.h')
NATIVE_INPUTS := $(filter-out cc/tests/% benchmarks/%,$(CC_FILES)) build_support/sources.bzl build_support/libraries.py
BUILD_INPUTS := $(NATIVE_INPUTS) setup.py pyproject.toml

BAZEL_HOME := $(CURDIR)/.tools/bazel
BAZEL := JAVA_HOME=$(BAZEL_HOME)/lib/jvm PYTHON=$(abspath $(BIN))/python $(BAZEL_HOME)/bin/bazel --batch
PEERS := .venv-peers
TFRA := .venv-tfra
WHEEL_TOOLS := .tools/wheel

.PHONY: demo test lint format docs sanitize bazel-test benchmark

demo: $(VENV)/installed
	$(BIN)/python examples/movielens.py $(RATINGS)

# A file's tests stay in one process, so that its clusters and twins are made once.
# Without bytecode files, each program that a test starts would compile the package again.
test: $(VENV)/installed
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder

# The recipes of docs/moving-in.md in the real libraries. `make test` uses recordings of those.
.PHONY: test-peers
test-peers: $(VENV)/installed $(PEERS)/recipes $(TFRA)/recipes
	TORCH_PYTHON=$(abspath $(PEERS))/bin/python TFRA_PYTHON=$(abspath $(TFRA))/bin/python \
	  TF_SPARSE_EVERY_CASE=1 $(BIN)/python -m pytest tests/test_moving_in.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CC_FILES)

format: $(VENV)/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CC_FILES)

# Only a full build finds every broken link.
docs: $(VENV)/installed
	rm -rf build/docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs . build/docs
	@echo "The site begins at build/docs/index.html."

sanitize: $(BAZEL_HOME)/bin/bazel
	$(BAZEL) test --config=asan //:core_test
	$(BAZEL) test --config=tsan //:core_test
	$(PYTHON) build_support/sanitize_kernels.py

bazel-test: sanitize $(VENV)/installed
	$(BAZEL) test //...
	PYTHONPATH=bazel-bin $(BIN)/python -c "import _core, tensorflow as tf; _core.instruction_sets(); \
	  tf.load_op_library('bazel-bin/libtf_sparse_ops.so').tf_sparse_deduplicate([1], [1.0], 2)"

benchmark: $(VENV)/installed $(PEERS)/installed $(TFRA)/installed
	$(BIN)/python -m benchmarks.fit --peers-python $(abspath $(PEERS))/bin/python
	$(BIN)/python -m benchmarks.compiled
	$(BIN)/python -m benchmarks.skipping
	$(BIN)/python -m benchmarks.monitoring
	$(BIN)/python -m benchmarks.updates --peers-python $(abspath $(PEERS))/bin/python
	$(BIN)/python -m benchmarks.tables --peers-python $(abspath $(PEERS))/bin/python
	$(BIN)/python -m benchmarks.dynamic --tfra-python $(abspath $(TFRA))/bin/python
	$(BIN)/python -m benchmarks.retrieval
	$(BIN)/python -m benchmarks.serving

# The libraries are compiled again only after a change to the C++, so packing again takes seconds.
.PHONY: wheel wheel-test
wheel: build/wheel/build.json $(WHEEL_TOOLS)/installed
	PATH="$(abspath $(WHEEL_TOOLS))/bin:$$PATH" python build_support/wheel_pack.py

wheel-test: wheel
	$(WHEEL_TOOLS)/bin/python build_support/wheel_check.py $(TENSORFLOWS)

build/wheel/build.json: $(NATIVE_INPUTS) build_support/wheel_libraries.py | $(WHEEL_TOOLS)/installed
	@echo "Compiling tf_sparse for each TensorFlow, which takes a few minutes."
	$(WHEEL_TOOLS)/bin/python build_support/wheel_libraries.py

$(WHEEL_TOOLS)/installed:
	$(PYTHON) -m venv $(WHEEL_TOOLS)
	$(WHEEL_TOOLS)/bin/python -m pip install --quiet 'auditwheel>=6.5' patchelf 'setuptools>=77' wheel
	touch $@

$(BAZEL_HOME)/bin/bazel:
	micromamba create --yes --quiet --prefix $(BAZEL_HOME) --channel conda-forge bazel=$$(cat .bazelversion)

$(PEERS)/installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	DS_BUILD_OPS=0 $(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@

$(TFRA)/installed: benchmarks/dynamic/tfra.txt
	$(PYTHON) -m venv $(TFRA)
	$(TFRA)/bin/python -m pip install --quiet --requirement $<
	touch $@

# TorchRec asks for FBGEMM's GPU build, which would replace the one for CPUs.
$(PEERS)/recipes: $(PEERS)/installed tests/programs/recipes_torch.txt
	$(PEERS)/bin/python -m pip install --quiet --requirement tests/programs/recipes_torch.txt
	$(PEERS)/bin/python -m pip install --quiet --no-deps torchrec==1.8.0
	touch $@

$(TFRA)/recipes: $(TFRA)/installed
	$(TFRA)/bin/python -m pip install --quiet tensorflow-recommenders==0.7.7
	touch $@

# TensorFlow comes first, or pip would fetch a second copy just to build against.
# TensorFlow 2.22 accepts NumPy 2.6, but cannot be imported beside it.
$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet tensorflow 'numpy<2.6'
	touch $@

$(VENV)/installed: $(VENV)/created $(BUILD_INPUTS)
	@echo "Compiling tf_sparse, which takes a few minutes."
	$(BIN)/python -m pip install --quiet --editable ".[examples,test,lint,docs]"
	touch $@
