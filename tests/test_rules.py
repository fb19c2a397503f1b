"""Layouts, `out=`, empty arrays and argument errors: the same for every operation on every back end."""

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same_bits, random
from devices import OnDevice
from numpy.exceptions import AxisError
from operations import OPERATIONS, bind

import fastnn
from fastnn import _reference

SHAPE = (3, 11, 4, 19)
every_operation = pytest.mark.parametrize("name", OPERATIONS)


@every_operation
@pytest.mark.parametrize("order", [(3, 2, 1, 0), (0, 2, 3, 1), (1, 0, 3, 2)])
def test_the_result_keeps_the_axis_order(device, name, order):
    x = random([SHAPE[axis] for axis in order]).transpose(np.argsort(order))
    result = bind(name, device.put(x), device.put)()
    if result.ndim == 3:
        order = [axis - (axis > 2) for axis in order if axis != 2]
    assert result.ndim == 1 or result.transpose(order).flags.c_contiguous


@every_operation
@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("layout", ["c", "fortran", "permuted", "sliced", "reversed", "misaligned"])
def test_out_of_any_layout_gets_the_same_bits(device, name, dtype, layout):
    call = bind(name, device.put(random(SHAPE, dtype)), device.put)
    expected = device.get(call())
    out = device.put(ar.laid_out(np.full_like(expected, 77), layout, 3))
    assert call(out=out) is out
    assert_same_bits(device.get(out), expected)


@every_operation
@pytest.mark.parametrize("shift", [0, 1, -1, 700])
@pytest.mark.parametrize("step", [1, -1])
def test_out_may_overlap_the_input(device, name, shift, step):
    size, memory = np.prod(SHAPE), device.put(random(20000))
    call = bind(name, memory[1000 : 1000 + size].reshape(SHAPE), device.put)
    expected = device.get(call())
    out = memory[1000 + shift :][:10000].view(expected.dtype)[: expected.size][::step].reshape(expected.shape)
    assert_same_bits(device.get(call(out=out)), expected)


def test_out_may_overlap_the_second_operand(device):
    x = random((40, 3000))
    grad = device.put(x[::-1].copy())
    expected = device.get(fastnn.lrn_grad(grad, device.put(x), axis=0))
    assert_same_bits(device.get(fastnn.lrn_grad(grad, device.put(x), axis=0, out=grad)), expected)
    both = device.put(x.copy())
    assert_same_bits(device.get(fastnn.bias_add(both, both[0], axis=1, out=both)), x + x[0])


@every_operation
def test_a_bad_out_is_refused_and_untouched(device, name):
    call = bind(name, device.put(random(SHAPE)), device.put)
    shape, dtype = call().shape, call().dtype
    for out, error in [
        (np.ones(shape, "f8"), TypeError),
        (np.ones((*shape, 1), dtype), ValueError),
        (np.lib.stride_tricks.as_strided(np.ones(1, dtype), shape, [0] * len(shape)), ValueError),
        (
            np.lib.stride_tricks.as_strided(np.ones(199, dtype), shape, [dtype.itemsize] * (len(shape) - 1) + [0]),
            ValueError,
        ),
    ]:
        out = device.put(out)
        with pytest.raises(error, match="out has"):
            call(out=out)
        assert (device.get(out) == 1).all()
    with pytest.raises(TypeError, match="out is a list"):
        call(out=[0.0])


def test_out_may_interleave_its_axes(device):
    x = random((3, 2))
    out = device.put(np.lib.stride_tricks.as_strided(np.zeros(8, "f4"), (3, 2), (8, 12)))
    assert_same_bits(device.get(fastnn.bias_add(device.put(x), [0, 0], axis=1, out=out)), x)
    with pytest.raises(ValueError, match="overlap itself"):
        out = device.put(np.lib.stride_tricks.as_strided(np.zeros(9, "f4"), (3, 2), (8, 16)))
        fastnn.bias_add(device.put(x), [0, 0], axis=1, out=out)


@every_operation
def test_an_empty_batch(device, name):
    full, empty = (bind(name, device.put(random((n, *SHAPE[1:]))), device.put)() for n in (5, 0))
    assert empty.dtype == full.dtype
    assert empty.shape == tuple(0 if axis == 0 and length == 5 else length for axis, length in enumerate(full.shape))


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name not in ("log_softmax", "reduce_logsumexp")])
def test_subnormals_are_kept(device, name):
    """test_normalise.py has the inputs that give those two a subnormal result."""
    x = np.ones(SHAPE, "f4") if name == "reduce_prod" else random(SHAPE) * np.float32(1e-40)
    x[:, :, 0] *= np.float32(1e-40 if name == "reduce_prod" else 1)
    arguments, keywords = OPERATIONS[name](x)
    arguments = [a * np.float32(1e-40) if isinstance(a, np.ndarray) and a is not x else a for a in arguments]
    result = getattr(OnDevice(device), name)(*arguments, **keywords)
    widened = [a.astype("f8") if isinstance(a, np.ndarray) else a for a in arguments]
    expected = getattr(_reference, name)(*widened, **keywords)
    assert np.count_nonzero(expected) > expected.size / 5
    np.testing.assert_allclose(result, expected, rtol=0, atol=4 * 2.0**-149)  # each rounding is by half a step


@pytest.mark.filterwarnings("error")
def test_overflow_gives_inf_and_no_warning(nn):
    x = np.full((2, 2), 3e38, "f4")
    with np.errstate(all="raise"):
        results = nn.reduce_sum(x, 0), nn.reduce_prod(x, 0), nn.bias_add(x, x[0], axis=0)
    assert all(np.isposinf(result).all() for result in results)


@every_operation
def test_a_remembered_call_does_not_hide_another_layout(cpu, name):
    arguments, keywords = OPERATIONS[name](random(SHAPE))
    expected = getattr(fastnn, name)(*arguments, **keywords)
    for layout in ("swapped", "misaligned", "fortran"):
        others = [ar.laid_out(a, layout) if isinstance(a, np.ndarray) else a for a in arguments]
        np.testing.assert_allclose(getattr(fastnn, name)(*others, **keywords), expected, rtol=1e-5, atol=1e-6)


X = np.ones((4, 6), "f4")
REGIONS = fastnn.Regions([[0, 2, 6]], axis=1)
WINNERS = np.zeros((4, 2), "u1")


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "error", "named"),
    [
        ("lrn", [X], {"axis": 2}, AxisError, "axis 2"),
        ("lrn", [X], {"axis": 10**30}, AxisError, "axis"),
        ("lrn", [X], {"axis": (1, -1)}, ValueError, "twice"),
        ("lrn", [X], {"axis": ()}, ValueError, "axis"),
        ("lrn", [X], {"axis": None}, TypeError, "axis"),
        ("lrn", [X], {"axis": True}, TypeError, "axis"),
        ("lrn", [X], {"axis": (1.0,)}, TypeError, "axis"),
        ("lrn", [X, 1.5], {"axis": 1}, TypeError, "size.*1.5"),
        ("lrn", [X, 0], {"axis": 1}, ValueError, "size=0"),
        ("lrn", [X, (3, 3)], {"axis": 1}, ValueError, "size"),
        ("lrn", [X, 3], {"axis": 1, "origin": 2}, ValueError, "origin=2"),
        ("lrn", [X, 2], {"axis": 1, "origin": 1}, ValueError, "origin=1"),
        ("lrn", [X], {"axis": 1, "alpha": 0, "bias": 0}, ValueError, "alpha=0.0 and bias=0.0"),
        ("lrn", [X], {"axis": 1, "alpha": -1}, ValueError, "alpha=-1"),
        ("lrn", [X], {"axis": 1, "beta": np.nan}, ValueError, "beta=nan"),
        ("lrn", [X], {"axis": 1, "bias": 10**400}, ValueError, "bias=inf"),
        ("lrn", [X], {"axis": 1, "beta": "1"}, TypeError, "beta"),
        ("lrn", [X], {"axis": 1, "norm_by_size": "no"}, TypeError, "norm_by_size"),
        ("lrn", [X], {"axis": 1, "dtype": "i4"}, TypeError, "dtype=int32"),
        ("lrn", [X], {"axis": 1, "dtype": "nonsense"}, TypeError, "dtype"),
        ("lrn", [X.astype("c8")], {"axis": 1}, TypeError, "x has dtype complex64"),
        ("moving_sum", [X, 0], {"axis": 1}, ValueError, "size=0"),
        ("moving_sum", [X, 3], {"axis": None}, TypeError, "axis"),
        ("moving_sum", [X.reshape(2, 2, 2, 3), 3], {"axis": (0, 1, 2, 3)}, ValueError, "at most 3 axes"),
        ("moving_sum", [X, 3], {"axis": 1, "origin": "centre"}, ValueError, "origin='centre' must be 'trailing'"),
        ("moving_sum", [X, 3], {"axis": 1, "origin": (0,) * 4}, ValueError, "origin.*at most 3 axes"),
        ("moving_sum", [X, 3], {"axis": 1, "origin": 2}, ValueError, "origin=2"),
        ("moving_sum", [X, 3], {"axis": (0, 1), "min_count": 10}, ValueError, "min_count=10.*9"),
        ("moving_sum", [X, 3], {"axis": 1, "min_count": -1}, ValueError, "min_count=-1"),
        ("moving_sum", [X, 3], {"axis": 1, "min_count": None}, TypeError, "min_count"),
        ("moving_sum", [X.astype("c8"), 3], {"axis": 1}, TypeError, "x has dtype complex64"),
        ("moving_max", [X.astype("i4"), 3], {"axis": 1, "min_count": 2}, ValueError, "min_count=2.*dtype"),
        ("moving_max", [X, 3], {"axis": 1, "dtype": "i4"}, TypeError, "dtype=int32"),
        ("moving_mean", [X.astype("i4"), 3], {"axis": 1, "dtype": "i4"}, TypeError, "dtype=int32"),
        ("moving_var", [X, 3], {"axis": 1, "ddof": -1}, ValueError, "ddof=-1"),
        ("lrn", [X], {"axis": 1, "origin": "trailing"}, TypeError, "origin"),
        ("lrn_grad", [X.T, X], {"axis": 1}, ValueError, "grad has shape"),
        ("lrn_grad", [X.astype("c8"), X], {"axis": 1}, TypeError, "grad has dtype"),
        ("bias_add", [X, X[0]], {"axis": 0}, ValueError, "bias has shape"),
        ("bias_add", [X, X[:1]], {"axis": 1}, ValueError, "bias has shape"),
        ("bias_add", [X, X[0]], {"axis": (0, 1)}, ValueError, "bias has shape"),
        ("bias_add", [X.astype("i4"), X[0]], {"axis": 1}, TypeError, "bias has dtype float32"),
        ("bias_add", [X > 0, X[0] > 0], {"axis": 1}, TypeError, "x has dtype bool"),
        ("bias_add_grad", [X], {"axis": 1, "dtype": "i8"}, TypeError, "dtype=int64"),
        ("bias_add_grad", [X[0, 0, ...]], {"axis": 0}, AxisError, "axis 0"),
        ("fractional_max_pool", [X.T, REGIONS], {}, ValueError, "x has length 4 on axis 1"),
        ("fractional_max_pool", [X[0], REGIONS], {}, AxisError, "axis 1"),
        ("fractional_max_pool", [X > 0, REGIONS], {}, TypeError, "bool"),
        ("fractional_max_pool", [X, [[0, 2, 6]]], {}, TypeError, "regions is a list"),
        ("fractional_max_pool_grad", [X, X, REGIONS], {}, ValueError, "grad has shape"),
        ("fractional_max_pool", [X, REGIONS], {"return_winners": "yes"}, TypeError, "return_winners"),
        ("fractional_max_pool", [X, REGIONS], {"return_winners": True, "out": X[:, :2]}, TypeError, "a pair"),
        ("fractional_max_pool_grad", [X[:, :2], None, REGIONS], {}, TypeError, "x is None"),
        ("fractional_max_pool_grad", [X[:, :2], None, REGIONS], {"winners": X[:, :2]}, TypeError, "winners has dtype"),
        ("fractional_max_pool_grad", [X[:, :2], None, REGIONS], {"winners": WINNERS.T}, ValueError, "winners has"),
        ("fractional_max_pool_grad", [X[:, :2], X, REGIONS], {"winners": WINNERS[1:]}, ValueError, "winners has shape"),
        ("fractional_max_pool_grad", [X[1:, :2], None, REGIONS], {"winners": WINNERS}, ValueError, "grad has shape"),
        ("fractional_max_pool_grad", [X[:, :2], X.T, REGIONS], {"winners": WINNERS}, ValueError, "x has length"),
        ("epilogue", [X], {"axis": 0, "return_winners": True}, ValueError, "return_winners=True needs regions"),
        ("epilogue", [X], {"axis": 0, "regions": REGIONS, "return_winners": None}, TypeError, "return_winners"),
        ("epilogue_grad", [X, X], {"axis": 0, "winners": WINNERS}, ValueError, "winners needs regions"),
        ("epilogue_grad", [X[:, :2], X], {"axis": 0, "regions": REGIONS, "winners": WINNERS.T}, ValueError, "winners"),
        ("epilogue_grad", [X[:, :2], X], {"axis": 0, "regions": REGIONS, "winners": WINNERS > 0}, TypeError, "winners"),
        ("fractional_avg_pool", [X, REGIONS], {"dtype": "c8"}, TypeError, "dtype=complex64"),
        ("fractional_avg_pool_grad", [X, REGIONS], {}, ValueError, "grad has length 6"),
        ("reduce_mean", [X[0, 0, ...], 0], {}, AxisError, "axis 0"),
        ("reduce_euclidean_norm", [X[0, 0, ...], -1], {}, AxisError, "axis -1"),
        ("reduce_sum", [X, -3], {}, AxisError, "axis -3"),
        ("reduce_sum", [X, [0, -2]], {}, ValueError, "twice"),
        ("reduce_sum", [X, 1.0], {}, TypeError, "axis"),
        ("reduce_sum", [X], {"keepdims": None}, TypeError, "keepdims"),
        ("reduce_sum", [X], {"dtype": int}, TypeError, "dtype=int64"),
        ("reduce_sum", [X], {"dtype": object}, TypeError, "dtype=object"),
        ("reduce_prod", [X.astype("c8")], {"dtype": "f8"}, TypeError, "dtype=float64"),
        ("reduce_mean", [X.astype("i4")], {"dtype": "i4"}, TypeError, "dtype=int32"),
        ("reduce_max", [X.astype("c8")], {}, TypeError, "x has dtype complex64"),
        ("reduce_min", [X[:0], 0], {}, ValueError, "axis=0.*empty"),
        ("reduce_argmax", [X[:0], 0], {}, ValueError, "axis=0.*empty"),
        ("reduce_argmin", [X.astype("c8")], {}, TypeError, "x has dtype complex64"),
        ("reduce_var", [X], {"ddof": -1}, ValueError, "ddof=-1"),
        ("reduce_var", [X], {"ddof": np.nan}, ValueError, "ddof=nan"),
        ("reduce_std", [X], {"ddof": "1"}, TypeError, "ddof"),
        ("reduce_std", [X], {"dtype": "i8"}, TypeError, "dtype=int64"),
        ("reduce_moments", [X.astype("c8")], {"dtype": "f4"}, TypeError, "dtype=float32"),
        ("reduce_sum", [X], {"skipna": "yes"}, TypeError, "skipna"),
        ("reduce_sum", [X], {"where": X}, TypeError, "where has dtype float32"),
        ("reduce_sum", [X], {"where": X.T > 0}, ValueError, "where has shape"),
        ("reduce_sum", [X[0]], {"where": X > 0}, ValueError, "where has shape"),
        ("bias_add", [X, X[0]], {"axis": 1, "scale": X[:, 0]}, ValueError, "scale has shape"),
        ("bias_add", [X, X], {"axis": (1, 0)}, ValueError, "bias has shape"),
        ("bias_add", [X, X], {"axis": (1, -1)}, ValueError, "names an axis twice"),
        ("bias_add", [X, X], {"axis": (0, 1), "scale": X[0]}, ValueError, "scale has shape"),
        ("bias_add", [X, X[0]], {"axis": 1, "scale": np.complex64(1)}, TypeError, "scale must be a real number"),
        ("bias_add", [X.astype("u1"), [1] * 6], {"axis": 1, "scale": 2}, TypeError, "scale needs a floating"),
        ("bias_add", [X, X[0]], {"axis": 1, "scale": X[0] * 1j}, TypeError, "scale has dtype"),
        ("bias_add", [X.astype("u1"), [1] * 6], {"axis": 1, "scale": [1] * 6}, TypeError, "scale needs a floating"),
    ],
)
def test_errors_name_the_argument(nn, name, arguments, keywords, error, named):
    nn.lrn(X, axis=1), nn.lrn(X, axis=(1,))  # a remembered good call must not excuse an equal bad one
    with pytest.raises(error, match=named):
        getattr(nn, name)(*arguments, **keywords)
