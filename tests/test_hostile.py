"""Every public function, given anything at all, gives the right answer or a documented error."""

import inspect
import math
import pickle

import arrays as ar
import hostile
import numpy as np
import oracles
import pytest
from hostile import REGIONS, check, integers, sample, seeds
from hypothesis import given
from hypothesis import strategies as st
from operations import OPERATIONS, taking

import fastnn
from fastnn._core.arguments import as_tuple

pytestmark = pytest.mark.filterwarnings("ignore:Mean of empty slice", "ignore::PendingDeprecationWarning")
POOLED = REGIONS.output_shape((2, 5, 4, 3))
BYTES = np.random.default_rng(0).integers(48, 64, 400_000, "u1")  # as floats, finite wherever they start
LRN = {"size": 3, "axis": 1, "alpha": 0.5, "beta": 0.75, "bias": 1.0, "norm_by_size": True, "origin": 0, "dtype": None}
EPILOGUE = {"bias": [1, 2, -3], "axis": 3, "negative_slope": 0.5, "lrn": {"size": 3}, "regions": REGIONS}


def good_call(name, seed):
    """The keywords, and how to verify a result."""
    x = sample(seed, dtypes=ar.FLOATS) if name == "epilogue" else sample(seed)
    if name.startswith("reduce"):
        good = {"axis": 1, "keepdims": False, "dtype": None, "ddof": 0, "skipna": False, "where": None}
        good |= {"q": (0.25, 1), "method": "linear", "weights": [1, 2, 0.5] if seed % 2 else None}
        taken = good.keys() & inspect.signature(getattr(fastnn, name)).parameters
        return {"x": x} | {key: good[key] for key in sorted(taken)}, oracles.reduction(name)
    if name.startswith("moving"):
        good = {"size": 3, "axis": 1, "origin": 0, "min_count": 1, "dtype": None, "skipna": False}
        return {"x": x} | good | ({"ddof": 0} if name in ("moving_var", "moving_std") else {}), oracles.moving(name)
    if name.endswith(("_norm", "softmax", "norm_grad", "softmax_grad")):
        good = {"x": x, "y": x, "grad": sample(seed + 1), "scale": [1, 2, 3], "bias": None, "axis": 1, "eps": 0.5}
        good |= {"dtype": None, "skipna": False, "where": None}
        taken = good.keys() & inspect.signature(getattr(fastnn, name)).parameters
        return {key: good[key] for key in sorted(taken)}, oracles.normalisation(name)
    return {
        "lrn": lambda: ({"x": x} | LRN, oracles.lrn),
        "lrn_grad": lambda: ({"x": x, "grad": sample(seed + 1)} | LRN, oracles.lrn),
        "bias_add": lambda: (
            {"x": x, "bias": [1, 2, 3, 4, 5], "axis": 1, "scale": None, "dtype": None},
            oracles.bias_add,
        ),
        "bias_add_grad": lambda: ({"grad": x, "axis": 1, "dtype": None}, oracles.bias_add_grad),
        "epilogue": lambda: ({"x": x} | EPILOGUE, oracles.epilogue),
        "fractional_max_pool": lambda: ({"x": x, "regions": REGIONS}, oracles.pooling(name)),
        "fractional_avg_pool": lambda: ({"x": x, "regions": REGIONS, "dtype": None}, oracles.pooling(name)),
        "fractional_max_pool_grad": lambda: (
            {"grad": sample(seed + 1, POOLED), "x": x, "regions": REGIONS},
            oracles.pooling(name),
        ),
        "fractional_avg_pool_grad": lambda: ({"grad": sample(seed, POOLED), "regions": REGIONS}, oracles.pooling(name)),
    }[name]()


@pytest.mark.parametrize("name", OPERATIONS)
@given(st.data(), seeds)
def test_operations(name, data, seed):
    good, verify = good_call(name, seed)
    out = np.ones_like(getattr(fastnn, name)(**good)) if seed % 3 == 0 else None
    check(data, getattr(fastnn, name), good | {"out": out}, verify)


@given(st.data(), seeds)
def test_the_epilogues_gradient(data, seed):
    good = {"x": sample(seed, dtypes=ar.FLOATS), "grad": sample(seed + 1, POOLED), "out": None}
    check(data, fastnn.epilogue_grad, good | EPILOGUE | {"lrn": None}, oracles.epilogue)


@pytest.mark.parametrize("name", ["layer_norm_grad", "rms_norm_grad"])
@given(st.data(), seeds)
def test_the_gradients_of_norms(name, data, seed):
    good, verify = good_call(name, seed)
    check(data, getattr(fastnn, name), good | {"out": None}, verify)


@given(st.data())
def test_regular_regions(data):
    def verify(regions, shape, stride, axis, overlapping, padding):
        assert is_sound(regions)
        assert (regions.axis, regions.overlapping) == (as_tuple(integers(axis)), bool(overlapping))
        options = (np.array(integers(one), object) for one in (stride, padding))
        for one, step, before, number in np.broadcast(regions.axis, *options, range(len(regions.axis))):
            n = as_tuple(integers(shape))[one]
            assert 0 <= before < step
            assert regions.boundaries[number].tolist() == [0, *range(step - before, n - bool(overlapping), step), n]

    good = {"shape": (4, 9, 7), "stride": 2, "axis": (1, 2), "overlapping": True, "padding": (1, 0)}
    check(data, fastnn.regular_regions, good, verify)


def is_sound(regions):
    return all(b[0] == 0 and (np.diff(b) > 0).all() and 0 < b[-1] <= 2**28 for b in regions.boundaries)


@given(st.data())
def test_drawing_regions(data):
    def verify(regions, shape, ratio, axis, output_size, overlapping, **_):
        assert is_sound(regions)
        assert (regions.axis, regions.overlapping) == (as_tuple(integers(axis)), bool(overlapping))
        lengths = np.array([as_tuple(integers(shape))[one] for one in regions.axis])
        cells = [len(b) - 1 for b in regions.boundaries]
        assert [b[-1] for b in regions.boundaries] == list(lengths)
        assert all(np.ptp(np.diff(b)) <= 1 for b in regions.boundaries)
        assert (cells == (np.array(output_size) if ratio is None else lengths // np.array(ratio, "f8"))).all()

    good = {"shape": (4, 9, 7), "axis": (1, 2), "overlapping": False, "pseudo_random": False, "rng": 0}
    good |= data.draw(st.sampled_from([{"ratio": 1.5, "output_size": None}, {"ratio": None, "output_size": 3}]))
    check(data, fastnn.fractional_regions, good, verify)


@given(st.data())
def test_making_regions(data):
    def make(shape, **keywords):
        regions = fastnn.Regions(**keywords)
        return regions, regions.output_shape(shape)

    def verify(result, boundaries, axis, overlapping, shape):
        regions, pooled = result
        assert is_sound(regions)
        assert [b.tolist() for b in regions.boundaries] == [list(b) for b in boundaries]
        assert pooled[regions.axis[0]] == len(boundaries[0]) - 1
        assert pickle.loads(pickle.dumps(regions)) == regions

    check(data, make, {"boundaries": [[0, 2, 5]], "axis": -1, "overlapping": False, "shape": (3, 5)}, verify)


@given(st.lists(st.integers(-2, 7) | st.sampled_from([2**31 - 1, -(2**31)]), min_size=4, max_size=4))
def test_a_pickle_with_other_boundaries_is_checked(numbers):
    stored = pickle.dumps(fastnn.Regions([[0, 101, 102, 103]], axis=0), 0)
    for old, new in zip((0, 101, 102, 103), numbers, strict=True):
        stored = stored.replace(b"I%d\na" % old, b"I%d\n(0a" % new, 1)  # the mark and pop keep it from matching again
    if numbers[0] == 0 and numbers == sorted(set(numbers)) and numbers[-1] <= 2**28:
        assert pickle.loads(stored).boundaries[0].tolist() == numbers
    else:
        with pytest.raises(ValueError, match="must rise strictly"):
            pickle.loads(stored)


@pytest.mark.parametrize("number", range(len(hostile.VALUES)))
def test_the_thread_cap(number):
    most, n = fastnn.get_num_threads(), hostile.VALUES[number]
    try:
        fastnn.set_num_threads(n)
    except (TypeError, ValueError):
        n = None
    assert fastnn.get_num_threads() == (most if n is None else min(int(n), most))


@st.composite
def views(draw, memory, shape, dtype):
    """In any order and direction, with or without gaps, at any byte near the start."""
    order = draw(st.permutations(range(len(shape))) | st.just(range(len(shape))))
    steps = draw(st.lists(st.sampled_from([1, 1, 1, -1, 2]), min_size=len(shape), max_size=len(shape)))
    padded = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    start = draw(st.just(0) | st.integers(0, 40).map(lambda n: n * dtype.itemsize) | st.integers(0, 2000))
    block = memory[start:][: math.prod(padded) * dtype.itemsize].view(dtype).reshape(padded)
    return block[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))


@pytest.mark.parametrize("name", OPERATIONS)
@given(st.data(), st.sampled_from([(2, 5, 4, 3), (3, 6, 2, 37), (1, 4, 1, 4)]), st.sampled_from(["f4", "f2", "i2"]))
def test_out_may_overlap_the_inputs_in_any_way(name, data, shape, dtype):
    memory, dtype = BYTES.copy(), dtype if name in taking(dtype) else "f4"
    arguments, keywords = OPERATIONS[name](ar.random(shape, dtype))
    arguments = [data.draw(views(memory, a.shape, a.dtype)) if isinstance(a, np.ndarray) else a for a in arguments]
    expected = getattr(fastnn, name)(*arguments, **keywords)
    out = data.draw(views(memory, expected.shape, expected.dtype))
    ar.assert_same_bits(getattr(fastnn, name)(*arguments, **keywords, out=out), expected)
