"""Arguments that no function expects, and a check that each call still gives the right answer or a documented error."""

import copy
import dataclasses
import decimal
import fractions
import operator
import os
import pickle
import random
import traceback

import arrays as ar
import numpy as np
from hypothesis import strategies as st

import fastnn
from fastnn._core.arguments import shown

CALLS = 20
seeds = st.integers(0, 2**32)
REGIONS = fastnn.Regions([[0, 2, 3, 5]], axis=1, overlapping=True)
ENDLESS = range(10**18)


class Lying(fastnn.Regions):
    boundaries = (np.array([0, 10**9]),)
    axis = (7,)


def tampered(**fields):
    regions = copy.copy(REGIONS)
    object.__setattr__(regions, "_cells", dataclasses.replace(REGIONS._cells, **fields))
    return regions


def circular():
    values = [1]
    values.append(values)
    return values


def as_bytes(*boundaries):
    return (np.array(boundaries, "i8").tobytes(),)


INTEGERS = [0, 1, -1, 2, 3, -3, 7, 64, 65, 2**31, -(2**31), 2**32 + 1, 2**63 - 1, 2**63, -(2**63) - 1, 2**64, 10**30]
INTEGERS += [10**5000, -(10**5000), np.int8(1), np.int8(127), np.uint64(2**64 - 1), np.array(1), True, False, np.True_]
REALS = [0.0, -0.0, 0.5, 1.0, 1.5, -2.5, 1e-320, 1e308, np.nan, np.inf, -np.inf, np.float16(2), np.array(1.5), 1j]
REALS += [fractions.Fraction(3, 2), decimal.Decimal(1), ar.bfloat16.type(1.5)]
SEQUENCES = [(), (0,), (0, 0), (0, 1), (1, -1), [2, 3], (2**63,), (10**5000, 1), (1.0,), (np.nan, 1.5), [None], [[1]]]
SEQUENCES += [
    [[1], [1, 2]],
    circular(),
    range(2),
    ENDLESS,
    (1,) * 70,
    [0, 2, 5],
    [[0, 5]],
    [[0, 2**28 + 1]],
    [[0, 9, 5]],
]
OTHERS = [
    None,
    "",
    "1",
    "f2",
    "NCHW",
    b"\0",
    {},
    {1},
    {"a": 1},
    ...,
    slice(2),
    object(),
    len,
    np.float32,
    np.int8,
    complex,
]
MANY_AXES = (1,) * (ar.HIGHEST_RANK // 2)  # the oracle of moving windows doubles them
ARRAYS = [np.ones(shape, "f4") for shape in [(5,), (0,), (2, 0, 3), (2, 5), MANY_AXES, (2, 3, 4, 3), (2, 5, 4, 3)]]
ARRAYS += [np.ones((2, 5, 4, 3), dtype) for dtype in ["?", "u8", "i1", "c8", "g", "O", "U1", "m8[s]", "f4,f4", ">f8"]]
ARRAYS += [np.ma.ones((2, 5, 4, 3), "f4"), np.ones((2, 5)).view(np.matrix), np.array([1, 2]), np.array([[0, 1, 5]])]
FORGED = [
    object.__new__(fastnn.Regions),
    Lying([[0, 2, 5]], axis=1),
    pickle.loads(pickle.dumps(REGIONS)),
    fastnn.Regions([[0, 5]], axis=10**30),
    fastnn.Regions([[0, 5], [0, 5]], axis=(1, -3)),
    *(tampered(boundaries=as_bytes(*wrong)) for wrong in [(0, 10**9, 3, 5), (-9, 2, 3, 5), (0, 2, 2, 5), (5,), ()]),
    tampered(boundaries=(b"", b"")),
    tampered(overlapping=10**6),
    tampered(axis=(0, 1, 2, 3), boundaries=as_bytes(0, 2) + as_bytes(0, 5) + as_bytes(0, 4) + as_bytes(0, 3)),
]
VALUES = INTEGERS + REALS + SEQUENCES + OTHERS + ARRAYS + FORGED


def integers(value):
    """What a function that accepts this as integers must have understood."""
    if isinstance(value, tuple | list | range) or np.ndim(value):
        return tuple(map(operator.index, value))
    return operator.index(value)


def values(array):
    return np.asarray(memoryview(array) if isinstance(array, bytes) else array)


def assert_close(result, expected, magnitude=None, exponent=1):
    """`magnitude` is that of the terms. The accuracy tests have the tight bounds; this is to notice a wrong answer."""
    result = np.asarray(result)
    if result.dtype.kind in "biu":
        return np.testing.assert_array_equal(result, np.asarray(expected).astype(result.dtype), strict=True)
    assert result.shape == np.shape(expected)
    defined = ~np.isnan(expected) | np.isnan(result)  # the oracle has inf - inf where a parameter is huge
    relative = np.expm1(16 * exponent * np.longdouble(ar.eps(result.dtype)))  # a power raises its base's error too
    bound = np.nan_to_num(relative * abs(expected if magnitude is None else magnitude), posinf=np.inf)
    ar.assert_within(result[defined], np.asarray(expected)[defined], np.asarray(bound)[defined])


def check(data, function, good, verify, more_values=()):
    """Calls function with up to three of the good keywords replaced, and then verify(result, **keywords).

    A draw takes longer than a call, so each example has several calls, made from one number each.
    """
    pool = [*VALUES, *more_values]
    for seed in data.draw(st.lists(seeds, min_size=CALLS, max_size=CALLS, unique=True)):
        rng = random.Random(seed)
        swaps = {rng.choice(list(good)): rng.randrange(len(pool)) for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3]))}
        try:
            check_call(function, good | {name: pool[number] for name, number in swaps.items()}, verify, bool(swaps))
        except Exception as error:
            error.add_note(f"replaced: { ({name: shown(pool[number]) for name, number in swaps.items()}) }")
            raise


def is_deliberate(error):
    """Whether a `raise` in the package made it. Any slip in the code can end in a TypeError or a ValueError too."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if frame.filename.endswith(".pyx"):  # whose source is not installed
        return frame.name.endswith((".check_out", ".checked_tuple")) and str(error).startswith("out ")
    if f"{os.sep}onnxruntime{os.sep}" in frame.filename:  # whose checks a session inherits
        return True
    return frame.filename.startswith(fastnn.__path__[0]) and frame.line.startswith("raise ")


def check_call(function, keywords, verify, may_refuse):
    if isinstance(keywords.get("out"), np.ndarray):
        keywords["out"] = keywords["out"].copy()
    before = {name: value.tobytes() for name, value in keywords.items() if isinstance(value, np.ndarray)}
    try:
        result = function(**keywords)
    except (TypeError, ValueError, MemoryError) as error:
        assert may_refuse
        assert isinstance(error, MemoryError) or is_deliberate(error), "an error that no check of fastnn's raised"
        assert not isinstance(error, MemoryError) or any(value is ENDLESS for value in keywords.values())
        assert "integer string conversion" not in str(error)
    else:
        out = keywords.pop("out", None)
        assert out is None or result is out
        before.pop("out", None)
        verify(result, **keywords)
    for name, contents in before.items():
        assert keywords[name].tobytes() == contents, f"{name} was written to"


def sample(seed, shape=(2, 5, 4, 3), dtypes=(*ar.FLOATS, "i2")):
    """Small positive values, so that no sum cancels, in some dtype and layout."""
    rng = np.random.default_rng(seed)
    array = rng.integers(1, 5, shape).astype(dtypes[seed % len(dtypes)])
    return ar.laid_out(array, ar.LAYOUTS[seed // 8 % len(ar.LAYOUTS)], seed)
