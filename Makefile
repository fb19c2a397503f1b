# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# cython-lint looks for pycodestyle there, and auditwheel for a recent patchelf.
export PATH := $(CURDIR)/$(BIN):$(PATH)
export FASTNN_BUILD_ALL := 1
CYTHON := $(shell find fastnn -name '*.pyx' -o -name '*.px[di]')
HEADERS := $(shell find fastnn -name '*.h' -o -name '*.hpp')
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
# The others reach no native code that these tests do not. A file that is ignored imports no framework.
NATIVE_TESTS := $(foreach name,gpu jax tensorflow dask programs documents,--ignore-glob 'tests/*$(name)*')
NATIVE_TESTS += -k "not (gpu or emulated or cuda or jax or tensorflow or dask \
    or compiles or either_order or data_loader or (guest and pytorch))"
SANITIZED := build/sanitize$(if $(FASTNN_TEST_FULL),-full)

.PHONY: demo docs test test-gpu test-full sanitized-build sanitize sdist wheel bench lint clean
.SECONDARY:

demo: .venv/built .venv/group-demo
	$(BIN)/python examples/demo.py demo.png

docs: .venv/built .venv/group-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

test: .venv/built .venv/group-test build/onnxruntime
	$(PYTEST)

test-gpu: .venv/built .venv/group-test
	$(PYTEST) -k "gpu or emulated or cuda"

# Every case, where `test` and `sanitize` run a sample.
test-full:
	$(MAKE) test sanitize FASTNN_TEST_FULL=1

# Of the machine's best instruction set alone, except in the full run.
sanitized-build: .venv/group-build
	FASTNN_SANITIZE=1 FASTNN_BUILD_ALL=$(FASTNN_TEST_FULL) \
	$(BIN)/python setup.py --quiet build --build-base $(SANITIZED) --build-lib $(SANITIZED)/lib

# Python is not built with the sanitizers, so their runtime is preloaded, and what it never frees is no leak.
sanitize: .venv/group-test sanitized-build
	PYTHONPATH=$(CURDIR)/$(SANITIZED)/lib PYTHONSAFEPATH=1 FASTNN_SANITIZE=1 \
	FASTNN_TEST_EXAMPLES=$(if $(FASTNN_TEST_FULL),50,25) \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
	$(PYTEST) --capture=sys $(NATIVE_TESTS)

sdist: .venv/group-build LICENSE-gcc-runtime.txt
	$(BIN)/python -m build --no-isolation --sdist

wheel: sdist
	tools/build-wheel linux-64 $$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')

bench: .venv/built .venv/group-bench
	mkdir -p build
	$(BIN)/python -m pytest bench -q --benchmark-json build/bench.json --benchmark-quiet
	$(BIN)/python bench/report.py build/bench.json
	$(BIN)/python bench/errors.py
	$(BIN)/python bench/memory.py
	$(BIN)/python bench/guest.py
	$(BIN)/python bench/sweep.py

lint: .venv/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(CYTHON)
	$(BIN)/mypy

clean:
	rm -rf .venv build dist demo.png *.egg-info LICENSE-*
	find fastnn -name '*.so' -delete

# The licences of what a wheel bundles, from Debian's packages. The sdist and the wheels take up each that is present.
LICENSE-gcc-runtime.txt: /usr/share/doc/libgomp1/copyright /usr/share/common-licenses/GPL-3
	cat $^ > $@

LICENSE-mingw-w64.txt: /usr/share/doc/mingw-w64-common/copyright
	cat $^ > $@

# For its C header alone. Without it, one test is skipped.
build/onnxruntime:
	-micromamba create --quiet --yes --no-deps --prefix $(CURDIR)/$@ --channel conda-forge 'onnxruntime-cpp=1.24.2=*cpu'

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	touch $@

.venv/group-%: pyproject.toml .venv/created
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

# Each group brings NumPy. Without dependencies, this can run while pip installs one.
.venv/built: setup.py pyproject.toml fastnn/_bias.py fastnn/_lrn.py fastnn/_reduce.py $(CYTHON) $(HEADERS) .venv/created
	$(BIN)/python -m pip install --no-deps --editable .
	touch $@
