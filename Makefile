# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# cython-lint looks for pycodestyle there, and auditwheel for a recent patchelf.
export PATH := $(CURDIR)/$(BIN):$(PATH)
export FASTNN_BUILD_ALL := 1
CYTHON := $(shell find fastnn -name '*.pyx' -o -name '*.px[di]')
# JAX, TensorFlow, Dask and whole programs reach no native code that the other tests do not.
NATIVE_TESTS := -k "not (gpu or emulated or cuda or jax or tensorflow or dask or programs or documents)"

.PHONY: demo docs test test-gpu sanitize sdist wheel bench lint clean
.SECONDARY:

demo: .venv/built .venv/group-demo
	$(BIN)/python examples/demo.py demo.png

docs: .venv/built .venv/group-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

test: .venv/built .venv/group-test build/onnxruntime
	$(BIN)/python -m pytest -n auto --maxprocesses 4

test-gpu: .venv/built .venv/group-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -k "gpu or emulated or cuda"

# Python is not built with the sanitizers, so their runtime is preloaded, and what it never frees is no leak.
sanitize: .venv/group-test .venv/group-build
	FASTNN_SANITIZE=1 $(BIN)/python setup.py --quiet build --build-base build/sanitize --build-lib build/sanitize/lib
	PYTHONPATH=$(CURDIR)/build/sanitize/lib PYTHONSAFEPATH=1 FASTNN_SANITIZE=1 FASTNN_TEST_EXAMPLES=50 \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --capture=sys $(NATIVE_TESTS)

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

.venv/built: setup.py pyproject.toml fastnn/_reduce.py $(CYTHON) $(wildcard fastnn/*/*.h fastnn/*/*/*.h*) .venv/created
	$(BIN)/python -m pip install --editable .
	touch $@
