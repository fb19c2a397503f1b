"""Under autograd's own machinery, a swapped model gives what PyTorch gives."""

import copy
import functools

import pytest

torch = pytest.importorskip("torch")
from test_torch import needs_our_operators_under_compile, random  # noqa: E402
from test_torch_fused import Operators  # noqa: E402
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.autograd.graph import saved_tensors_hooks  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from fastnn.compat.torch import _fusion, _pooling, accelerate, local_response_norm  # noqa: E402

# PyTorch's forward mode loads itself through TorchScript, and its vmap loops over fractional pooling.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:There is a performance drop")


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(_fusion, "_is_quicker_apart", lambda *_: False)
    monkeypatch.setattr(_pooling, "_SMALL", 0)


def norm():
    return nn.LocalResponseNorm(4, 0.7, 0.6, 1.3)


MODELS = {
    "lrn": lambda: [norm()],
    "pool": lambda: [nn.MaxPool2d(2)],
    "fractional 2d": lambda: [nn.FractionalMaxPool2d(2, output_ratio=0.7)],
    "fractional 3d": lambda: [nn.FractionalMaxPool3d(2, output_ratio=0.6)],
    "relu, pool": lambda: [nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True)],
    "relu, lrn, pool": lambda: [nn.ReLU(), norm(), nn.MaxPool2d(2)],
    "leaky, lrn": lambda: [nn.LeakyReLU(0.3), norm()],
    "lrn, pool": lambda: [norm(), nn.MaxPool2d(2)],
    "conv, leaky, pool": lambda: [nn.Conv2d(5, 4, 1), nn.LeakyReLU(0.3), nn.MaxPool2d(2)],
    "conv, relu, lrn": lambda: [nn.Conv2d(5, 4, 1), nn.ReLU(), norm(), nn.Softsign()],
    "alexnet": lambda: [nn.Conv2d(5, 4, 1), nn.ReLU(inplace=True), norm(), nn.MaxPool2d(3, 2)],
}


def like(y, *batch, seed=1):
    return random(*batch, *y.shape, dtype=y.dtype, seed=seed)


def pullback(y, x, **options):
    return lambda grad: torch.autograd.grad(y, x, grad, retain_graph=True, **options)[0]


def gradient(y, x, **options):
    return pullback(y, x, **options)(like(y))


def tensor_hooks(model, x, create_graph):
    seen, hidden = [], x * 2
    y = model(hidden)
    for tensor in x, hidden, y:
        tensor.register_hook(lambda grad: seen.append(grad) or -grad)
    hidden.retain_grad()
    return gradient(y, x, create_graph=create_graph), seen, hidden.grad


def gradient_penalty(model, x):
    """Which reaches the input even where the second derivative is zero."""
    seen = []
    x.register_hook(seen.append)
    penalty = gradient(model(x), x, create_graph=True).square().sum()
    return torch.autograd.grad(penalty, [x, *model.parameters()]), seen


def tangent_by_jvp(y, x, **options):
    return torch.func.jvp(pullback(y, x, **options), (like(y),), (like(y, seed=2),))


def tangent_by_dual_tensors(y, x, **options):
    batch = [2] if options.get("is_grads_batched") else []
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(like(y, *batch), like(y, *batch, seed=2))
        return tuple(forward_ad.unpack_dual(pullback(y, x, **options)(dual)))


def mapped_tangents(y, x, **options):
    grad = like(y, seed=2)
    return torch.vmap(lambda v: torch.func.jvp(pullback(y, x, **options), (grad,), (v,)))(like(y, 2))


def transposed_again(y, x, **_):
    return torch.func.grad(lambda grad: pullback(y, x, create_graph=True)(grad).square().sum())(like(y))


OVER_A_BACKWARD_PASS = {
    "jvp": tangent_by_jvp,
    "dual tensors": tangent_by_dual_tensors,
    "vmap": lambda y, x, **options: torch.vmap(pullback(y, x, **options))(like(y, 2)),
    "batched": lambda y, x, **options: pullback(y, x, is_grads_batched=True, **options)(like(y, 2)),
    "batched dual tensors": functools.partial(tangent_by_dual_tensors, is_grads_batched=True),
    "vmap of jvp": mapped_tangents,
    "grad": transposed_again,
}


def rounding_hooks():
    return saved_tensors_hooks(
        lambda saved: (saved.bfloat16() if saved.is_floating_point() else saved, saved.dtype),
        lambda packed: packed[0].to(packed[1]),
    )


def saved_and_rounded(model, x):
    with rounding_hooks():
        y = model(x)
    return y, gradient(y, x)


def what_is_saved(model, x):
    seen = []
    with saved_tensors_hooks(lambda saved: seen.append(saved.detach()), lambda _: None):
        model(x)
    return seen


def checkpointed(model, x, register):
    with register(model):
        y = checkpoint(model, x, use_reentrant=False)
    return y, gradient(y, x)


def hooked_only_in_the_recomputation(model, x):
    y = checkpoint(model, x, use_reentrant=False)
    with model[-1].register_forward_hook(ignore):
        return gradient(y, x)


def ignore(*_):
    pass


def changed_in_place(model, x):
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        y = model(hidden := x * 2)
        hidden.neg_()
        return gradient(y, x)


def wrapped(model, x):
    y = model(TwoTensor(x.detach(), -x.detach()))
    return y.a, y.b


PROGRAMS = {
    "tensor hooks": functools.partial(tensor_hooks, create_graph=False),
    "tensor hooks with a graph": functools.partial(tensor_hooks, create_graph=True),
    "a gradient penalty": gradient_penalty,
    "saved tensors that are rounded": saved_and_rounded,
    "what a hook is given to save": what_is_saved,
    "a checkpoint, and a layer's hook that goes": functools.partial(
        checkpointed, register=lambda model: model[-1].register_forward_hook(ignore)
    ),
    "a checkpoint, and a global hook that goes": functools.partial(
        checkpointed, register=lambda _: nn.modules.module.register_module_forward_pre_hook(ignore)
    ),
    "a checkpoint, and a hook that comes": hooked_only_in_the_recomputation,
    "a saved tensor that may change": changed_in_place,
    "a tensor that wraps others": wrapped,
}


def assert_as_in_pytorch(program, name):
    torch.manual_seed(0)
    stock, results = nn.Sequential(*MODELS[name]()).double(), []
    for model in accelerate(copy.deepcopy(stock), fuse=True), stock:
        torch.manual_seed(0)
        results.append(program(model, random(2, 5, 9, 10).requires_grad_()))
    assert_close(*results, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("name", MODELS)
def test_an_ordinary_step_runs_our_kernels_both_ways(name):
    model, x = accelerate(nn.Sequential(*MODELS[name]()).double(), fuse=True), random(2, 5, 9, 10).requires_grad_()
    with Operators() as seen:
        gradient(model(x), x)
    assert any(one.startswith("fastnn::") and one.endswith("_grad") for one in seen.names)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program(program, name):
    assert_as_in_pytorch(PROGRAMS[program], name)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("transform", OVER_A_BACKWARD_PASS)
def test_a_transform_of_a_backward_pass(transform, create_graph, name):
    assert_as_in_pytorch(lambda model, x: OVER_A_BACKWARD_PASS[transform](model(x), x, create_graph=create_graph), name)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("transform", ["jvp", "dual tensors"])
def test_forward_mode_over_a_second_backward_pass(transform, name):
    def program(model, x):
        return OVER_A_BACKWARD_PASS[transform](gradient(model(x).square(), x, create_graph=True), x)

    assert_as_in_pytorch(program, name)


@pytest.mark.parametrize("name", ["lrn", "conv, relu, lrn", "alexnet"])
@pytest.mark.parametrize("transform", ["jvp", "dual tensors", "vmap"])
def test_a_transform_that_only_a_checkpoints_recomputation_meets(transform, name):
    def program(model, x):
        return OVER_A_BACKWARD_PASS[transform](checkpoint(model, x, use_reentrant=False), x)

    assert_as_in_pytorch(program, name)


@pytest.mark.parametrize("name", ["relu, pool", "relu, lrn, pool"])
@pytest.mark.parametrize("is_leaf", [True, False])
def test_an_input_that_pytorch_does_not_save_may_change(is_leaf, name):
    def program(model, x):
        given = x if is_leaf else x * 2
        y = model(given)
        with torch.no_grad():
            given.neg_()
        return gradient(y, x)

    assert_as_in_pytorch(program, name)


def test_a_hook_that_negates_runs_once():
    x = random(1, 1, 256, 256, dtype=torch.float32).requires_grad_()
    x.register_hook(torch.neg)
    (dx,) = torch.autograd.grad(accelerate(nn.MaxPool2d(2), fuse=True)(x).sum(), x, create_graph=True)
    assert dx.sum() == -16384


def test_a_known_tangent():
    x, ones = torch.ones(1, 3, 2, 2, requires_grad=True), torch.ones(1, 3, 2, 2)
    _, tangent = torch.func.jvp(pullback(local_response_norm(x, 3), x), (ones,), (ones,))
    assert_close(tangent, torch.full_like(ones, 0.9999), rtol=0, atol=2e-4)


@pytest.mark.parametrize("layer", [nn.MaxPool2d(2), nn.FractionalMaxPool2d(2, 200)], ids=["plain", "fractional"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_no_maximum_is_searched_in_rounded_values(layer, is_compiled):
    torch.compiler.reset()
    swapped, results = accelerate(copy.deepcopy(layer), fuse=True), []
    for model in torch.compile(swapped, fullgraph=True, backend="aot_eager") if is_compiled else swapped, layer:
        torch.manual_seed(0)
        results.append(saved_and_rounded(model, random(1, 1, 256, 256).requires_grad_()))
    assert_close(*results, rtol=0, atol=0)


def test_hooks_cannot_round_the_options_of_a_compiled_lrn():
    needs_our_operators_under_compile()
    torch.compiler.reset()
    compiled = torch.compile(accelerate(norm()), fullgraph=True, backend="aot_eager")
    x = random(2, 5, 4, 4).bfloat16().double().requires_grad_()  # which the hooks then keep exactly
    assert_close(saved_and_rounded(compiled, x)[1], gradient(norm()(x), x), rtol=1e-12, atol=1e-12)


def test_a_compiled_lrn_keeps_a_tangent():
    torch.compiler.reset()
    x, results = random(2, 5, 4, 4), []
    for model in torch.compile(accelerate(norm()), fullgraph=True, backend="eager"), norm():
        with forward_ad.dual_level():
            results.append(tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, like(x))))))
    assert_close(*results)


def test_saved_tensor_hooks_still_work_after_a_call():
    x = random(2, 5, 4, 4).requires_grad_()
    local_response_norm(x, 3)
    with rounding_hooks():
        local_response_norm(x, 3)
        with rounding_hooks():
            y = x.square()
    assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x.bfloat16().double(), rtol=0, atol=0)
