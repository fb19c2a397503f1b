"""The same cases on a GPU, timed with CUDA events beside CuPy, PyTorch and a device copy."""

import statistics
from functools import partial

import numpy as np
import pytest
from cases import CASES
from contenders import broadcast_bias, reduction, torch_call

import fastnn

cupy = pytest.importorskip("cupy")
try:
    DEVICE = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
except cupy.cuda.runtime.CUDARuntimeError:
    pytest.skip("no CUDA device", allow_module_level=True)


def fastnn_call(case):
    arguments, keywords = case.arguments()
    arguments = [cupy.asarray(a) if isinstance(a, np.ndarray) else a for a in arguments]
    return partial(getattr(fastnn, case.operation), *arguments, **keywords)


def copy_call(case):
    call = fastnn_call(case)
    source = cupy.ones(sum(getattr(array, "nbytes", 0) for array in (*call.args, call())) // 2, "u1")
    return partial(source.copy().data.copy_from_device_async, source.data, source.nbytes)


def cupy_call(case):
    x = cupy.asarray(case.random())
    if name := reduction(case):
        return partial(getattr(cupy, name), x, case.reduced_axes())
    return partial(cupy.add, x, cupy.asarray(broadcast_bias(case))) if case.operation == "bias_add" else None


def pytorch_call(case):
    return torch_call(case, "cuda") if pytest.importorskip("torch").cuda.is_available() else None


def seconds(call, repeats=20):
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) / 1000 / repeats


CONTENDERS = {"fastnn": fastnn_call, "copy": copy_call, "CuPy": cupy_call, "PyTorch": pytorch_call}


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_operation(benchmark, case, contender):
    if "tiny" not in case.label:
        case = case.grown_to(128 << 20)  # beyond the second-level cache
    call = CONTENDERS[contender](case)
    if call is None:
        pytest.skip("no such operation in this library")
    call()  # compiles and tunes
    timings = []
    benchmark.pedantic(lambda: timings.append(seconds(call)), rounds=5)
    facts = {"shape": case.shape, "seconds": statistics.median(timings), "device": DEVICE}
    benchmark.extra_info.update(facts, table="gpu", row=str(case), column=contender)
