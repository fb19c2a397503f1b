# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# cython-lint looks for pycodestyle there.
export PATH := $(PATH):$(CURDIR)/$(BIN)
CYTHON := $(wildcard fastnn/_cpu/*.pyx fastnn/_cpu/*.pxd fastnn/_cpu/kernels/*.pyx)
# These run with PyTorch imported first, as docs/drop-ins.md advises.
TORCH_MODELS := test_training_step or test_fractional_pooling

.PHONY: demo test test-gpu bench lint clean
.SECONDARY:

demo: .venv/built .venv/group-demo
	$(BIN)/python examples/demo.py demo.png

test: .venv/built .venv/group-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4

test-gpu: .venv/built .venv/group-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -k "gpu or emulated or cuda"

bench: .venv/built .venv/group-bench
	mkdir -p build
	$(BIN)/python -m pytest bench -q -k "not ($(TORCH_MODELS))" --benchmark-json build/bench.json --benchmark-quiet
	$(BIN)/python -m pytest bench -q -k "$(TORCH_MODELS)" -p torch --benchmark-json build/torch.json --benchmark-quiet
	$(BIN)/python bench/report.py build/bench.json build/torch.json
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
