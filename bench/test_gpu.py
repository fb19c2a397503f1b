"""The same cases on a GPU, timed with CUDA events beside CuPy, PyTorch and a device copy."""

import statistics
from functools import partial

import pytest
from cases import CASES, Case
from contenders import bytes_moved, fastnn_call, numpy_call, torch_call

cupy = pytest.importorskip("cupy")
try:
    DEVICE = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
except cupy.cuda.runtime.CUDARuntimeError:
    pytest.skip("no CUDA device", allow_module_level=True)


class OnGpu(Case):
    def random(self, shape=None):
        """A short run of values over and over, since drawing them all would take longer than the timing."""
        values = cupy.resize(cupy.asarray(super().random((100_003,))), shape or self.shape)
        return values if shape else values[self.view]


def copy_call(case):
    source = cupy.ones(bytes_moved(fastnn_call(case)) // 2, "u1")
    return partial(source.copy().data.copy_from_device_async, source.data, source.nbytes)


def pytorch_call(case):
    return torch_call(case) if pytest.importorskip("torch").cuda.is_available() else None


def seconds(call, repeats=20):
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) / 1000 / repeats


CONTENDERS = {
    "fastnn": fastnn_call,
    "copy": copy_call,
    "CuPy": partial(numpy_call, library=cupy),
    "PyTorch": pytorch_call,
}


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_operation(benchmark, case, contender):
    if "tiny" not in case.label:
        case = case.grown_to(128 << 20)  # beyond the second-level cache
    call = CONTENDERS[contender](OnGpu(*case))
    if call is None:
        pytest.skip("no such operation in this library")
    call()  # compiles
    timings = []
    benchmark.pedantic(lambda: timings.append(seconds(call)), rounds=5)
    facts = {"shape": case.shape, "seconds": statistics.median(timings), "device": DEVICE}
    benchmark.extra_info.update(facts, table="gpu", row=str(case), column=contender)
