import copy
import functools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastnn import Regions, fractional_regions


def lists(regions):
    return [boundaries.tolist() for boundaries in regions.boundaries]


@given(st.data(), st.integers(1, 3000), st.booleans(), st.integers(0, 2**32))
def test_widths_differ_by_at_most_one(data, length, pseudo_random, seed):
    cells = data.draw(st.integers(1, length))
    regions = fractional_regions((length,), output_size=cells, axis=0, pseudo_random=pseudo_random, rng=seed)
    widths = np.diff(regions.boundaries[0])
    assert (len(widths), widths.sum()) == (cells, length)
    assert widths.max() - widths.min() <= 1


@given(st.integers(2, 500), st.floats(1, 2), st.integers(0, 2**32))
def test_pseudo_random_follows_grahams_rule(length, ratio, seed):
    (boundaries,) = fractional_regions((length,), ratio, axis=0, pseudo_random=True, rng=seed).boundaries
    cells = len(boundaries) - 1
    a, q = length / cells, length // cells
    u = np.random.default_rng(seed).random() * min((q + 2) / a - 1, (length + 1 - q) / a - (cells - 1))
    np.testing.assert_array_equal(boundaries[1:-1], np.ceil(a * (np.arange(1, cells) + u)) - 1)


@pytest.mark.parametrize(("length", "ratio", "cells"), [(33, 1.1, 30), (18, 1.2, 15), (7, 1, 7), (7, 7, 1), (9, 2, 4)])
def test_ratio(length, ratio, cells):
    assert fractional_regions((2, length), ratio, axis=-1).output_shape((5, length)) == (5, cells)


def test_a_seed_may_nest_as_numpy_allows_but_not_for_ever():
    deep, endless = functools.reduce(lambda seed, _: [seed], range(100), 7), []
    endless.append(endless)
    try:
        generator = np.random.default_rng(deep)
    except TypeError:  # recent NumPy takes no nested seed
        with pytest.raises(TypeError, match="default_rng takes"):
            fractional_regions((50,), 1.5, axis=0, rng=deep)
    else:
        assert fractional_regions((50,), 1.5, axis=0, rng=deep) == fractional_regions((50,), 1.5, axis=0, rng=generator)
    with pytest.raises(ValueError, match="no end"):
        fractional_regions((50,), 1.5, axis=0, rng=endless)


def test_a_seed_gives_the_same_regions_in_every_release():
    assert lists(fractional_regions((10, 13), (1.44, 1.73), axis=(0, 1), rng=1)) == [
        [0, 1, 3, 5, 7, 8, 10],
        [0, 2, 4, 6, 8, 10, 12, 13],
    ]
    assert lists(fractional_regions((10, 13), (1.44, 1.73), axis=(0, 1), rng=1, pseudo_random=True)) == [
        [0, 2, 4, 5, 7, 9, 10],
        [0, 2, 4, 6, 8, 10, 12, 13],
    ]


def test_a_generator_gives_new_regions_and_an_error_leaves_it_alone():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="ratio"):
        fractional_regions((99, 5), (1.5, 9), axis=(0, 1), rng=rng)
    assert fractional_regions((99,), 1.5, axis=0, rng=rng) == fractional_regions((99,), 1.5, axis=0, rng=0)
    assert fractional_regions((99,), 1.5, axis=0, rng=rng) != fractional_regions((99,), 1.5, axis=0, rng=0)


def test_is_a_value():
    regions = Regions([[0, 2, 5]], axis=-1, overlapping=True)
    assert (regions.axis, regions.overlapping, regions.boundaries[0].dtype) == ((-1,), True, np.int64)
    for twin in (pickle.loads(pickle.dumps(regions)), copy.deepcopy(regions), eval(repr(regions))):
        assert twin == regions
        assert hash(twin) == hash(regions)
    assert regions != Regions([[0, 2, 5]], axis=-1)
    assert regions != Regions([[0, 2, 5]], axis=0, overlapping=True)
    assert regions != Regions([[0, 3, 5]], axis=-1, overlapping=True)


def test_is_immutable():
    given = np.array([0, 2, 5])
    regions = Regions([given], axis=0)
    given[1] = 3
    with pytest.raises(AttributeError):
        regions.axis = (1,)
    with pytest.raises(ValueError, match="WRITEABLE"):
        regions.boundaries[0].flags.writeable = True
    assert lists(regions) == [[0, 2, 5]]


@pytest.mark.parametrize(
    ("boundaries", "axis", "error"),
    [
        ([[1, 2]], 0, ValueError),
        ([[0, 2, 2]], 0, ValueError),
        ([[0]], 0, ValueError),
        ([[]], 0, ValueError),
        ([[0, 2**28 + 1]], 0, ValueError),
        ([[0, 2**70]], 0, ValueError),
        ([range(2**60)], 0, ValueError),
        ([np.array([0, 5, 3], "u1")], 0, ValueError),
        ([[0, 2.5]], 0, TypeError),
        ([0], 0, TypeError),
        (None, 0, TypeError),
        ([[0, 1]], (0, 1), ValueError),
        ([[0, 1]] * 2, (1, 1), ValueError),
        ([[0, 1]] * 4, (0, 1, 2, 3), ValueError),
    ],
)
def test_bad_boundaries(boundaries, axis, error):
    with pytest.raises(error, match=r"boundaries|axis"):
        Regions(boundaries, axis=axis)


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ({"output_size": 0}, ValueError, "output_size=0"),
        ({"output_size": 9}, ValueError, "output_size=9"),
        ({"output_size": 2.0}, TypeError, "output_size"),
        ({"ratio": 2, "output_size": 4}, ValueError, "exactly one"),
        ({}, ValueError, "exactly one"),
        ({"ratio": 0.5}, ValueError, "ratio=0.5"),
        ({"ratio": np.nan}, ValueError, "ratio=nan"),
        ({"ratio": (2, 2)}, ValueError, "ratio"),
        ({"ratio": "2"}, TypeError, "ratio"),
        ({"ratio": 2, "axis": 1}, np.exceptions.AxisError, "axis"),
        ({"ratio": 2, "shape": (2**28 + 1,)}, ValueError, "shape"),
        ({"ratio": 2, "rng": "seed"}, TypeError, "rng"),
    ],
)
def test_bad_draws(arguments, error, named):
    with pytest.raises(error, match=named):
        fractional_regions(**{"shape": (8,), "axis": 0} | arguments)
