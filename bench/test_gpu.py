"""The same cases on a GPU, timed with CUDA events beside CuPy, PyTorch and a device copy; and the host's time."""

import copy
import statistics
import time
from functools import partial

import pytest
from cases import ALEXNET_BLOCK, CASES, VGG_BLOCK, Case
from contenders import bytes_moved, fastnn_call, numpy_call, torch_call

import fastnn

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


def seconds(call, repeats):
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

# A GPU has a kernel for each layout of a block, and mostly runs them in half precision.
BLOCKS = [
    Case(operation, f"{network} {layout}{' float16' * (dtype == 'float16')}", shape, {"axis": axis} | steps, dtype)
    for operation in ("epilogue", "epilogue_grad")
    for network, channels, side, steps in [("AlexNet", 96, 55, ALEXNET_BLOCK), ("VGG", 64, 112, VGG_BLOCK)]
    for layout, axis, shape in [("NCHW", 1, (8, channels, side, side)), ("NHWC", -1, (8, side, side, channels))]
    for dtype in ("float32", "float16")
]


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", BLOCKS + [case for case in CASES if "epilogue" not in case.operation], ids=str)
def test_operation(benchmark, case, contender):
    if "tiny" not in case.label:
        case = case.grown_to(128 << 20)  # beyond the second-level cache
    call = CONTENDERS[contender](OnGpu(*case))
    if call is None:
        pytest.skip("no such operation in this library")
    call()  # compiles
    timings, repeats = [], min(int(0.01 / seconds(call, 1)) + 1, 200)
    benchmark.pedantic(lambda: timings.append(seconds(call, repeats)), rounds=5)
    facts = {"shape": case.shape, "seconds": statistics.median(timings), "device": DEVICE}
    benchmark.extra_info.update(facts, table="gpu", row=str(case), column=contender)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


def compare_queues(benchmark, theirs, ours, repeats, row):
    """By turns, and by the host's clock: a queue of calls and one wait."""

    def queued(call):
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        cupy.cuda.runtime.deviceSynchronize()
        return (time.perf_counter() - start) / repeats

    times = []
    benchmark.pedantic(lambda: times.append((queued(theirs), queued(ours))), rounds=12)
    unchanged, seconds = map(statistics.median, zip(*times[1:], strict=True))  # the first round compiles
    benchmark.extra_info.update(unchanged=unchanged, seconds=seconds, device=DEVICE)
    benchmark.extra_info.update(table="gpu-host", row=row, column="fastnn")


SMALL = (4, 32, 16, 16)
SMALL_CALLS = [
    Case("lrn", "of 128 kB", SMALL, {"axis": 1}),
    Case("bias_add", "of 128 kB", SMALL, {"axis": 1}),
    Case("reduce_sum", "of 128 values", (128,), {"axis": None}),
    Case("reduce_sum", "of 1 MB", (512, 512), {"axis": None}),
    Case("reduce_moments", "of 128 kB", SMALL, {"axis": (1,)}),
    Case("epilogue", "of 128 kB", SMALL, {"axis": 1} | ALEXNET_BLOCK),
    Case("epilogue_grad", "of 128 kB", SMALL, {"axis": 1} | ALEXNET_BLOCK),
]


@pytest.mark.parametrize("library", ["CuPy", "PyTorch"])
@pytest.mark.parametrize("case", SMALL_CALLS, ids=str)
def test_host_time_of_a_call(benchmark, torch, case, library):
    arguments, keywords = OnGpu(*case).arguments()
    if library == "PyTorch":
        arguments = [torch.from_dlpack(one) for one in arguments]
    ours = partial(getattr(fastnn, case.operation), *arguments, **keywords)
    compare_queues(benchmark, torch_call(OnGpu(*case)), ours, 300, f"{case}, on {library}'s arrays")


def compare_training(benchmark, model, shape, fuse, is_mixed, name):
    import torch

    from fastnn.compat.torch import accelerate

    def step(model):
        with torch.autocast("cuda", torch.bfloat16, is_mixed):
            model(images).sum().backward()

    layout = torch.channels_last if is_mixed else torch.contiguous_format
    model = model.to("cuda", memory_format=layout)
    images = torch.randn(shape, device="cuda").contiguous(memory_format=layout)
    steps = (partial(step, one) for one in (model, accelerate(copy.deepcopy(model), fuse=fuse)))
    row = f"a training step of {name}{', fused' * fuse}{', autocast and channels last' * is_mixed}"
    compare_queues(benchmark, *steps, 5, row)


@pytest.mark.parametrize(("batch", "is_mixed"), [(8, False), (32, False), (128, False), (128, True)])
@pytest.mark.parametrize(("network", "fuse"), [("alexnet", False), ("alexnet", True), ("vgg11", True)])
def test_host_time_of_a_training_step(benchmark, torch, network, fuse, batch, is_mixed):
    import networks

    model, side = getattr(networks, network)(), 227 if network == "alexnet" else 112
    compare_training(benchmark, model, (batch, 3, side, side), fuse, is_mixed, f"{network} at batch {batch}")


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("steps", ["lrn", "lrn and pool", "pool"])
def test_host_time_of_the_smallest_layers_that_are_served(benchmark, torch, steps, is_mixed):
    """After a convolution that gives the GPU little else to do."""
    from fastnn.compat.torch._routing import _FEWEST_ON_CUDA

    nn, size = torch.nn, _FEWEST_ON_CUDA[steps] // (2 if is_mixed else 4)
    layers = [nn.LocalResponseNorm(5)] * ("lrn" in steps) + [nn.MaxPool2d(2)] * ("pool" in steps)
    model, name = nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU(), *layers), f"ReLU and {steps} on {size:,} elements"
    compare_training(benchmark, model, (size >> 16, 3, 32, 32), "pool" in steps, is_mixed, name)
