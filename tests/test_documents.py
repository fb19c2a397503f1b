"""The examples in the README, the docs and the docstrings run, and the released interface stays as it is."""

import doctest
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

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
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT / "examples", text=True)


def test_digits_train_to_the_same_accuracy():
    for module in ("torch", "sklearn", "tqdm"):
        pytest.importorskip(module)
    before, after = map(float, re.findall(r"([\d.]+)% right", run_example("digits.py")))
    assert before > 90
    assert after == pytest.approx(before, abs=1)


def test_the_zarr_example(tmp_path):
    zarr = pytest.importorskip("zarr")
    run_example("zarr_stack.py", "--frames", "6", str(tmp_path))
    flat = fastnn.lrn(zarr.load(tmp_path / "stack.zarr"), (3, 9, 9), axis=(0, 1, 2), alpha=1, beta=0.5, dtype="f4")
    regions = fastnn.fractional_regions(flat.shape, 1.44, axis=(1, 2), overlapping=True, rng=0)
    np.testing.assert_allclose(
        zarr.load(tmp_path / "pooled.zarr"), fastnn.fractional_max_pool(flat, regions), rtol=4e-6
    )


LRN = "size=5, *, axis, alpha=0.0001, beta=0.75, bias=1.0, norm_by_size=True, origin=0, dtype=None, out=None"
RELEASED = {
    "lrn": f"x, {LRN}",
    "lrn_grad": f"grad, x, {LRN}",
    "bias_add": "x, bias, *, axis, dtype=None, out=None",
    "bias_add_grad": "grad, *, axis, dtype=None, out=None",
    "fractional_regions": (
        "shape, ratio=None, *, axis, output_size=None, overlapping=False, pseudo_random=False, rng=None"
    ),
    "Regions": "boundaries, *, axis, overlapping=False",
    "fractional_max_pool": "x, regions, *, out=None",
    "fractional_max_pool_grad": "grad, x, regions, *, out=None",
    "fractional_avg_pool": "x, regions, *, dtype=None, out=None",
    "fractional_avg_pool_grad": "grad, regions, *, out=None",
    "set_num_threads": "n",
    "get_num_threads": "",
    "show_config": "",
}
for name in ("sum", "mean", "prod", "euclidean_norm"):
    RELEASED[f"reduce_{name}"] = "x, axis=None, *, keepdims=False, dtype=None, out=None"
for name in ("min", "max", "all", "any"):
    RELEASED[f"reduce_{name}"] = "x, axis=None, *, keepdims=False, out=None"


def test_the_released_signatures():
    def plain(function):
        parameters = inspect.signature(function).parameters.values()
        return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))[1:-1]

    assert {name: plain(getattr(fastnn, name)) for name in fastnn.__all__} == RELEASED


def test_regions_pickled_by_the_first_release_open():
    stored = (Path(__file__).parent / "regions-0.1.0.pickle").read_bytes()
    assert pickle.loads(stored) == fastnn.Regions([[0, 2, 5], [0, 1, 3]], axis=(1, -1), overlapping=True)
