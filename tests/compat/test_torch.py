import copy
import io
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
from fastnn.compat import torch as ours  # noqa: E402
from fastnn.compat.torch import _bridge, _lrn, _pooling  # noqa: E402

nn, F = torch.nn, torch.nn.functional
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@pytest.fixture(autouse=True, scope="module")
def our_kernels_at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_pooling, "_SMALL", 0)
        yield


def random(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    results = function(x)
    y = results[0] if isinstance(results, tuple) else results
    return results, torch.autograd.grad(y, x, random(*y.shape, seed=1).mul(4).round().to(y))[0]


def needs_our_operators_under_compile():
    if torch.compile(lambda x: x + torch.compiler.is_exporting(), backend="eager")(torch.zeros(())):
        pytest.skip("this PyTorch reports every compilation as an export, where its own code runs")


def model():
    torch.manual_seed(0)
    pool = nn.FractionalMaxPool2d(2, output_ratio=0.7, _random_samples=torch.rand(9, 6, 2))
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.LocalResponseNorm(4, 2.0), pool)


@pytest.mark.parametrize("shape", [(2, 9, 5), (2, 9, 4, 5), (1, 3, 2, 4, 5), (0, 3, 4)])
@pytest.mark.parametrize("size", [1, 2, 5, 20])
def test_lrn(shape, size):
    results = [
        with_gradient(lambda x, m=m: m.local_response_norm(x, size, 0.8, 0.6, 2), random(*shape)) for m in (ours, F)
    ]
    torch.testing.assert_close(*results, rtol=1e-13, atol=1e-13)


@st.composite
def poolings(draw):
    axes, dtype = draw(st.sampled_from([2, 3])), draw(st.sampled_from(DTYPES))
    window = [draw(st.integers(1, 3)) for _ in range(axes)]
    lengths = [k + draw(st.integers(1, 14)) for k in window]
    counts = [draw(st.integers(1, n - k)) for n, k in zip(lengths, window, strict=True)]
    x = random(draw(st.integers(1, 3)), draw(st.integers(1, 5)), *lengths, seed=draw(st.integers(0, 99)))
    x = x.round().masked_fill(x > 2, np.nan).masked_fill(x < -1, -np.inf).masked_fill(x.abs() < 0.05, np.inf).to(dtype)
    return x.contiguous(memory_format=LAST[x.dim()]) if draw(st.booleans()) else x, window, counts


@given(poolings(), st.booleans())
def test_pooling_has_pytorchs_values_indices_and_random_stream(pooling, unbatched):
    x, window, counts = pooling
    results = []
    for module in (ours, F):
        torch.manual_seed(3)
        pool = getattr(module, f"fractional_max_pool{len(window)}d")
        results.append(
            (
                with_gradient(lambda x, p=pool: p(x, window, counts, return_indices=True), x[0] if unbatched else x),
                torch.rand(1),
            )
        )
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "window", "counts"),
    [
        ((2, 3, 70, 61), [2, 2], [47, 43]),
        ((2, 19, 9, 90), [3, 6], [5, 67]),
        ((2, 3, 14, 15, 40), [2, 1, 3], [9, 7, 29]),
    ],
)
def test_pooling_of_many_windows(shape, window, counts, dtype, channels_last):
    x = random(*shape).round().to(dtype)
    x = x.contiguous(memory_format=LAST[x.dim()]) if channels_last else x
    samples = torch.rand(*shape[:2], len(window), generator=torch.Generator().manual_seed(0)).to(dtype) * 0.5
    pools = [getattr(module, f"fractional_max_pool{len(window)}d") for module in (ours, F)]
    results = [with_gradient(lambda x, p=pool: p(x, window, counts, None, True, samples), x) for pool in pools]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("wanted", [2, "yes", "", None, torch.tensor(True)])
def test_return_indices_is_any_truth_value_as_in_pytorch(wanted):
    ours_, theirs = (m.fractional_max_pool2d(random(1, 2, 6, 6), 2, 3, return_indices=wanted) for m in (ours, F))
    assert type(ours_) is type(theirs)


def test_windows_stay_inside_whatever_the_samples():
    x = random(1, 3, 700, 4, dtype=torch.bfloat16)
    samples = torch.tensor([[[0.999, 0.999], [np.nan, -50], [9e9, 50]]]).bfloat16()
    y, indices = ours.fractional_max_pool2d(x, 2, (600, 2), None, True, samples)
    assert torch.equal(y.flatten(2), x.flatten(2).gather(2, indices.flatten(2)))


def test_derivatives_of_any_order():
    x, samples = random(2, 5, 5, 4).requires_grad_(), torch.rand(2, 5, 2).double()
    lrn = lambda x: ours.local_response_norm(x, 4, 2.0, 0.6)  # noqa: E731
    first = lambda x: torch.autograd.grad(lrn(x).square().sum(), x, create_graph=True)[0]  # noqa: E731
    for function in (lrn, first, lambda x: ours.fractional_max_pool2d(x, 2, 3, _random_samples=samples).square()):
        assert torch.autograd.gradcheck(function, x, fast_mode=True, check_forward_ad=function is lrn)
        assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_a_known_second_derivative():
    second = torch.autograd.functional.hessian(
        lambda x: ours.local_response_norm(x, 1, 1, 1, 1).sum(), torch.full((1, 1, 1), 2.0)
    )
    assert second.item() == pytest.approx(0.032)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_opcheck(memory_format):
    x = random(2, 3, 6, 5).contiguous(memory_format=memory_format).requires_grad_()
    samples = random(2, 3, 2).sigmoid()
    y, indices = _pooling.plane_max(x, samples, [2, 2], [3, 2])
    for operator, arguments in [
        (_lrn.lrn, (x, 3, [1, 0.75, 1])),
        (_lrn.lrn_grad, (x, random(*x.shape).requires_grad_(), 3, [1, 0.75, 1])),
        (_lrn.varying_lrn, (x, torch.tensor([1, 0.75, 1]), 3)),
        (_pooling.plane_max, (x, samples, [2, 2], [3, 2])),
        (_pooling.plane_max_grad, (y.detach(), indices, [6, 5])),
    ]:
        assert set(torch.library.opcheck(operator.registered, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", DTYPES)
def test_channels_last_is_kept_and_not_copied(dtype):
    x = random(2, 6, 9, 9, dtype=dtype).contiguous(memory_format=torch.channels_last)
    assert _bridge.viewed(x).ctypes.data == x.data_ptr()
    for layer in (ours.LocalResponseNorm(3), ours.FractionalMaxPool2d(2, 5)):
        for tensor in with_gradient(layer, x):
            assert tensor.dtype == dtype
            assert tensor.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(2, 6, 9), (2, 6, 9, 9)])
def test_autocast(shape):
    for layer in (nn.LocalResponseNorm(3), nn.FractionalMaxPool2d(2, 4)):
        results = []
        for version in (ours.accelerate(copy.deepcopy(layer)), layer):
            torch.manual_seed(0)
            with torch.autocast("cpu"):
                results.append(version(random(*shape, dtype=torch.bfloat16)))
        torch.testing.assert_close(*results, rtol=1e-2, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda m, x: torch.jit.trace(m, x), id="trace"),
        pytest.param(lambda m, x: torch.jit.script(m), id="script"),
        pytest.param(lambda m, x: torch.export.export(m, (x,)).module(), id="export"),
        pytest.param(lambda m, x: torch.fx.symbolic_trace(m), id="fx"),
        pytest.param(lambda m, x: lambda x: torch.vmap(m)(x[None])[0], id="vmap"),
    ],
)
def test_recording_uses_pytorchs_own_and_bakes_nothing_in(transform):
    x, other = (random(2, 3, 12, 12, dtype=torch.float32, seed=seed) for seed in (0, 1))
    recorded = transform(ours.accelerate(model()), x)
    torch.testing.assert_close(recorded(other), model()(other))
    assert "fastnn::" not in str(getattr(recorded, "inlined_graph", ""))
    assert "ops.fastnn" not in str(getattr(recorded, "code", ""))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph_with_our_operators(dynamic):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def compiler(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    needs_our_operators_under_compile()
    torch.compiler.reset()
    x, graphs, backend = random(2, 3, 12, 12, dtype=torch.float32), [], aot_autograd(fw_compiler=compiler)
    compiled = torch.compile(ours.accelerate(model()), fullgraph=True, backend=backend, dynamic=dynamic)
    torch.testing.assert_close(with_gradient(compiled, x), with_gradient(model(), x))
    forward, backward = graphs
    assert all(name in forward for name in ("lrn.default", "fastnn.plane_max."))
    assert all(name in backward for name in ("lrn_grad.default", "fastnn.plane_max_grad."))


def test_a_device_without_our_kernels():
    assert ours.accelerate(model()).to("meta")(torch.empty(2, 3, 12, 12, device="meta")).shape == (2, 6, 7, 7)


def test_accelerate_changes_only_the_classes():
    class Custom(nn.LocalResponseNorm):
        pass

    net, seen = model().eval(), []
    net.extend([net[1], Custom(3)])
    net[1].register_forward_hook(lambda *_: seen.append(1))
    x, state = random(2, 3, 12, 12, dtype=torch.float32), copy.deepcopy(net.state_dict())
    before = net(x)
    with pytest.warns(UserWarning, match=r"left some layers to PyTorch: Custom is a subclass.*\(4\)"):
        assert ours.accelerate(net) is net
    assert [type(layer) for layer in net[1:]] == [
        ours.LocalResponseNorm,
        ours.FractionalMaxPool2d,
        ours.LocalResponseNorm,
        Custom,
    ]
    torch.testing.assert_close((net(x), net.state_dict()), (before, state))
    assert (net[1] is net[3], net[1].training, len(seen)) == (True, False, 4)
    with pytest.warns(UserWarning, match="no LocalResponseNorm"):
        ours.accelerate(nn.ReLU())


def test_a_swapped_model_saves_loads_and_copies():
    net, file, x = ours.accelerate(model()), io.BytesIO(), random(2, 3, 12, 12, dtype=torch.float32)
    torch.save(net, file)
    assert b"fastnn.compat.torch\nLocalResponseNorm" in file.getvalue()  # the name that saved models depend on
    for twin in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(net)):
        assert type(twin[2]) is ours.FractionalMaxPool2d
        assert torch.equal(twin(x), net(x))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: ours.local_response_norm(x[0, 0], 3), ValueError),
        (lambda x: ours.local_response_norm(x, 1.5), TypeError),
        (lambda x: ours.local_response_norm(x, 0), ValueError),
        (lambda x: ours.local_response_norm(x, 3, "1"), TypeError),
        (lambda x: ours.fractional_max_pool2d(x.long(), 2, 3), TypeError),
        (lambda x: ours.local_response_norm(x.numpy(), 3), TypeError),
        (lambda x: ours.fractional_max_pool2d(x, 2), ValueError),
        (lambda x: ours.fractional_max_pool2d(x, 2, 6), ValueError),
        (lambda x: ours.fractional_max_pool2d(x, 2, output_ratio=np.nan), ValueError),
        (lambda x: ours.fractional_max_pool2d(x, 2, 3, _random_samples=x[0]), ValueError),
        (lambda x: _pooling.plane_max(x, torch.zeros(1, 3, 2), [2, 2], [3, 3]), ValueError),
    ],
)
def test_errors(call, error):
    with pytest.raises(error):
        call(random(2, 3, 6, 6))


@pytest.mark.parametrize("framework", ["torch", "onnx", "jax"])
def test_a_missing_framework_names_its_extra(framework):
    code = f"import sys; sys.modules['{framework}'] = None; import fastnn.compat.{framework}"
    assert (
        f"fastnn-kernels[{framework}]"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
