"""A model that `accelerate` has fused does what it did before."""

import copy
import io
import itertools
import warnings
import weakref
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from fastnn.compat.torch import _fusion, accelerate  # noqa: E402


@pytest.fixture(autouse=True)
def at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fusion, "_is_quicker_apart", lambda *_: False)
        yield patch


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names += [function.name()] * any(word in function.name() for word in ("fastnn", "relu", "pool"))
        return function(*arguments, **keywords or {})


def operators_of(model, x):
    with Operators() as seen:
        model(x)
    return seen.names


def both(*layers):
    stock = nn.Sequential(*layers)
    return stock, accelerate(copy.deepcopy(stock), fuse=True)


def alexnet_block():
    torch.manual_seed(0)
    return both(nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True), nn.LocalResponseNorm(5, 1.0), nn.MaxPool2d(3, 2))


def images(*shape, dtype=torch.float32):
    return torch.randn(shape or (2, 3, 14, 17), generator=torch.Generator().manual_seed(0)).to(dtype)


def result_and_gradients(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y, [x, *model.parameters()], images(*y.shape, dtype=y.dtype))


ACTIVATIONS = st.sampled_from([None, nn.ReLU(), nn.LeakyReLU(0.25)])
NORMS = st.sampled_from([None, nn.LocalResponseNorm(5, 1.0), nn.LocalResponseNorm(2, 0.5, 0.6, 2)])


@given(st.data(), ACTIVATIONS, NORMS, st.tuples(*[st.integers(1, 4)] * 2), st.booleans(), st.booleans(), st.booleans())
def test_results_gradients_and_strides_stay(data, activation, norm, stride, overlaps, ceil_mode, is_channels_last):
    padding = [data.draw(st.integers(0, min((step + overlaps) // 2, step - 1))) for step in stride]
    pool = nn.MaxPool2d([step + overlaps for step in stride], stride, padding, ceil_mode=ceil_mode)
    stock, fused = both(
        *filter(None, [activation, norm, None if activation and norm and data.draw(st.booleans()) else pool])
    )
    x = images(
        *data.draw(st.tuples(st.integers(1, 3), st.integers(1, 9), *[st.integers(5, 20)] * 2)), dtype=torch.float64
    )
    if norm is None:
        x = x.round()  # ties
        x[0, 0, 1, 1] = torch.nan if not isinstance(activation, nn.LeakyReLU) else 0
    x = x.contiguous(memory_format=torch.channels_last) if is_channels_last else x
    with mock.patch.object(_fusion, "_needs_own_input", return_value=False):  # as after a convolution
        y, dx = result_and_gradients(fused, x)
    expected, expected_dx = result_and_gradients(stock, x)
    assert_close((y, dx), (expected, expected_dx), equal_nan=True, rtol=1e-12, atol=1e-12)
    assert all(a == b or n == 1 for a, b, n in zip(y.stride(), expected.stride(), y.shape, strict=True))
    assert all(a == b or n == 1 for a, b, n in zip(dx.stride(), x.stride(), x.shape, strict=True))
    assert operators_of(fused, x) == ["fastnn::epilogue"]


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("options", [(3, 2, 1), (2, 2, 1), (3, 2, 0), (4, 3, 2), (4, 4, 2), (5, 4, 1), (17, 17, 8)])
def test_a_padded_pool_on_every_size(options, ceil_mode):
    stock, fused = both(nn.MaxPool2d(*options, ceil_mode=ceil_mode))
    for n in range(1, 3 * options[0]):
        x = images(1, 2, n, n + 1).round() - 9  # with ties, and below any padding of zeros
        try:
            expected = result_and_gradients(stock, x)
        except RuntimeError:
            with pytest.raises(RuntimeError, match="too small"):
                fused(x)
            continue
        assert_close(result_and_gradients(fused, x), expected)
        y = fused(x.requires_grad_())
        assert_close(torch.autograd.grad(y, x, images(*y.shape), create_graph=True)[0], expected[1])
        assert operators_of(fused, x) == ["fastnn::epilogue"]


@pytest.mark.parametrize(
    ("layers", "for_each_cell", "saves_input"),
    [([], 1, False), ([nn.ReLU()], 2, False), ([nn.LeakyReLU()], 2, False), ([nn.LocalResponseNorm(3)], 1, True)],
)
def test_what_is_saved(layers, for_each_cell, saves_input):
    _, fused = both(*layers, nn.MaxPool2d(3, 2, 1))
    y = fused(x := images().requires_grad_() * 2)
    assert sum(one.nbytes for one in y.grad_fn.saved_tensors) == for_each_cell * y.numel() + saves_input * x.nbytes
    held, x = weakref.ref(x.untyped_storage()), None
    assert (held() is not None) == saves_input


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.3)])
def test_the_result_may_change_before_the_backward_pass(activation):
    def negated(model):
        model.register_forward_hook(lambda _, __, y: y.neg_())
        return model

    results = [result_and_gradients(negated(model), images()) for model in both(activation, nn.MaxPool2d(2))]
    assert_close(*results)


def test_a_call_that_was_recorded_without_a_gradient_has_one():
    stock, fused = both(nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    recorded, x = make_fx(fused)(images() * 0), images()
    assert_close(result_and_gradients(recorded, x), result_and_gradients(stock, x))


def test_keys_indices_and_slices_stay():
    (stock, fused), x = alexnet_block(), images()
    assert list(fused.state_dict()) == list(stock.state_dict())
    assert all(isinstance(ours, type(theirs)) for ours, theirs in zip(fused, stock, strict=True))
    for start, stop in itertools.combinations(range(5), 2):
        inputs = stock[:start](x).detach()
        assert_close(fused[start:stop](inputs.clone()), stock[start:stop](inputs.clone()))
    fused[1] = stock[1] = nn.Softsign()  # not Tanh: MKL's first threaded call may lose half its digits
    assert_close(fused(x), stock(x))


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_sees_its_own_layer(number, kind):
    seen = [], []
    for model, notes in zip(alexnet_block(), seen, strict=True):
        model[1].inplace = "backward" not in kind  # PyTorch forbids the two together
        getattr(model[number], f"register_{kind}")(lambda _, *tensors, notes=notes: notes.append(tensors))
        result_and_gradients(model, images())
    assert len(seen[1]) == 1
    assert_close(*seen, atol=1e-4, rtol=1e-4)


def test_a_hook_on_every_module_sees_every_layer():
    seen, (_, fused) = [], alexnet_block()
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        fused(images())
    assert seen == [*fused, fused]


def test_relu_in_place_still_changes_what_the_caller_holds():
    _, fused = both(nn.ReLU(inplace=True), nn.MaxPool2d(2))
    fused(x := images())
    assert x.min() == 0
    assert operators_of(alexnet_block()[1], images()) == ["fastnn::epilogue"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"stride": 2, "padding": 2}, "has padding that is not"),
        ({"dilation": 2}, "has dilation"),
        ({"return_indices": True}, "returns indices"),
        ({"stride": torch.tensor(3)}, "has an option that is not one or two Python integers"),
        *(({"stride": stride}, "has a window that is neither its stride nor") for stride in (1, (2, 3), 4)),
    ],
)
def test_other_pools_are_left_alone_and_the_warning_says_why(options, reason):
    with pytest.warns(UserWarning, match=f"no layer that it can swap: a MaxPool2d {reason}"):
        stock, fused = both(nn.ReLU(), nn.MaxPool2d(3, **options))
    assert [type(layer) for layer in fused.modules()] == [type(layer) for layer in stock.modules()]


def test_the_warning_names_a_subclass_and_a_pool_that_needs_fusing():
    class Custom(nn.LocalResponseNorm):
        pass

    with pytest.warns(UserWarning, match="Custom is a subclass.*a MaxPool2d needs fuse=True"):
        accelerate(nn.Sequential(Custom(3), nn.MaxPool2d(2)))


def test_a_warning_names_only_the_layers_that_it_was_asked_to_swap():
    model = nn.Sequential(nn.LocalResponseNorm(3), nn.MaxPool2d(3, 1), nn.AvgPool2d(2), nn.MaxPool2d(3, 2, 1))
    model.extend([nn.MaxPool1d(2), nn.MaxPool2d(3, 1), nn.MaxPool2d(2, dilation=2)])
    with warnings.catch_warnings(action="error"):
        accelerate(model)
    with pytest.warns(UserWarning, match=r"PyTorch: a MaxPool2d has a window [^;]* \(1, 5\); [^;]* dilation \(6\)$"):
        accelerate(model, fuse=True)


@pytest.mark.parametrize("shape", [(2, 3, 6, 8), (1, 3, 6, 8), (2, 1, 6, 8), (2, 3, 1, 8), (2, 3, 1, 1)])
def test_a_pool_gives_pytorchs_strides_for_any_order_of_axes(shape):
    stock, fused = both(nn.MaxPool2d(1))
    for order in itertools.permutations(range(4)):
        x = images(*(shape[axis] for axis in order)).permute(*map(order.index, range(4)))
        for view in x, x[:, :2], x[..., ::2]:
            assert fused(view).stride() == stock(view).stride()


def test_the_input_of_a_relu_may_change_before_the_backward_pass():
    gradients = []
    for model in both(nn.ReLU(), nn.MaxPool2d(2)):
        hidden = (x := images().requires_grad_()) * 2
        y = model(hidden)
        hidden += 1
        gradients += torch.autograd.grad(y.sum(), x)
    assert_close(*gradients)


@pytest.mark.parametrize(
    ("steps", "shape", "channels_last", "in_inference", "in_training"),
    [
        ("pool", (2, 16, 32, 32), False, False, False),
        ("pool", (4, 16, 32, 32), False, True, False),
        ("relu pool", (8, 16, 32, 32), False, True, True),
        ("relu pool", (2, 64, 64, 64), True, False, False),
        ("relu pool", (8, 64, 64, 64), True, True, False),
        ("relu pool", (24, 64, 64, 64), True, True, True),
        ("relu pool", (512, 512, 3, 3), True, False, False),
        ("lrn pool", (1, 16, 32, 32), False, False, False),
        ("lrn pool", (4, 16, 32, 32), False, True, True),
        ("lrn pool", (8, 96, 55, 55), True, True, False),
        ("relu lrn", (2, 96, 55, 55), False, False, False),
        ("relu lrn", (8, 96, 55, 55), False, True, False),
        ("relu lrn pool", (2, 96, 55, 55), True, True, False),
        ("relu lrn pool", (8, 96, 55, 55), True, True, True),
        ("relu lrn pool", (48, 16, 55, 55), True, True, False),
    ],
    ids=str,
)
def test_layers_are_fused_only_where_that_gains(at_any_size, steps, shape, channels_last, in_inference, in_training):
    at_any_size.undo()
    layers = {"relu": nn.ReLU(), "lrn": nn.LocalResponseNorm(5), "pool": nn.MaxPool2d(3, 2)}
    _, fused = both(nn.BatchNorm2d(shape[1]), *map(layers.get, steps.split()))
    x = torch.ones(shape).contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    assert (operators_of(fused, x)[0] == "fastnn::epilogue") == in_training
    with torch.no_grad():
        assert (operators_of(fused, x)[0] == "fastnn::epilogue") == in_inference


def test_other_inputs_do_what_they_did():
    stock, fused = both(nn.ReLU(), nn.MaxPool2d(3, 2))
    for x in images(3, 9, 9), images(0, 3, 9, 9), images(dtype=torch.int32), images(1, 1, 9, 9).expand(2, 3, 9, 9):
        assert_close(fused(x), stock(x))
    for x in images(2, 3, 2, 9), images(9, 9):
        with pytest.raises(RuntimeError):
            fused(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("norm", [nn.LocalResponseNorm(3), nn.Identity()])
def test_autocast(dtype, norm):
    with torch.autocast("cpu", dtype):
        expected, y = (model(images()) for model in both(nn.Conv2d(3, 4, 1), nn.ReLU(), norm, nn.MaxPool2d(2)))
    assert_close(y, expected, rtol=0.02, atol=0.02)


def test_higher_orders_and_transformations():
    (stock, fused), x = (model.double() for model in alexnet_block()), images(1, 3, 7, 8, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        fused, x.requires_grad_(), check_batched_grad=True, check_forward_ad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(fused, x, fast_mode=True)
    assert_close(torch.func.jacrev(fused)(x), torch.func.jacrev(stock)(x))
    for size in 0, 3:
        torch.library.opcheck(torch.ops.fastnn.epilogue, (x, [2, 2, 1, 0, 1, 0], size, [0.1, 1, 0.75, 1], True))


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "converted",
    [
        reloaded,
        copy.deepcopy,
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True),
        torch.jit.script,
        lambda model: torch.jit.trace(model, images()),
        torch.fx.symbolic_trace,
        lambda model: torch.export.export(model, (images(),)).module(),
    ],
)
def test_a_fused_model_saves_compiles_and_exports(converted):
    stock, fused = alexnet_block()
    torch.compiler.reset()
    assert_close(
        result_and_gradients(converted(fused), images()), result_and_gradients(stock, images()), atol=1e-4, rtol=1e-4
    )


def test_an_export_needs_no_fastnn():
    assert "fastnn" not in torch.export.export(alexnet_block()[1], (images(),)).graph_module.code


def test_a_fused_model_that_was_saved_whole_opens():
    fused = torch.load(Path(__file__).parents[1] / "fused-layers.pt", weights_only=False)
    assert operators_of(fused, images()) == ["fastnn::epilogue"]
    assert_close(fused(images()), nn.Sequential(nn.ReLU(), nn.LocalResponseNorm(3), nn.MaxPool2d(3, 2))(images()))
