"""The examples in the README, the docs and the docstrings run, and the reference has every public name."""

import doctest
import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from interpreters import needs_plain_malloc
from sampling import only_in_full

import fastnn

ROOT = Path(__file__).parent.parent
PACKAGE = Path(fastnn.__file__).parent
SOURCES = sorted(path.relative_to(PACKAGE) for pattern in ("*.py", "*.pyx") for path in PACKAGE.rglob(pattern))
FRAMEWORKS = {
    "fastnn.compat.torch": ["torch"],
    "fastnn.compat.onnx": ["onnx", "onnxruntime"],
    "fastnn.compat.jax": ["jax"],
    "fastnn.compat.xarray": ["xarray"],
}


def read(path):
    return path.read_text(encoding="utf-8")


def skip_without_imports_of(code):
    for module in re.findall(r"(?m)^(?:>>> )?(?:import|from) (\w+)", code):
        pytest.importorskip(module)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in read(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, capsys):
    """A comment after `print(...)` is what it prints."""
    for example in re.findall(r"```python\n(.*?)```", read(page), re.DOTALL):
        skip_without_imports_of(example)
        exec(example, {})
        printed, promised = capsys.readouterr().out, re.findall(r"(?m)^print\(.*\)  # (.*)", example)
        assert not promised or printed.splitlines() == promised


def docstrings_with_examples():
    """From the sources, so that none is out of reach and collecting them imports no framework."""
    for source in SOURCES:
        text = read(PACKAGE / source)
        for match in re.finditer(r'f?"""(.*?)"""', text, re.DOTALL):
            if ">>>" in match[1] and not match[0].startswith("f"):  # a template's examples are run once filled in
                line = text.count("\n", 0, match.start())
                yield pytest.param(source, line, inspect.cleandoc(match[1]), id=f"{source.as_posix()}:{line + 1}")


class AnyDefaultInteger(doctest.OutputChecker):
    """NumPy leaves its default integer's name out, and before 2.0 that is int32 on Windows."""

    def check_output(self, want, got, flags):
        if np.dtype(int) == np.int32:
            want, got = (re.sub(r", dtype=int(32|64)", "", text) for text in (want, got))
        return super().check_output(want, got, flags)


@pytest.mark.parametrize(("source", "line", "docstring"), list(docstrings_with_examples()))
def test_a_docstrings_examples_run(source, line, docstring):
    skip_without_imports_of(docstring)
    names = {"fastnn": fastnn, "np": np}
    test = doctest.DocTestParser().get_doctest(docstring, names, source.name, str(PACKAGE / source), line)
    failed, attempted = doctest.DocTestRunner(AnyDefaultInteger(), False, doctest.ELLIPSIS).run(test)
    assert attempted > failed == 0


def public_modules():
    for source in SOURCES:
        name = ".".join(("fastnn", *source.with_suffix("").parts)).removesuffix(".__init__")
        if "._" not in name:
            yield name


def names_in_the_reference():
    modules, module = {}, None
    for directive, name in re.findall(r"(?m)^\.\. (\w+):: (?:\S+::)?(\S+)", read(ROOT / "docs/reference.md")):
        if directive == "automodule":
            modules[name] = set()
        if directive.endswith("module"):
            module = name
        else:
            modules[module].add(name)
    return modules


def docstring_of(value):
    """Its own, not that of a base class or of `functools.partial`."""
    return getattr(value, "func", value).__doc__ or ""


@pytest.mark.parametrize("name", list(public_modules()))
def test_every_public_name_is_in_the_reference_with_a_docstring_and_an_example(name):
    for framework in FRAMEWORKS.get(name, []):
        pytest.importorskip(framework)
    module = importlib.import_module(name)
    public = {one: getattr(module, one) for one in ([] if name == "fastnn.compat" else module.__all__)}
    functions = {one: value for one, value in public.items() if callable(value)}
    assert [one for one, value in functions.items() if ">>>" not in docstring_of(value)] == []

    # Data has no docstring, so its module's lists it under "Attributes".
    assert set(re.findall(r"(?m)^(\w+) : ", module.__doc__)) == public.keys() - functions.keys()

    members = {}  # autodoc finds a class's by itself
    for owner, value in public.items():
        if isinstance(value, type | SimpleNamespace):
            found = {f"{owner}.{one}": member for one, member in vars(value).items() if not one.startswith("_")}
            (members if isinstance(value, type) else functions).update(found)
    assert names_in_the_reference().get(name) == functions.keys()
    assert [one for one, value in (functions | members).items() if not docstring_of(value)] == []


def run_example(*arguments):
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # waking the suite's seven would take most of the time
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=ROOT / "examples", env=one_thread, text=True, timeout=900)


@pytest.mark.parametrize("setting", ["digits.EPOCHS = 3", *only_in_full("")])
def test_digits_train_to_the_same_accuracy(setting):
    for module in ("torch", "sklearn", "tqdm"):
        pytest.importorskip(module)
    printed = run_example("-c", f"import digits\n{setting}\ndigits.main()")
    before, after = map(float, re.findall(r"([\d.]+)% right", printed))
    assert before > 90
    assert after == pytest.approx(before, abs=1)


def test_standardised_images_have_no_mean_and_unit_spread():
    for module in ("sklearn", "PIL"):
        pytest.importorskip(module)
    after = run_example("standardise.py").partition("after")[2]
    assert list(map(float, re.findall(r"-?\d[\d.e+-]*", after))) == pytest.approx([0, 0, 0, 1, 1, 1], abs=1e-5)


def test_local_contrast_evens_out_the_lighting_and_keeps_the_gaps():
    for module in ("sklearn", "PIL"):
        pytest.importorskip(module)
    lines = run_example("local_contrast.py").splitlines()
    before, after = (list(map(float, re.findall(r"-?[\d.]+", line))) for line in lines)
    assert before[0] - before[1] > 50
    assert after == pytest.approx([0, 0, before[2]], abs=0.1)


def test_the_median_of_a_stack_has_no_cosmic_rays():
    mean, median = (float(line.split()[-1]) for line in run_example("median_stack.py").splitlines())
    assert median < 30 < 2000 < mean


def test_the_transformer_block_is_the_same_with_fastnn():
    assert 0 < float(run_example("transformer_block.py").split()[-1]) < 1e-4


def test_the_netcdf_example():
    pytest.importorskip("netCDF4")
    assert "Both equal numpy.ma's" in run_example("netcdf_gaps.py")


@needs_plain_malloc
def test_the_zarr_example(tmp_path):
    pytest.importorskip("resource")  # which Windows lacks
    zarr = pytest.importorskip("zarr")
    run_example("zarr_stack.py", "--frames", "6", str(tmp_path))
    flat = fastnn.lrn(zarr.load(tmp_path / "stack.zarr"), (3, 9, 9), axis=(0, 1, 2), alpha=1, beta=0.5, dtype="f4")
    regions = fastnn.fractional_regions(flat.shape, 1.44, axis=(1, 2), overlapping=True, rng=0)
    np.testing.assert_allclose(
        zarr.load(tmp_path / "pooled.zarr"), fastnn.fractional_max_pool(flat, regions), rtol=4e-6
    )
