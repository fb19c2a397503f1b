"""NVRTC compiles every build that any call can ask for. This needs no GPU."""

import itertools
import re

import arrays as ar
import numpy as np
import pytest

import fastnn
from fastnn import _planes
from fastnn._dispatch import BACKENDS
from fastnn._gpu import GpuBackend, variants
from gpu.emulator import DeviceArray, Emulator

DTYPES = ar.FLOATS + ar.INTEGERS + ar.COMPLEX + ar.BOOL


class Recorder(Emulator):
    def __init__(self):
        super().__init__()
        self.builds = {}

    def launch(self, variant, name, *_):
        self.builds.setdefault(variant, set()).add(name)


def every_call(x, other):
    regions, out = fastnn.Regions([[0, 1, 2]], axis=0), {"dtype": other.dtype}
    for options in ({}, {"beta": 9.0}, {"alpha": 1e300}):
        yield fastnn.lrn, [x], {"axis": 0} | out | options
        yield fastnn.lrn_grad, [other, x], {"axis": 0} | out | options
    yield fastnn.bias_add, [x, other[0]], {"axis": 0} | out
    yield fastnn.fractional_max_pool, [x, regions], {}
    yield fastnn.fractional_max_pool_grad, [other, x, regions], {}
    yield fastnn.fractional_avg_pool, [x, regions], out
    yield fastnn.fractional_avg_pool_grad, [x, regions], {}
    for name in ("sum", "mean", "prod", "euclidean_norm", "min", "max", "all", "any"):
        yield getattr(fastnn, f"reduce_{name}"), [x], out if name in ("sum", "mean", "prod", "euclidean_norm") else {}


def every_build():
    recorder = Recorder()
    BACKENDS[DeviceArray] = GpuBackend(recorder)
    for dtypes in itertools.product(DTYPES, repeat=2):
        for function, arguments, keywords in every_call(*(np.ones((2, 2), d).view(DeviceArray) for d in dtypes)):
            try:
                result = function(*arguments, **keywords)
            except TypeError:
                continue
            strided = np.empty((*result.shape, 2), result.dtype).view(DeviceArray)[..., 0]
            function(*arguments, **keywords, out=strided)
    for dtype in ar.FLOATS:
        x, starts, indices = (np.zeros((1, 1, 1, 1), d).view(DeviceArray) for d in (dtype, "i4", "i8"))
        for function in (_planes.plane_max, _planes.plane_max_grad):
            function(x, starts[0].repeat(2, 2), [1, 1], indices, x.copy())
    del BACKENDS[DeviceArray]
    return recorder.builds


BUILDS = every_build()


@pytest.fixture(scope="module")
def run_nvrtc():
    pytest.importorskip("cupy")
    from fastnn._gpu.cupy_driver import run_nvrtc

    return run_nvrtc


def test_every_source_is_asked_for():
    assert {build.file for build in BUILDS} == {path.name for path in variants.SOURCES.glob("*.cu")}


@pytest.mark.parametrize("capability", [70, 90])
@pytest.mark.parametrize("build", sorted(BUILDS), ids=lambda build: "".join([build.file, *build.macros]))
def test_compiles_without_spills(run_nvrtc, build, capability):
    from fastnn._gpu.cupy_driver import nvrtc

    if capability not in nvrtc.getSupportedArchs():
        pytest.skip(f"NVRTC {nvrtc.getVersion()} has no sm_{capability}")
    options = [*variants.options_for(build, f"sm_{capability}"), "--ptxas-options=--verbose"]
    binary, log = run_nvrtc((variants.SOURCES / build.file).read_text(), build.file, options)
    assert binary.startswith(b"\x7fELF")
    assert set(re.findall(r"entry function '(\w+)'", log)) >= BUILDS[build]
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log


def test_a_newer_gpu_gets_ptx_that_keeps_subnormals(run_nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNN_CACHE_DIR", str(tmp_path))
    build = variants.variant("bias.cu", fastnn._dtypes.Element.FLOAT32, WORK="float")
    ptx = variants.cached_binary(build, "compute_90", "", run_nvrtc).read_text()
    assert "ld.global.v4" in ptx
    assert "st.global.v4" in ptx
    assert ".ftz" not in ptx
