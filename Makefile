# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# cython-lint looks for pycodestyle there, and auditwheel for a recent patchelf.
export PATH := $(CURDIR)/$(BIN):$(PATH)
CYTHON := $(wildcard fastnn/_cpu/*.pyx fastnn/_cpu/*.pxd fastnn/_cpu/kernels/*.pyx)
CPU_TESTS := -k "not (gpu or emulated or cuda)"

.PHONY: demo test test-gpu sanitize wheel bench lint clean
.SECONDARY:

demo: .venv/built .venv/group-demo
	$(BIN)/python examples/demo.py demo.png

test: .venv/built .venv/group-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4

test-gpu: .venv/built .venv/group-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -k "gpu or emulated or cuda"

# Python is not built with the sanitizers, so their runtime is preloaded, and what it never frees is no leak.
sanitize: .venv/group-test .venv/group-build
	FASTNN_SANITIZE=1 $(BIN)/python setup.py --quiet build --build-base build/sanitize --build-lib build/sanitize/lib
	PYTHONPATH=$(CURDIR)/build/sanitize/lib PYTHONSAFEPATH=1 FASTNN_SANITIZE=1 \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --capture=sys $(CPU_TESTS)

wheel: .venv/group-build
	rm -rf dist build/unrepaired
	$(BIN)/python -m build --outdir build/unrepaired
	$(BIN)/auditwheel repair --strip --wheel-dir dist build/unrepaired/*.whl
	cp build/unrepaired/*.tar.gz dist

bench: .venv/built .venv/group-bench
	mkdir -p build
	$(BIN)/python -m pytest bench -q --benchmark-json build/bench.json --benchmark-quiet
	$(BIN)/python bench/report.py build/bench.json
	$(BIN)/python bench/errors.py
	$(BIN)/python bench/guest.py
	$(BIN)/python bench/sweep.py

lint: .venv/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(CYTHON)
	$(BIN)/mypy

clean:
	rm -rf .venv build dist demo.png *.egg-info
	find fastnn -name '*.so' -delete

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	touch $@

.venv/group-%: pyproject.toml .venv/created
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

.venv/built: setup.py pyproject.toml $(CYTHON) $(wildcard fastnn/_cpu/rows/*) .venv/created
	$(BIN)/python -m pip install --editable .
	touch $@
