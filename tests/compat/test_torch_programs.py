"""Programs that work with PyTorch work with the drop-in, on tensors below and above the size that our pooling takes."""

import copy
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
from test_torch import needs_our_operators_under_compile, random, with_gradient  # noqa: E402

from fastnn.compat import torch as ours  # noqa: E402
from fastnn.compat.torch import _pooling  # noqa: E402

nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True, scope="module", params=[0, _pooling._SMALL], ids=["large", "small"])
def small(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_pooling, "_SMALL", request.param)
        yield request.param


def block(m, x):
    return m.fractional_max_pool2d(m.local_response_norm(x, 3, 0.5), 2, 3).square()


def resized(m, x):
    y, z = m.local_response_norm(x, 3), m.fractional_max_pool2d(x, 2, 3, return_indices=True)
    return [one.resize_(1000).shape for one in (x, y, *z)]


def learnt(m, x):
    alpha, k = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(5, 1, 1))
    return torch.autograd.grad(m.local_response_norm(x, 3, alpha, torch.tensor(0.6), k).sum(), [alpha, k])


def batched(m, x):
    y = block(m, x.requires_grad_())
    return torch.vmap(lambda grad: torch.autograd.grad(y, x, grad, retain_graph=True))(random(4, *y.shape))


PROGRAMS = {
    "resizing": resized,
    "parameters": learnt,
    "integers": lambda m, x: m.local_response_norm((9 * x).long(), 3),
    "a negative alpha": lambda m, x: with_gradient(lambda x: m.local_response_norm(x, 3, -0.01), x),
    "a size in a tensor": lambda m, x: m.local_response_norm(x, torch.tensor(3)),
    "ratios in a tensor": lambda m, x: m.fractional_max_pool2d(x.repeat(1, 1, 2, 2), 2, None, torch.tensor([0.7, 0.7])),
    "no windows": lambda m, x: m.fractional_max_pool2d(x, 2, (0, 3)),
    "no batch": lambda m, x: with_gradient(lambda x: block(m, x), x[:0]),
    "no channels": lambda m, x: with_gradient(lambda x: m.fractional_max_pool2d(x, 2, 3), x[0, :0].bfloat16()),
    "a hessian": lambda m, x: torch.autograd.functional.hessian(lambda x: block(m, x).sum(), x, vectorize=True),
    "a jacobian": lambda m, x: torch.autograd.functional.jacobian(lambda x: block(m, x), x, vectorize=True),
    "vmap over a backward pass": batched,
    "checkpoints": lambda m, x: with_gradient(
        lambda x: torch.utils.checkpoint.checkpoint(block, m, x, use_reentrant=False), x
    ),
    "inference mode": lambda m, x: torch.inference_mode()(block)(m, x),
    "in place": lambda m, x: with_gradient(
        lambda x: m.fractional_max_pool2d(m.local_response_norm(x, 3).relu_(), 2, 3), x
    ),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(name):
    results = []
    for module in (ours, F):
        torch.manual_seed(0)
        results.append(PROGRAMS[name](module, random(1, 5, 5, 5)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("arguments", [(2, 9), (2, 3, None, False, torch.rand(3))])
def test_an_error_is_of_pytorchs_class_too(arguments):
    for module in (F, ours):
        with pytest.raises(RuntimeError) as caught:
            module.fractional_max_pool2d(random(1, 5, 5, 5), *arguments)
    assert isinstance(caught.value, TypeError | ValueError)


@given(st.permutations(range(4)), st.sampled_from(["dense", "crop", "broadcast"]), st.sampled_from([1, 3]))
def test_a_swapped_layer_gives_pytorchs_strides(order, kind, batch):
    x = random(*([batch, 4, 7, 8][axis] for axis in order)).permute(*map(order.index, range(4)))
    x = {"dense": x, "crop": x[:, 1:, ::2], "broadcast": x[:, :, :1].expand_as(x)}[kind]
    for layer in (nn.LocalResponseNorm(3), nn.FractionalMaxPool2d(2, 3)):
        results = (version(x) for version in (ours.accelerate(copy.copy(layer)), layer))
        first, second = ([step for n, step in zip(y.shape, y.stride(), strict=True) if n > 1] for y in results)
        assert first == second or (kind == "broadcast" and first == sorted(first, reverse=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("height", [9, 128, 700])
def test_pooling_keeps_channels_last_and_its_windows_inside(dtype, height):
    x = random(2, 3, height, 4, dtype=dtype).contiguous(memory_format=torch.channels_last)
    samples = torch.full((2, 3, 2), 0.996, dtype=dtype)
    y, indices = ours.fractional_max_pool2d(x, 2, (height * 6 // 7, 2), None, True, samples)
    assert torch.equal(y.flatten(2), x.flatten(2).gather(2, indices.flatten(2)))
    for one in y, indices, ours.fractional_max_pool2d(x, 2, 3):
        assert one.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", ["alpha", "beta", "k"])
def test_a_dozen_values_compile_as_one_graph(name):
    needs_our_operators_under_compile()
    torch.compiler.reset()
    stock, swapped = nn.LocalResponseNorm(3, 0.5), ours.LocalResponseNorm(3, 0.5)
    x, compiled = random(2, 5, 4, 4), torch.compile(swapped, fullgraph=True, backend="aot_eager")
    for step in range(1, 13):
        for layer in stock, swapped:
            setattr(layer, name, step / 7)
        torch.testing.assert_close(with_gradient(compiled, x), with_gradient(stock, x))


def test_a_dozen_alphas_compile_as_one_graph():
    torch.compiler.reset()
    x, compiled = random(2, 5, 4, 4), torch.compile(ours.local_response_norm, fullgraph=True, backend="aot_eager")
    for alpha in range(1, 13):
        torch.testing.assert_close(compiled(x, 3, alpha / 7), F.local_response_norm(x, 3, alpha / 7))


def test_a_second_accelerate_does_not_warn():
    with warnings.catch_warnings(action="error"):
        ours.accelerate(ours.accelerate(nn.Sequential(nn.LocalResponseNorm(3))))


@pytest.mark.parametrize("name", ["local_response_norm", "fractional_max_pool2d", "fractional_max_pool3d"])
def test_pytorchs_own_samples(name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (one for one in op_db if one.name == f"nn.functional.{name}")
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
    for number, sample in enumerate(samples):

        def call(x, module=ours, sample=sample):
            with torch.random.fork_rng():
                return getattr(module, name)(x, *sample.args, **sample.kwargs)

        torch.testing.assert_close(with_gradient(call, sample.input), with_gradient(lambda x: call(x, F), sample.input))
        if number % (len(samples) // 8 + 1) == 0 and sample.input.numel():
            for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
                assert check(call, sample.input, fast_mode=True, check_batched_grad=True)
            if name == "local_response_norm":
                numbers = [sample.kwargs.get(one, 1.0) for one in ("alpha", "beta", "k")]
                torch.library.opcheck(torch.ops.fastnn.lrn.default, (sample.input, *sample.args, numbers))
    assert samples
