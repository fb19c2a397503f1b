"""The examples in the README, the docs and the docstrings run."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from interpreters import needs_plain_malloc

import fastnn

ROOT = Path(__file__).parent.parent
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page):
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        for module in re.findall(r"(?m)^import (\w+)", example):
            pytest.importorskip(module)
        exec(example, {})


@pytest.mark.parametrize("name", [name for name in fastnn.__all__ if not name.endswith(("threads", "config"))])
def test_a_docstrings_examples_run(name):
    test = doctest.DocTestParser().get_doctest(
        getattr(fastnn, name).__doc__, {"fastnn": fastnn, "np": np}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted > failed == 0


def run_example(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT / "examples", text=True, timeout=900)


def test_digits_train_to_the_same_accuracy():
    for module in ("torch", "sklearn", "tqdm"):
        pytest.importorskip(module)
    before, after = map(float, re.findall(r"([\d.]+)% right", run_example("digits.py")))
    assert before > 90
    assert after == pytest.approx(before, abs=1)


@needs_plain_malloc
def test_the_zarr_example(tmp_path):
    zarr = pytest.importorskip("zarr")
    run_example("zarr_stack.py", "--frames", "6", str(tmp_path))
    flat = fastnn.lrn(zarr.load(tmp_path / "stack.zarr"), (3, 9, 9), axis=(0, 1, 2), alpha=1, beta=0.5, dtype="f4")
    regions = fastnn.fractional_regions(flat.shape, 1.44, axis=(1, 2), overlapping=True, rng=0)
    np.testing.assert_allclose(
        zarr.load(tmp_path / "pooled.zarr"), fastnn.fractional_max_pool(flat, regions), rtol=4e-6
    )
