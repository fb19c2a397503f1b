"""NVRTC compiles the builds that calls ask for, within their budgets. This needs no GPU."""

import itertools
import re
import struct

import arrays as ar
import numpy as np
import pytest
from operations import MOVING, REDUCTIONS
from sampling import covering

import fastnn
from fastnn._core.dtypes import Element
from fastnn._gpu import arguments, variants
from gpu import limits
from gpu.emulator import DeviceArray
from gpu.recorder import recording

DTYPES = ar.FLOATS + ar.INTEGERS + ar.COMPLEX + ar.BOOL
BIAS = variants.variant(
    "map.cu",
    variants.Storage(Element.FLOAT32, False, True),
    FORMULA="Bias",
    WORK="float",
    PARAMETER="float",
    SOURCE="float",
)


def small_windows(dtype):
    """On shapes that take long runs, short ones, and parts of runs."""
    for shape, size, beta in itertools.product([(14, 8), (8, 8), (7, 7)], (5, 7, 11, 15), (0.75, 0.6)):
        x, options = np.ones(shape, dtype).view(DeviceArray), {"size": size, "beta": beta}
        for axis in (0, 1, (0, 1)) if shape != (14, 8) or size == 5 else ():
            yield fastnn.lrn, [x], {"axis": axis} | options
            yield fastnn.lrn_grad, [x, x], {"axis": axis} | options
            if axis != (0, 1):
                yield fastnn.epilogue, [x], {"axis": axis, "lrn": options}


def every_call(x, other):
    if x.dtype == other.dtype and x.dtype in ("f4", "f2", ar.bfloat16):
        yield from small_windows(x.dtype)
    out = {"dtype": other.dtype}
    windows = [{"axis": (0, 1)} | options for options in ({}, {"bias": 0}, {"beta": 9.0}, {"alpha": 1e300})]
    if x.dtype == other.dtype:
        windows += [{"axis": 0, "beta": 0.6}]
    for options in windows:
        yield fastnn.lrn, [x], out | options
        yield fastnn.lrn_grad, [other, x], out | options
    yield fastnn.bias_add, [x, other[0]], {"axis": 0} | out
    yield fastnn.bias_add, [x, other[0]], {"axis": 0, "scale": other[0]} | out
    yield fastnn.bias_add, [x, other[0]], {"axis": 0, "scale": 2} | out
    for bias, lrn in itertools.product([[other[0]], []], [None, {"size": 3}, {"size": 9, "beta": 0.6}, {"size": 11}]):
        for axis in 0, 1:
            yield fastnn.epilogue, [x, *bias], {"axis": axis, "lrn": lrn}
        yield fastnn.epilogue_grad, [other, x, *bias], {"axis": 0, "lrn": lrn}
    yield from pool_calls(x, other)
    yield from block_calls(x, other)
    if x.dtype == other.dtype:
        yield from reduction_calls(x.dtype)
        yield from moving_calls(x.dtype)
        yield from normalise_calls(x.dtype)
        for rows, axis in itertools.product((3, 25, 1000, 9000), (0, 1)):
            yield fastnn.reduce_median, [np.empty((rows, 2), x.dtype).T.copy("FC"[axis]).view(DeviceArray), 1], {}
        yield fastnn.reduce_quantile, [np.empty(9000, x.dtype).view(DeviceArray), np.linspace(0, 1, 20)], {}
    yield fastnn.reduce_sum, [x], out
    yield fastnn.reduce_prod, [x], out


def reduction_calls(dtype):
    """A tiny array, short runs, long groups and slices."""
    gaps = [{}, {"where": np.ones(8, bool).view(DeviceArray)}] + [{"skipna": True}] * (dtype.kind not in "biu")
    for name, options, (rows, axis) in itertools.product(
        REDUCTIONS, gaps, [(8, 0), (8192, 1), (32768, 0), (1 << 18, 0)]
    ):
        yield getattr(fastnn, name), [np.empty((rows, 8), dtype).view(DeviceArray), axis], options
        if name in ("reduce_sum", "reduce_mean", "reduce_moments") and rows != 32768:
            weights = np.ones(8, "f4" if options else "f8").view(DeviceArray)
            x = np.empty((rows, 8), dtype).view(DeviceArray)
            yield getattr(fastnn, name), [x, axis], options | {"weights": weights}


def moving_calls(dtype):
    """One axis, a box, a box among many axes, and a long window."""
    cases = [
        ((8, 8), 0, 3),
        ((8, 8), (0, 1), 3),
        ((2, 3, 4, 5), (1, 2), 3),
        ((99_999,), 0, 50_000),
    ]
    for name, skipna, (shape, axis, size) in itertools.product(MOVING, (False, True), cases):
        yield getattr(fastnn, name), [np.empty(shape, dtype).view(DeviceArray), size], {"axis": axis, "skipna": skipna}


def normalise_calls(dtype):
    """Rows that are held, short ones, a middle axis, and slices that are too long."""
    cases = [((8, 768), 1, (768,)), ((8, 10), 1, (10,)), ((2, 21, 64), 1, (21, 1)), ((3, 2, 4096), (0, 2), (2, 1))]
    for shape, axis, affine in cases if dtype in ar.FLOATS or dtype == "u1" else ():
        x, scale = (np.empty(one, dtype).view(DeviceArray) for one in (shape, affine))
        inputs = {"layer_norm": [x, scale, scale], "rms_norm": [x, scale], "softmax": [x], "log_softmax": [x]}
        for name, arrays in inputs.items():
            yield getattr(fastnn, name), arrays, {"axis": axis}
            yield getattr(fastnn, f"{name}_grad"), [x, *arrays], {"axis": axis}
        yield fastnn.layer_norm, [x], {"axis": axis, "skipna": True}
        yield fastnn.softmax, [x], {"axis": axis, "where": np.ones(shape[-1], bool).view(DeviceArray)}


def pool_calls(like, other):
    """Large cells, and small ones: across lanes, in short rows and in long ones."""
    cases = [((17, 8), 0, 17, False)]
    if like.dtype == other.dtype:
        layouts = [((8, 8), 0), ((8, 8), 1), ((8, 2400), 1)]
        cases += [(*layout, 2, overlapping) for layout in layouts for overlapping in (False, True)]
    for shape, axis, width, overlapping in cases:
        x = np.ones(shape, like.dtype).view(DeviceArray)
        one = fastnn.regular_regions(shape, width, axis=axis, overlapping=overlapping)
        yield fastnn.epilogue, [x, other[0]], {"axis": 1 - axis, "regions": one}
        grad = np.ones(one.output_shape(x.shape), other.dtype).view(DeviceArray)
        yield fastnn.fractional_max_pool, [x, one], {}
        yield fastnn.fractional_max_pool_grad, [grad, x, one], {}
        if x.dtype == other.dtype:
            winners = np.ones(grad.shape, "u1").view(DeviceArray)
            yield fastnn.epilogue, [x, other[0]], {"axis": 1 - axis, "regions": one, "return_winners": True}
            yield fastnn.fractional_max_pool, [x, one], {"return_winners": True}
            yield fastnn.fractional_max_pool_grad, [grad, None, one], {"winners": winners}
        yield fastnn.fractional_avg_pool, [x, one], {"dtype": other.dtype}
        yield fastnn.fractional_avg_pool_grad, [grad, one], {}


def block_calls(x, other):
    """The usual steps with every pair of types, and each unusual one by itself."""
    unusual = [
        {"lrn": None},
        {"lrn": {"size": 4}},
        {"lrn": {"beta": 0.6}},
        {"lrn": {"size": 11}},
        {"negative_slope": 2},
    ]
    for axis, changed in itertools.product((0, 1), [{}, *unusual] if x.dtype == other.dtype else [{}]):
        for overlapping in (True, False) if x.dtype == other.dtype and not changed.get("lrn") else (True,):
            regions = fastnn.regular_regions(x.shape, 2, axis=1 - axis, overlapping=overlapping)
            steps = {"axis": axis, "lrn": {}, "regions": regions} | changed
            yield fastnn.epilogue, [x, other[0]], steps
            yield fastnn.epilogue, [x, other[0]], steps | {"return_winners": True}
            grad = np.ones(regions.output_shape(x.shape), other.dtype).view(DeviceArray)
            yield fastnn.epilogue_grad, [grad, x, other[0]], steps


def ask_for(pairs_of_dtypes):
    for dtypes in pairs_of_dtypes:
        for function, arrays, keywords in every_call(*(np.ones((8, 8), d).view(DeviceArray) for d in dtypes)):
            try:
                result = function(*arrays, **keywords)
            except TypeError:
                continue
            if not isinstance(result, tuple):
                strided = np.empty((*result.shape, 2), result.dtype).view(DeviceArray)[..., 0]
                function(*arrays, **keywords, out=strided)


def every_build():
    with recording(checks_limits=False) as first:
        ask_for(itertools.product(DTYPES, repeat=2))
    with recording(checks_limits=False) as huge, pytest.MonkeyPatch.context() as patch:
        patch.setattr(arguments, "NARROW_LIMIT", 0)
        ask_for([("f4", "f4")])
    return sorted({launch.build for launch in first + huge})


def budget(build):
    """The registers of a thread, in the builds for dense arrays of float32 and the half types."""
    macros = dict(macro[2:].split("=") for macro in build.macros)
    is_narrow = macros["INDEX"] == "int" and macros["ELEMENT"] in ("float", "Half", "BFloat")
    if macros.get("REDUCTION", "").startswith("Weighted"):
        return 255
    if macros.get("REDUCTION") == "LogSumExpOf" and (macros["GAPS"] == "1" or macros["ELEMENT"] != "float"):
        return 80 if is_narrow and macros.get("LONG_GROUPS") != "1" else 255
    if "REDUCTION" in macros:
        has_room = macros["ELEMENT"] == "float" and macros["REDUCTION"] not in ("VarianceOf", "StdOf", "MomentsOf")
        usual = 64 if build.file == "reduce.cu" else 40
        return usual if is_narrow and (has_room or macros["GAPS"] == "0") and macros.get("LONG_GROUPS") != "1" else 255
    if build.file.startswith("block"):
        is_usual = macros["WHOLE"] == "1" and int(macros["REACH"]) <= 2 and "Any" not in macros.values()
        stages_four = (macros.get("STAGES"), macros.get("HOLDERS")) == ("1", "2")
        needs_more = stages_four and (macros["RELU"] == "0" or macros["RUN"] == "8")
        return 255 if not (is_narrow and is_usual) else 80 if needs_more else 64
    if build.file == "normalise.cu":
        is_usual = is_narrow and macros["OUT_ACCESS"] != "APART" and macros["FORMULA"] != "NanLayerNorm"
        if not is_usual or (macros["IS_GRADIENT"] == "0" and macros["OTHER_ACCESS"] != "ABSENT"):
            return 255
        return 64 if macros["IS_GRADIENT"] == "1" else 48 if macros["LANES"] == "8" else 40
    if (
        not is_narrow
        or macros["STRIDED"] == "1"
        or macros.get("QUICK") == "Float64Lrn"
        or macros.get("WORK") == "double"
    ):
        return 255
    if "slices" in build.file:
        return 64
    if build.file == "moving.cu":
        of_variance = 128 if macros["BOX"] == "1" else 80
        return 255 if macros["RANK"] != "3" else {"4": 40, "8": 40, "16": 64, "32": of_variance}[macros["STATE_BYTES"]]
    if build.file == "small_pool.cu" and macros["GRADIENT"] == "0":
        if macros["ELEMENT"] != "float":
            return 80 if (macros["WINNERS"], macros["ADJACENT"], macros["STAGED"]) == ("1", "0", "0") else 64
        return 64 if macros["ACTIVATES"] == "1" else 48 if (macros["AVERAGE"], macros["ADJACENT"]) == ("1", "0") else 40
    if macros.get("GRADIENT") != "1":
        return 48 if (macros.get("BOX"), macros.get("REACH")) == ("1", "8") and macros["ELEMENT"] != "float" else 40
    if build.file != "small_window.cu":
        return 64
    return 64 if int(macros["REACH"]) <= (4 if macros["WHOLE"] == "1" else 2) else 128


def features_of(build, capability):
    """The sample has each source on each architecture, each macro, and each macro under each budget that binds."""
    features = {(build.file, capability)}
    if capability == 90:
        features.update(build.macros)
        if budget(build) < 255:
            features.update((build.file, macro, budget(build)) for macro in build.macros)
    return features


BUILDS = every_build()
USUAL = covering({case: features_of(*case) for case in itertools.product(BUILDS, (70, 90))})


@pytest.fixture(scope="module")
def run_nvrtc():
    pytest.importorskip("cupy")
    from fastnn._gpu.cupy_driver import run_nvrtc

    return run_nvrtc


def test_every_source_is_asked_for():
    assert {build.file for build in BUILDS} == {path.name for path in variants.SOURCES.glob("*.cu")}


@pytest.mark.parametrize(
    ("build", "capability"),
    [
        pytest.param(
            *case,
            id="".join([case[0].file, *case[0].macros, f"-{case[1]}"]),
            marks=[pytest.mark.full] * (case not in USUAL),
        )
        for case in itertools.product(BUILDS, (70, 90))
    ],
)
def test_compiles_within_its_registers(run_nvrtc, build, capability):
    from fastnn._gpu.cupy_driver import nvrtc

    if capability not in nvrtc.getSupportedArchs():
        pytest.skip(f"NVRTC {nvrtc.getVersion()} has no sm_{capability}")
    usages = limits.usages(build, capability)
    assert {usage.spilled_bytes for usage in usages.values()} == {0}, usages
    assert capability < 90 or max(usage.registers for usage in usages.values()) <= budget(build), usages


@pytest.mark.parametrize(("shape", "load", "count"), [((99, 4096), "v4", 8), ((99, 4097), "[fub]32", 16)])
def test_sums_ask_for_several_loads_before_they_add(run_nvrtc, shape, load, count):
    with recording(checks_limits=False) as launches:
        fastnn.reduce_sum(np.empty(shape, "f4").view(DeviceArray), 1)
    build = launches[0].build
    ptx = run_nvrtc(
        (variants.SOURCES / build.file).read_text("utf-8"), build.file, variants.options_for(build, "compute_90")
    )
    without_branches_or_sums = re.split(r"bra|add\.rn\.f64", ptx[0].decode())
    assert max(len(re.findall(rf"ld\.global\.{load}", part)) for part in without_branches_or_sums) == count


def test_a_cached_binary_holds_all_its_tables(run_nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNN_CACHE_DIR", str(tmp_path))
    elf = variants.cached_binary(BIAS, "sm_90", "", run_nvrtc).read_bytes()
    segments_start, sections_start = struct.unpack_from("<QQ", elf, 0x20)
    segment_size, segments, section_size, sections = struct.unpack_from("<HHHH", elf, 0x36)
    assert len(elf) >= max(segments_start + segments * segment_size, sections_start + sections * section_size)


@pytest.mark.parametrize(("capability", "expected"), [(70, "sm_70"), (87, "compute_86"), (120, "compute_90")])
def test_code_is_never_newer_than_the_gpu(capability, expected):
    assert variants.architecture_for(capability, [50, 61, 70, 86, 90]) == expected


@pytest.mark.parametrize(("capability", "known", "needed"), [(61, [50, 61, 70], "7.0"), (70, [75, 90], "7.5")])
def test_an_older_gpu_is_refused(capability, known, needed):
    with pytest.raises(RuntimeError, match=f"capability {capability / 10}, but .* needs {needed} or later"):
        variants.architecture_for(capability, known)


def test_a_newer_gpu_gets_ptx_that_keeps_subnormals(run_nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNN_CACHE_DIR", str(tmp_path))
    ptx = variants.cached_binary(BIAS, "compute_90", "", run_nvrtc).read_text("utf-8")
    assert "ld.global.v4" in ptx
    assert "st.global.v4" in ptx
    assert ".ftz" not in ptx
