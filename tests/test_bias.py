import itertools

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, assert_within, exact, random
from hypothesis import given
from hypothesis import strategies as st

import fastnn
from fastnn import _reference as reference

KINDS = [ar.INTEGERS, ar.FLOATS, ar.COMPLEX]


@given(st.data(), ar.shapes(size=20000), st.sampled_from(KINDS))
def test_matches_the_reference(nn, data, shape, dtypes):
    x, axis = data.draw(ar.arrays(shape, dtypes)), data.draw(ar.axes(len(shape)))
    bias = data.draw(ar.arrays(tuple(shape[one] for one in axis), [ar.native(x.dtype)]))
    assert_same(nn.bias_add(x, bias, axis=axis), reference.bias_add(x, bias, axis=axis))


@given(st.data(), ar.shapes(), st.sampled_from(ar.FLOATS + ar.COMPLEX))
def test_converts_the_bias_but_does_not_narrow_x(nn, data, shape, dtype):
    sources = [np.dtype("u1"), np.dtype("i2"), *ar.FLOATS, *ar.COMPLEX * (dtype.kind == "c")]
    x, (axis,) = data.draw(ar.arrays(shape, sources)), data.draw(ar.axes(len(shape), most=1))
    bias = data.draw(ar.arrays((shape[axis],), sources))
    y = nn.bias_add(x, bias, axis=axis, dtype=dtype)
    assert y.dtype == dtype
    expected = reference.bias_add(exact(x), exact(bias.astype(dtype)), axis=axis)
    assert_within(y, expected, ar.eps(dtype) * abs(expected))


@given(st.data(), ar.shapes(size=20000), st.sampled_from(ar.FLOATS))
def test_a_scale_multiplies_the_sum(nn, data, shape, dtype):
    x, axis = data.draw(ar.arrays(shape, [dtype, np.dtype("u1")])), data.draw(ar.axes(len(shape)))
    wider = np.dtype("f4" if dtype == ar.bfloat16 else "f8")  # ml_dtypes would round float64 twice
    bias, scale = (data.draw(ar.arrays(tuple(shape[one] for one in axis), [dtype, wider])) for _ in range(2))
    work = "f8" if dtype == "f8" else "f4"
    operands = [x.astype(work), bias.astype(dtype).astype(work)]
    expected = reference.bias_add(*operands, axis=axis, scale=scale.astype(dtype).astype(work))
    assert_same(nn.bias_add(x, bias, axis=axis, scale=scale, dtype=dtype), expected.astype(dtype))


def test_any_axes_in_any_order_of_any_layout(nn):
    values = random((2, 3, 3, 4))
    for order in (0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0):
        x = np.ascontiguousarray(values.transpose(order)).transpose(np.argsort(order))
        for axis in (axis for count in range(5) for axis in itertools.permutations(range(4), count)):
            bias, own = random(tuple(x.shape[one] for one in axis), seed=1), "".join("abcd"[one] for one in axis)
            spread = np.einsum(f"abcd,{own}->abcd", np.ones_like(x), bias)
            assert_same(nn.bias_add(x, bias, axis=axis), x + spread)
            assert_same(nn.bias_add_grad(x.round(), axis=axis), np.einsum(f"abcd->{own}", x.round()))


@pytest.mark.parametrize("scale", [0.1, 3, 1e300, np.float32(0.1), np.array(0.1)])
@pytest.mark.parametrize("dtype", ar.FLOATS)
def test_a_number_scales_as_an_array_of_it_does(nn, scale, dtype):
    x, dark = random((3, 40, 70), "u1"), random((40, 70))
    for bias, axis in (dark, (1, 2)), (dark[0], 2):
        expected = nn.bias_add(x, bias, axis=axis, scale=np.full(bias.shape, scale), dtype=dtype)
        assert_same(nn.bias_add(x, bias, axis=axis, scale=scale, dtype=dtype), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_scaling_in_place_and_into_a_view(device, axis):
    x, (bias, scale) = random((700, 700)), random((2, 700), seed=1)
    expected = reference.bias_add(x, bias, axis=axis, scale=scale)
    own, wide = device.put(x.copy()), device.put(np.zeros((700, 900), "f4"))
    for out in wide[:, :700], own:
        assert_same(
            device.get(fastnn.bias_add(own, device.put(bias), axis=axis, scale=scale.tolist(), out=out)), expected
        )


@pytest.mark.parametrize(
    "shape", [(9001, 3, 1), (11, 9000, 1), (10, 700, 13), (9, 5, 2100), (1203, 2, 67), (67, 17001, 1)]
)
@pytest.mark.parametrize("dtype", ["i1", "i2", "f4", "c8", "c16"])
def test_streams_and_what_they_leave_over(cpu, shape, dtype):
    x, bias = random(shape, dtype), random(shape[1], dtype, 1)
    expected = x + bias[:, None]
    assert_same(fastnn.bias_add(x, bias, axis=1), expected)
    assert_same(fastnn.bias_add(x, bias, axis=1, out=x), expected)


@pytest.mark.parametrize("source", ar.INTEGERS)
@pytest.mark.parametrize("result", ar.INTEGERS)
def test_integers_wrap(nn, source, result):
    x, bias = random((5, 67), source), np.arange(67)
    assert_same(nn.bias_add(x, bias, axis=1, dtype=result), x.astype(result) + bias.astype(result))


@pytest.mark.parametrize("dtype", [np.dtype("f2"), ar.bfloat16])
def test_every_half_converts_both_ways(nn, dtype):
    halves, zero = np.arange(2**16, dtype="u2").view(dtype)[None], np.zeros(1, "f4")
    assert_same(nn.bias_add(halves, zero, axis=0, dtype="f4"), halves.astype("f4"))
    ties = (exact(halves[:, :-1]) / 2 + exact(halves[:, 1:]) / 2).astype("f4")
    for floats in (ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(-np.inf))):
        assert_same(nn.bias_add(floats, zero, axis=0, dtype=dtype), floats.astype(dtype))


def test_float64_rounds_to_half_once(nn):
    just_over_a_tie = np.array([[1 + 2**-11 + 2**-40]])
    assert nn.bias_add(just_over_a_tie, np.zeros(1), axis=0, dtype="f2") == 1 + 2**-10
    assert nn.bias_add(np.zeros((1, 1), "f2"), just_over_a_tie[0], axis=0) == 1 + 2**-10


@pytest.mark.parametrize(("bias", "dtype"), [([300], "u1"), ([-1], "u8"), ([2**63], "i8"), ([-129], "i1")])
def test_an_integer_bias_must_fit(device, bias, dtype):
    with pytest.raises(ValueError, match="must fit"):
        fastnn.bias_add(device.put(np.zeros(1, dtype)), bias, axis=0)


@given(st.data(), ar.shapes(size=60000), st.sampled_from(KINDS))
def test_gradient_matches_the_reference(nn, data, shape, dtypes):
    grad, axis = data.draw(ar.arrays(shape, dtypes)), data.draw(ar.axes(len(shape)))
    total = nn.bias_add_grad(grad, axis=axis)
    if dtypes is ar.INTEGERS:
        assert_same(total, reference.bias_add_grad(grad.astype(ar.native(grad.dtype)), axis=axis))
    else:
        assert total.dtype == ar.native(grad.dtype)
        expected, magnitudes = (reference.bias_add_grad(g, axis=axis) for g in (exact(grad), abs(exact(grad))))
        assert_within(total, expected, ar.eps(total.dtype) * abs(expected) + 32 * ar.eps("f8") * magnitudes)


def test_gradient_matches_finite_differences(nn):
    x, grad = random((3, 4, 5), "f8"), random((3, 4, 5), "f8", 1)
    expected = ar.finite_difference(lambda bias: nn.bias_add(x, bias, axis=1), np.zeros(4), grad)
    np.testing.assert_allclose(nn.bias_add_grad(grad, axis=1), expected, atol=1e-7)


def test_gradient_accumulates_wide(nn):
    assert_same(nn.bias_add_grad(np.ones((2, 3, 32, 32), ar.bfloat16), axis=1), np.full(3, 2048, ar.bfloat16))
    assert_same(nn.bias_add_grad(np.full((70001, 2), 3, "f2"), axis=1, dtype="f4"), np.full(2, 210003, "f4"))


def test_gradient_at_rank_five(nn):
    assert nn.bias_add_grad(np.arange(24).reshape(2, 3, 2, 1, 2), axis=1).tolist() == [60, 92, 124]


def test_gradient_of_an_empty_batch_is_zero(nn):
    assert_same(nn.bias_add_grad(np.ones((0, 3), "f4"), axis=1), np.zeros(3, "f4"))
