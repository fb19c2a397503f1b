"""Whose code runs on a CUDA tensor. Fake tensors show that without a GPU, and the emulator what it gives."""

import copy
from functools import partial
from unittest import mock

import pytest
from devices import emulated
from gpu.emulator import DeviceArray

from fastnn import _gpu
from fastnn._devices import BACKENDS

torch = pytest.importorskip("torch")
from test_torch import random, with_gradient  # noqa: E402
from torch import nn  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from fastnn.compat.torch import _lrn, _routing, accelerate  # noqa: E402

LARGE = (256, 96, 55, 55)  # AlexNet's first LRN at a batch of 256


class Calls(TorchDispatchMode):
    """Notes our operators, and the devices of their tensors."""

    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "fastnn":
            self.ours.append((function.name(), {one.device.type for one in arguments if isinstance(one, torch.Tensor)}))
        return function(*arguments, **keywords or {})


@pytest.fixture
def is_usable():
    with mock.patch.object(_gpu, "is_usable", return_value=True) as probe:
        yield probe


def on_cuda(shape, device="cuda:0", **options):
    with FakeTensorMode():
        return torch.empty(shape, device=device, **options)


def our_calls(model, x):
    with x.fake_mode, Calls() as calls:
        model(x)
    return calls.ours


def lrn(size=5, **constants):
    return accelerate(nn.LocalResponseNorm(size, **constants))


def fused(*layers):
    return accelerate(nn.Sequential(*layers), fuse=True)


@pytest.mark.parametrize("shape", [LARGE, (64, 256, 27, 27)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_large_lrn_is_ours_and_takes_no_cpu_tensor(is_usable, shape, dtype, layout):
    assert our_calls(lrn(), on_cuda(shape, dtype=dtype, memory_format=layout)) == [("fastnn::lrn", {"cuda"})]


def test_its_gradient_takes_no_cpu_tensor():
    x = on_cuda(LARGE)
    calls = our_calls(lambda x: _lrn.gradient(x, x, 5, [1e-4, 0.75, 1]), x)
    assert calls == [("fastnn::lrn_grad", {"cuda"})]


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((8, 96, 55, 55), torch.float32, {}),
        ((32, 256, 27, 27), torch.bfloat16, {}),
        (LARGE, torch.float64, {}),
        *((LARGE, torch.float32, one) for one in [{"size": 13}, {"beta": 3}, {"alpha": 0}, {"k": 0}, {"k": 1e30}]),
    ],
)
def test_an_lrn_that_has_not_won_is_pytorchs_and_never_loads_cupy(is_usable, shape, dtype, options):
    assert our_calls(lrn(**options), on_cuda(shape, dtype=dtype)) == []
    is_usable.assert_not_called()


def test_a_device_that_cannot_run_our_kernels(is_usable):
    is_usable.return_value = False
    device = 0 if torch.cuda.device_count() == 1 else 1  # with a GPU, even a fake tensor's device must exist
    assert our_calls(lrn(), on_cuda(LARGE, f"cuda:{device}")) == []
    is_usable.assert_called_once_with(device)


RELU, NORM, POOL = nn.ReLU, partial(nn.LocalResponseNorm, 5), partial(nn.MaxPool2d, 3, 2)


@pytest.mark.parametrize(
    ("layers", "shape", "expected"),
    [
        ([RELU, NORM, POOL], LARGE, ["epilogue"]),
        ([NORM, POOL], (64, 96, 55, 55), ["epilogue"]),
        ([RELU, NORM, POOL], (32, 96, 55, 55), ["lrn"]),
        ([RELU, NORM, POOL], (8, 96, 55, 55), []),
        ([RELU, NORM], LARGE, ["lrn"]),
        ([RELU, NORM, POOL], (256, 96, 56, 56), ["lrn"]),  # the windows miss a row and a column
        ([RELU, NORM, partial(nn.MaxPool2d, 5)], LARGE, ["lrn"]),
        ([RELU, partial(nn.MaxPool2d, 2)], (256, 128, 56, 56), ["epilogue"]),
        ([RELU, partial(nn.MaxPool2d, 2)], (256, 256, 28, 28), []),
        ([POOL], LARGE, []),
        ([partial(nn.FractionalMaxPool2d, 2, output_ratio=0.7)], LARGE, []),
        ([partial(nn.FractionalMaxPool3d, 2, output_ratio=0.7)], LARGE, []),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_which_layers_are_fused(is_usable, layers, shape, expected, layout):
    calls = our_calls(fused(*(make() for make in layers)), on_cuda(shape, memory_format=layout))
    assert calls == [(f"fastnn::{name}", {"cuda"}) for name in expected]


def serve_any_size(monkeypatch):
    monkeypatch.setattr(_routing, "_FEWEST_ON_CUDA", dict.fromkeys(_routing._FEWEST_ON_CUDA, 0))


@pytest.fixture
def gpu(monkeypatch, is_usable):
    """The host's tensors pass for CUDA's, in stream 20. It notes the stream of each launch."""

    with emulated() as device:
        driver, launch = device.driver, device.driver.launch
        driver.view, driver.launches = lambda capsule: torch.from_dlpack(capsule).numpy().view(DeviceArray), []
        driver.launch = lambda *given: (driver.launches.append(driver.stream), launch(*given))
        monkeypatch.setattr(_gpu, "cupy_backend", lambda: BACKENDS[DeviceArray])
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 20, raising=False)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        yield driver


@pytest.mark.parametrize("layers", [[NORM], [RELU, NORM, POOL], [RELU, POOL]], ids=["lrn", "block", "without lrn"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_our_kernels_give_pytorchs_results_in_its_stream(gpu, monkeypatch, layers, layout):
    serve_any_size(monkeypatch)
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Conv2d(3, 8, 1), *(make() for make in layers)).to(memory_format=layout)
    ours = accelerate(copy.deepcopy(stock), fuse=True)
    for gpu.stream, is_mixed in (10, False), (20, False), (20, NORM in layers):
        x = (torch.randn(2, 3, 7, 9) * 100).contiguous(memory_format=layout)
        with torch.autocast("cpu", torch.bfloat16, is_mixed):
            results = [with_gradient(model, x) for model in (ours, stock)]
        torch.testing.assert_close(results[0][0], results[1][0], rtol=2e-2 if is_mixed else 1e-5, atol=1e-4)
        assert results[0][0].stride() == results[1][0].stride()
        if not is_mixed:  # where PyTorch's rounding picks other maxima
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert len(gpu.launches) >= 6
    assert (set(gpu.launches), gpu.streams.events) == ({20}, 0)


def test_layers_that_stay_with_pytorch_add_no_operation_and_ask_no_further(gpu, monkeypatch):
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen[-1].append(function)
            return function(*arguments, **keywords or {})

    monkeypatch.setattr(_routing, "is_special", None)
    stock, seen = nn.Sequential(RELU(), NORM(), POOL(), RELU(), POOL(), nn.FractionalMaxPool2d(2, 2)), []
    x = torch.ones(2, 4, 19, 19).contiguous(memory_format=torch.channels_last)
    for model in stock, accelerate(copy.deepcopy(stock), fuse=True):
        seen.append([])
        with Operations():
            model(x)
    assert seen[0] == seen[1]


def test_a_compiled_model_is_all_pytorchs_whatever_its_alpha(is_usable):
    def backend(graph, inputs):
        graphs.append(graph.code)
        return lambda *_: (None,)

    torch.compiler.reset()
    model = nn.Sequential(nn.ReLU(), nn.LocalResponseNorm(5), nn.MaxPool2d(2), nn.FractionalMaxPool2d(2, 9))
    graphs, x = [], on_cuda(LARGE)
    compiled = torch.compile(accelerate(model, fuse=True), fullgraph=True, backend=backend)
    for step in range(1, 13):
        model[1].alpha = step / 7
        compiled(x)
    assert 1 <= len(graphs) <= 2
    assert "ops.fastnn" not in "".join(graphs)


@pytest.mark.parametrize("layers", [[NORM], [RELU, NORM, POOL], [RELU, POOL]], ids=["lrn", "block", "without lrn"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_on_a_cuda_device_in_a_side_stream_and_in_a_graph(monkeypatch, layers, layout):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA device")
    serve_any_size(monkeypatch)
    stock, graph = nn.Sequential(nn.GroupNorm(1, 32), *(make() for make in layers)).cuda(), torch.cuda.CUDAGraph()
    ours = accelerate(copy.deepcopy(stock), fuse=True)
    x = random(2, 32, 27, 27, dtype=torch.float32).cuda().contiguous(memory_format=layout)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.testing.assert_close(with_gradient(ours, x), with_gradient(stock, x), rtol=1e-3, atol=1e-3)
        with torch.no_grad():
            ours(x)
    with torch.no_grad():
        with torch.cuda.graph(graph):
            y = ours(x)
        x.neg_()
        graph.replay()
        torch.testing.assert_close(y, stock(x), rtol=1e-3, atol=1e-3)
