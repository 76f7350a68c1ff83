# docs/development.md says what each target does, and how long it takes.
TORCH ?= torch
BIN := $(CURDIR)/.venv/bin
# `make test-full` widens both.
MARKERS ?= not exhaustive
OLD_TRITON_TESTS ?= triton and (90 or not fit_the_card)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal -m "$(MARKERS)"
# A GPU machine may have no network, so these use what is installed and download nothing.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON) python3)
# ninja reads MAKEFLAGS, and cannot open the job server that `make test` names there.
INSTALL = MAKEFLAGS= PATH="$(BIN):$$PATH" $(BIN)/pip install -q --no-build-isolation -Cbuild-dir=build/dev
ON_HOST := -Ccmake.define.POSE_KERNELS_CUDA_ON_HOST=ON
# Out-of-line checks, and no use-after-scope checks, cut the build time to a third.
QUICK_ASAN := --param=asan-instrumentation-with-call-threshold=0 -fno-sanitize-address-use-after-scope
# These tests need gigabytes of memory, or cover no additional C++.
NOT_SANITIZED := at_scale or memory.py or past_32_bits or bit_for_bit or gradcheck or derivatives \
	or inductor or compiled or exported or opcheck

.PHONY: demo dev test lint test-python test-tune test-gpu-code build-asan test-asan
.PHONY: test-full test-installs bench bench-all bench-host gpu-check gpu-tune

.venv/build-tools: pyproject.toml
	test -x $(BIN)/python || $(or $(PYTHON),$(shell tools/find_python.sh)) -m venv .venv
	$(BIN)/pip install -q "pip>=23.1" scikit-build-core pybind11 cmake ninja
	touch $@

demo: .venv/build-tools
	$(INSTALL) "$(TORCH)" -e .
	$(BIN)/pose-kernels demo

dev: .venv/build-tools
	$(INSTALL) $(ON_HOST) "$(TORCH)" -e ".[dev]"

# mypy uses one core, so it overlaps with another target. test-python runs alone, since some of
# its tests measure time.
test:
	$(MAKE) --jobs=2 --output-sync=target lint test-gpu-code
	$(MAKE) --assume-old=dev test-python

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $$(find csrc -type f)
	mkdir -p build/typing/pose_kernels && ln -sfn ../../../models build/typing/pose_kernels/models
	$(BIN)/mypy

test-python: dev
	$(PYTEST) --ignore tests/gpu_code

test-tune: dev
	TRITON_INTERPRET=1 POSE_KERNELS_CUDA_ON_HOST=1 $(BIN)/python -m bench.ops.tune --tiny

build/triton-3.6: | dev
	$(BIN)/pip install -q --no-deps --no-compile --target $@ "triton==3.6.*"

test-gpu-code: dev build/triton-3.6
	TRITON_INTERPRET=0 $(PYTEST) tests/gpu_code
	TRITON_INTERPRET=0 PYTHONPATH=build/triton-3.6 $(PYTEST) tests/gpu_code -k "$(OLD_TRITON_TESTS)"

build-asan: .venv/build-tools
	MAKEFLAGS= $(BIN)/python tools/side_build.py build/asan $(ON_HOST) \
		-Ccmake.define.POSE_KERNELS_SANITIZE=ON -Ccmake.define.POSE_KERNELS_CUDA=OFF \
		-Ccmake.define.CMAKE_CXX_FLAGS="$(QUICK_ASAN)"

# Python itself is not instrumented, so the sanitizer's library must load first, and libstdc++
# with it for exceptions to work.
test-asan: dev build-asan
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=16:malloc_context_size=2 \
		CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 \
		build/asan/bin/python -m pytest -q -n auto --dist worksteal --capture=sys tests/ops \
		-m "cpu or cuda" -k "not ($(NOT_SANITIZED))"

test-full:
	$(MAKE) test MARKERS= OLD_TRITON_TESTS=triton
	$(MAKE) --assume-old=dev --jobs=2 --output-sync=target test-tune test-asan
	$(MAKE) --assume-old=dev test-installs

test-installs: dev
	$(BIN)/python -m pytest -v --timeout=3600 --durations=0 tests/installs

bench: dev
	$(BIN)/python -m pytest -q bench --results=build/bench/cpu.json $(ARGS)
	$(BIN)/python -m bench.report build/bench/cpu.json

bench-all: bench
	$(BIN)/python -m bench.sweep
	$(BIN)/python -m bench.steps
	$(BIN)/python -m bench.pipeline $(if $(POSE_KERNELS_DATA),--data $(POSE_KERNELS_DATA))

bench-host: dev
	$(BIN)/python -m bench.ops.host $(ARGS)

gpu-check:
	$(GPU_PYTHON) -m tools.gpu_check $(ARGS)

gpu-tune:
	$(GPU_PYTHON) tools/side_build.py build/gpu-check/build
	build/gpu-check/build/bin/python -m bench.ops.tune $(ARGS)
