"""Whose code runs on a CUDA tensor. Fake tensors show that without a GPU."""

from unittest import mock

import pytest

from fastnn import _gpu

torch = pytest.importorskip("torch")
from test_torch import random, with_gradient  # noqa: E402
from torch import nn  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from fastnn.compat.torch import _lrn, _routing, accelerate, local_response_norm  # noqa: E402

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


def lrn(size=5):
    return accelerate(nn.LocalResponseNorm(size))


@pytest.mark.parametrize("shape", [LARGE, (256, 256, 27, 27)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_large_lrn_is_ours_and_takes_no_cpu_tensor(is_usable, shape, dtype, layout):
    assert our_calls(lrn(), on_cuda(shape, dtype=dtype, memory_format=layout)) == [("fastnn::lrn", {"cuda"})]


def test_its_gradient_takes_no_cpu_tensor():
    x = on_cuda(LARGE)
    calls = our_calls(lambda x: _lrn.gradient(x, x, 5, [1e-4, 0.75, 1]), x)
    assert calls == [("fastnn::lrn_grad", {"cuda"})]


@pytest.mark.parametrize(
    ("shape", "dtype", "size"),
    [
        ((8, 96, 55, 55), torch.float32, 5),
        ((8, 256, 27, 27), torch.float32, 5),
        (LARGE, torch.float64, 5),
        (LARGE, torch.bfloat16, 5),
        (LARGE, torch.float32, 13),
    ],
)
def test_an_lrn_that_has_not_won_is_pytorchs_and_never_loads_cupy(is_usable, shape, dtype, size):
    assert our_calls(lrn(size), on_cuda(shape, dtype=dtype)) == []
    is_usable.assert_not_called()


def test_bfloat16_under_autocast_is_ours(is_usable):
    with mock.patch.object(torch, "is_autocast_enabled", return_value=True):
        assert our_calls(lrn(), on_cuda(LARGE, dtype=torch.bfloat16)) == [("fastnn::lrn", {"cuda"})]


def test_a_device_that_cannot_run_our_kernels(is_usable):
    is_usable.return_value = False
    assert our_calls(lrn(), on_cuda(LARGE, "cuda:1")) == []
    is_usable.assert_called_once_with(1)


@pytest.mark.parametrize(
    "layers",
    [
        [nn.FractionalMaxPool2d(2, output_ratio=0.7)],
        [nn.FractionalMaxPool3d(2, output_ratio=0.7)],
        [nn.MaxPool2d(2)],
        [nn.ReLU(), nn.MaxPool2d(2)],
    ],
)
def test_pooling_is_pytorchs(is_usable, layers):
    assert our_calls(accelerate(nn.Sequential(*layers), fuse=True), on_cuda(LARGE)) == []


def test_a_fused_model_runs_as_if_only_swapped(is_usable):
    model = accelerate(nn.Sequential(nn.ReLU(), nn.LocalResponseNorm(5), nn.MaxPool2d(3, 2)), fuse=True)
    assert our_calls(model, on_cuda(LARGE)) == [("fastnn::lrn", {"cuda"})]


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


def test_cuda_tensors_use_pytorchs_stream(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA device")
    monkeypatch.setattr(_routing, "_FEWEST_ON_CUDA", 0)
    x = random(2, 6, 64, 64, dtype=torch.float32).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        results = [
            with_gradient(lambda x, norm=norm: norm(x, 4, 2.0), x)
            for norm in (local_response_norm, nn.functional.local_response_norm)
        ]
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
