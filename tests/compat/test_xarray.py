"""The accessor gives what xarray's own methods give, and fastnn's kernels do the work."""

import contextlib
import copy
import gc
import pickle
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
from devices import cuda, emulated
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fastnn

xarray = pytest.importorskip("xarray", "2025.11")
import pandas as pd  # noqa: E402

import fastnn.compat.xarray  # noqa: E402

DIMS = ("t", "y", "x")
NUMBERS = ["f8", "f4", "f8", "f4", ">f8", "i8", "i2", "u1", "?"]
OTHERS = ["c16", "M8[s]", "m8[s]", "U3", "O"]
WEIGHTED = ["sum", "mean", "var", "std"]
ROLLING = [*WEIGHTED, "min", "max"]
REDUCTIONS = [*ROLLING, "prod", "median", "count"]
METHODS = ["linear", "lower", "higher", "nearest", "midpoint"]
FLAGS = st.sampled_from([None, True, False])
many = settings(max_examples=4 * settings().max_examples)


@pytest.fixture(autouse=True)
def plain_xarray():
    """With bottleneck or numbagg, its dtypes and errors depend on which of them serves a call."""
    with xarray.set_options(use_bottleneck=False, use_numbagg=False), warnings.catch_warnings(action="ignore"):
        yield


@contextlib.contextmanager
def noting_kernels():
    """Gives the names of the core's functions that returned a result."""
    ran = []

    def noting(name, function):
        def noted(*arguments, **keywords):
            result = function(*arguments, **keywords)
            ran.append(name)
            return result

        return noted

    names = [name for name in fastnn.__all__ if name.startswith(("reduce_", "moving_"))]
    with mock.patch.multiple(fastnn, **{name: noting(name, getattr(fastnn, name)) for name in names}):
        yield ran


def values_of(rng, shape, dtype, gaps):
    """Few different values, so that there are ties, and sums are exact."""
    values = rng.integers(0 if dtype in ("u1", "?") else -3, 2 if dtype == "?" else 4, shape)
    values = np.asarray(values / 2 if np.dtype(dtype).kind in "fcO" else values).astype(dtype)
    if values.dtype.kind in "fcOMm":
        # Not the first, or the dtype of NumPy's quantiles would depend on the values.
        values.reshape(-1)[1:][rng.random(values.size)[1:] < gaps] = "NaT" if values.dtype.kind in "Mm" else np.nan
    return values


@st.composite
def objects(draw, dtypes=NUMBERS + OTHERS):
    """A DataArray or a Dataset, with all of DIMS and with coordinates of each kind."""
    rng, gaps = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from([0.2, 0, 0.7]))
    sizes = {dim: draw(st.sampled_from([5, 4, 3, 2, 1, 7, 6, 9, 8, 0])) for dim in DIMS}

    def variable(dims, dtype):
        values = values_of(rng, [sizes[dim] for dim in dims], dtype, gaps)
        return xarray.Variable(dims, values, {"units": dtype}, {"zlib": True})

    coords = {
        "t": ("t", pd.date_range("2000", periods=sizes["t"]), {"axis": "T"}),
        "y": ("y", np.arange(sizes["y"]), {"axis": "Y"}),
        "area": variable(("x", "y"), "f8"),
        "level": ((), 850, {"units": "hPa"}),
    }
    first = variable(draw(st.permutations(DIMS)), draw(st.sampled_from(dtypes)))
    if draw(st.booleans()):
        array = xarray.DataArray(first, coords, name=draw(st.sampled_from(["a", None, "level"])))
        array.encoding = first.encoding
        return array
    others = draw(st.lists(st.tuples(some_dims(0), st.sampled_from(dtypes)), max_size=3))
    variables = {"b": first} | {f"a{number}": variable(*one) for number, one in enumerate(others)}
    return xarray.Dataset(variables, coords, {"title": "a cube"})


def dtypes_of(obj):
    return {one.dtype.name for one in (obj.values() if isinstance(obj, xarray.Dataset) else [obj])}


def some_dims(least):
    return st.lists(st.sampled_from(DIMS), min_size=least, unique=True)


def keywords(**strategies):
    return st.fixed_dictionaries({}, optional={"keep_attrs": FLAGS, **strategies})


DIM = st.sampled_from(DIMS) | some_dims(1) | st.sampled_from([None, ..., "t", ("x", "t"), (), "unknown"])
OPTIONS = st.sampled_from([{}, {}, {"keep_attrs": False}, {"keep_attrs": True}, {"arithmetic_join": "exact"}])


def assert_same(result, expected):
    assert type(result) is type(expected)
    if isinstance(expected, dict):
        assert list(result) == list(expected)
        for dim in expected:
            assert_same(result[dim], expected[dim])
        return
    pairs = [(result, expected)]
    if isinstance(expected, xarray.Dataset):
        assert list(result) == list(expected)
        pairs = [(result[name], expected[name]) for name in expected]
    rounded_alike = []
    for ours, theirs in pairs:
        assert (ours.dims, ours.encoding) == (theirs.dims, theirs.encoding)
        assert ours.dtype.str[1:] == theirs.dtype.str[1:]  # in either byte order
        if theirs.dtype.kind in "fc":
            tolerance = 64 * np.finfo(theirs.dtype).eps
            xarray.testing.assert_allclose(ours.variable, theirs.variable, rtol=tolerance, atol=tolerance)
        rounded_alike.append(theirs.data if theirs.dtype.kind in "fc" else ours.data)
    data = dict(zip(expected, rounded_alike, strict=True)) if isinstance(expected, xarray.Dataset) else rounded_alike[0]
    xarray.testing.assert_identical(result.copy(data=data), expected)


def check(obj, call, options=None):
    """`call` takes the object, or its accessor."""
    before = obj.copy(deep=True)
    with xarray.set_options(**options or {}):
        try:
            expected = call(obj.copy(deep=True))
        except Exception as error:
            with pytest.raises(type(error)):
                call(obj.fastnn)
        else:
            assert_same(call(obj.fastnn), expected)
            xarray.testing.assert_identical(obj, before)


@many
@given(objects(), st.sampled_from(REDUCTIONS), DIM, OPTIONS, st.data())
def test_reductions(obj, name, dim, options, data):
    own = {"skipna": FLAGS} if name != "count" else {}
    own |= {"min_count": st.sampled_from([1, 3, None, 0, 30])} if name in ("sum", "prod") else {}
    own |= {"ddof": st.sampled_from([1, 0, 0.5])} if name in ("var", "std") else {}
    arguments = data.draw(keywords(keepdims=st.booleans(), **own))
    if name == "prod":
        obj = obj.isel(t=slice(2), y=slice(4))  # or NumPy's partial products leave float32's range
    check(obj, lambda x: getattr(x, name)(dim, **arguments), options)


@many
@given(objects(), st.sampled_from(["argmin", "argmax"]), DIM, keywords(skipna=FLAGS), OPTIONS)
def test_places(obj, name, dim, arguments, options):
    check(obj, lambda x: getattr(x, name)(dim, **arguments), options)


@many
@given(
    objects(),
    st.sampled_from([0.3, [0.9, 0, 0.5, 1], [0.25], 1, np.float32(0.5), 1.5]),
    DIM,
    keywords(skipna=FLAGS, method=st.sampled_from([*METHODS, "hazen", "unknown"])),
    OPTIONS,
)
def test_quantiles(obj, q, dim, arguments, options):
    check(obj, lambda x: x.quantile(q, dim, **arguments), options)


@many
@given(
    objects(),
    st.sampled_from(ROLLING),
    st.dictionaries(st.sampled_from(DIMS), st.sampled_from([3, 2, 4, 1, 12]), min_size=1, max_size=2),
    st.sampled_from([None, 1, 2, 3]),
    st.sampled_from([False, True, {"t": True}]),
    keywords(),
    OPTIONS,
)
def test_rolling(obj, name, windows, min_periods, center, arguments, options):
    assume(name not in ("var", "std") or "bool" not in dtypes_of(obj))  # where xarray fails
    check(obj, lambda x: getattr(x.rolling(windows, min_periods, center), name)(**arguments), options)


@many
@given(objects(NUMBERS), st.sampled_from(WEIGHTED), some_dims(1), DIM, keywords(skipna=FLAGS), OPTIONS, st.data())
def test_weighted(obj, name, dims, dim, arguments, options, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    values = rng.integers(data.draw(st.sampled_from([0, 1, -2])), 4, [obj.sizes[one] for one in dims])
    coords = {one: obj[one].variable for one in dims if one in obj.coords} | {"source": "a model"}
    coords |= data.draw(st.sampled_from([{}, {"level": 500}]))
    weights = xarray.DataArray(values.astype(data.draw(st.sampled_from(["f8", "f4", "i8", "?"]))), coords, dims)
    labelled = data.draw(st.sampled_from([slice(None), slice(None, None, -1), slice(1, None)]))
    weights = weights.isel(t=labelled, y=labelled, missing_dims="ignore")
    assume(weights.dtype != bool or not dtypes_of(obj) & {"bool", "uint8"})  # where xarray's sums overflow
    check(obj, lambda x: getattr(x.weighted(weights), name)(dim, **arguments), options)


def cube(dtype="f4"):
    values = values_of(np.random.default_rng(0), (12, 5, 6), dtype, 0.1)
    return xarray.DataArray(values, {"t": np.arange(12), "y": np.arange(5)}, DIMS, "a", {"units": "K"})


def weights_of(x):
    """Of the same kind of array as the cube, in another order, and for fewer of its rows."""
    return xarray.DataArray(x, {"y": [3, 0, 1, 4]}, "y")


WEIGHTS = np.array([0.5, 2, 0, 1])
CALLS = {f"reduce_{name}": lambda x, _, name=name: getattr(x, name)("t") for name in [*REDUCTIONS, "argmin"]}
CALLS |= {
    f"moving_{name}": lambda x, _, name=name: getattr(x.rolling(t=4, center=True, min_periods=2), name)()
    for name in ROLLING
}
CALLS |= {
    f"reduce_{name}, weighted": lambda x, w, name=name: getattr(x.weighted(weights_of(w)), name)(("y", "x"))
    for name in WEIGHTED
}
CALLS |= {
    "reduce_argmax": lambda x, _: x.argmax("t"),
    "reduce_quantile": lambda x, _: x.quantile([0.1, 0.9], ("t", "x")),
    "reduce_quantile, scalar": lambda x, _: x.quantile(0.3),
    "reduce_mean, of all": lambda x, _: x.mean(),
    "reduce_sum, with min_count": lambda x, _: x.sum("t", min_count=11),
    "moving_std, in a box": lambda x, _: x.rolling(t=3, x=20, min_periods=2).std(ddof=1),
}


@pytest.mark.parametrize("dtype", ["f4", "u1"])
@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_runs_for_each_variable(name, dtype):
    array = cube(dtype)
    for obj, variables in (array, 1), (xarray.Dataset({"a": array, "b": array.astype("f8")}), 2):
        with noting_kernels() as ran:
            result = CALLS[name](obj.fastnn, WEIGHTS)
        assert ran.count(name.partition(",")[0]) == variables
        assert_same(result, CALLS[name](obj, WEIGHTS))


@pytest.mark.parametrize("name", [name for name in CALLS if "weighted" not in name and "box" not in name])
def test_unusual_labels_and_variables(name):
    pytest.importorskip("cftime")
    days = xarray.date_range("2001", periods=12, calendar="noleap", use_cftime=True)
    stacked = cube().rename(x="z").stack(x=("y", "z"))
    calendar = xarray.Dataset({"a": cube(), "day": ("t", days.values), "kind": ("y", pd.Categorical(list("ababa")))})
    for obj in stacked, calendar, xarray.DataArray(cube().data, dims=("t", 7, "x")), cube().t:
        check(obj, lambda x: CALLS[name](x, None))


def test_the_windows_of_an_index_are_no_index():
    result = cube().t.fastnn.rolling(t=2).mean()
    result[0] = 7
    assert result[:2].data.tolist() == [7, 0.5]


def test_dates_and_strings_leave_the_other_variables_to_the_kernels():
    mixed = xarray.Dataset({"when": cube("M8[s]"), "a": cube(), "what": cube("U3"), "fixed": cube()[0].drop_vars("t")})
    dated = mixed.drop_vars("what")
    for obj, name in (mixed, "reduce_mean"), (mixed, "reduce_max"), (dated, "reduce_quantile"), (dated, "moving_max"):
        with noting_kernels() as ran:
            result = CALLS[name](obj.fastnn, None)
        assert set(ran) == {name}
        assert_same(result, CALLS[name](obj, None))


@pytest.mark.parametrize("name", CALLS)
def test_dask_stays_lazy(name):
    dask = pytest.importorskip("dask")
    array = cube().assign_coords(depth=cube()[0].variable)
    for eager in array, array.to_dataset():
        obj = eager.chunk(t=5, y=2)
        with dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed")), noting_kernels() as ran:
            result = CALLS[name](obj.fastnn, WEIGHTS)
        assert name.partition(",")[0] in ran
        assert dask.is_dask_collection(result)
        assert_same(result.compute(scheduler="sync"), CALLS[name](eager, WEIGHTS))


def test_lazy_weights_and_places_raise_when_computed():
    dask = pytest.importorskip("dask")
    lazy, weights = cube().chunk(t=5), weights_of(WEIGHTS).chunk(y=2)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed")):
        results = [getattr(lazy.fastnn.weighted(weights), name)("y") for name in WEIGHTED]
        places = lazy.fastnn.argmax(["x", "t"])
        of_nan_weights = lazy.fastnn.weighted(weights.where(weights > 0)).mean("y")
        of_nothing = lazy.where(lazy.y > 0).fastnn.argmin("t")
    for name, result in zip(WEIGHTED, results, strict=True):
        assert_same(result.compute(), getattr(cube().weighted(weights_of(WEIGHTS)), name)("y"))
    assert_same({dim: one.compute() for dim, one in places.items()}, cube().argmax(["x", "t"]))
    with pytest.raises(ValueError, match="missing values"):
        of_nan_weights.compute()
    with pytest.raises(ValueError, match="All-NaN slice"):
        of_nothing.compute()


@pytest.mark.parametrize("name", ["reduce_std", "moving_mean", "reduce_quantile", "reduce_mean, weighted"])
def test_a_file_is_read_when_it_is_needed(name, tmp_path):
    pytest.importorskip("netCDF4")
    packed = {"a": {"dtype": "i2", "scale_factor": np.float32(0.5), "_FillValue": -99}}
    cube().to_netcdf(tmp_path / "cube.nc", encoding=packed)
    with xarray.open_dataset(tmp_path / "cube.nc", cache=False) as opened, noting_kernels() as ran:
        for obj in opened, opened.a:
            assert_same(CALLS[name](obj.fastnn, WEIGHTS), CALLS[name](obj, WEIGHTS))
    assert ran == [name.partition(",")[0]] * 2


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("open_device", [emulated, cuda])
def test_gpu_data_stays_there(open_device, name):
    array = cube()
    with open_device() as device, noting_kernels() as ran:
        result = CALLS[name](array.copy(data=device.put(array.data)).fastnn, device.put(WEIGHTS))
        on_host = result.copy(data=device.get(result.data))  # which fails for any other array
    assert name.partition(",")[0] in ran
    assert_same(on_host, CALLS[name](array, WEIGHTS))


def test_places_along_several_dimensions_on_cuda():
    array = cube()
    with cuda() as device:
        places = array.copy(data=device.put(array.data)).fastnn.argmax(["x", "t"])
        on_host = {dim: one.copy(data=device.get(one.data)) for dim, one in places.items()}
    assert_same(on_host, array.argmax(["x", "t"]))


def test_other_arrays_are_left_to_xarray():
    metres = cube().copy(data=pytest.importorskip("pint").Quantity(cube().data, "m"))
    assert str(metres.fastnn.var("t").data.units) == "meter ** 2"
    sparse = pytest.importorskip("sparse")
    assert isinstance(cube().copy(data=sparse.COO(cube().data)).fastnn.count("t").data, sparse.COO)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.mean("t", dtype="f8"),
        lambda x: x.sum(axis=(0, -1)),
        lambda x: x.argmin(axis=1),
        lambda x: x.argmax(),
        lambda x: x.mean("t", min_count=2),
        lambda x: x.mean("t", True),
        lambda x: x.std("t", ddof=-1),
        lambda x: x.quantile(0.3, "t", interpolation="lower"),
        lambda x: x.quantile([[0.3]], "t"),
        lambda x: x.rolling(t=3).median(),
        lambda x: x.rolling(t=3).construct("window"),
        lambda x: x.rolling(t=3).var(skipna=False),
        lambda x: x.rolling(t=3).mean(False),
        lambda x: x.rolling(t=0),
        lambda x: x.rolling(z=3),
        lambda x: list(x.rolling(t=3))[len(x.rolling(t=3)) - 1][1],
        lambda x: copy.copy(x.rolling(t=3)).max(),
        lambda x: x.weighted(weights_of(WEIGHTS)).sum_of_weights("y"),
        lambda x: x.weighted(xarray.DataArray([1.0, 2], dims="member")).mean(),
        lambda x: x.weighted(weights_of([1, np.nan, 1, 1])),
        lambda x: x.weighted(weights_of(WEIGHTS).assign_coords(y=[7, 8, 9, 10])).mean("y"),
        lambda x: x.weighted(WEIGHTS),
    ],
)
def test_the_rarer_calls_and_the_errors_are_xarrays(call):
    check(cube(), call)


def series(*values, dtype="f8"):
    return xarray.DataArray(np.array(values, dtype), dims="t")


def test_where_xarray_is_wrong():
    def equal(result, *values):
        np.testing.assert_allclose(result, values if result.ndim else values[0], rtol=1e-7)

    equal(series(np.inf, 1, 2, 3).fastnn.rolling(t=2).sum(), np.nan, np.inf, 3, 5)
    equal(series(3e9, 1, 2, 4, 4, 4).fastnn.rolling(t=3).var(ddof=1)[3:], 7 / 3, 4 / 3, 0)
    equal(series(1, 0, 0, dtype="?").fastnn.rolling(t=2).std(), np.nan, 0.5, 0)
    equal(series(2, 7, np.inf).fastnn.quantile([0.25, 0.5, 0.75]), 4.5, 7, np.inf)
    equal(series(np.nan, np.inf).fastnn.argmin("t"), 1)
    equal(series(1, 2, dtype="i4").fastnn.var(ddof=2), np.nan)
    equal(series(1, 1, 0, dtype="?").fastnn.weighted(series(1, 1, 1, dtype="?")).mean(), 2 / 3)
    equal(series(200, 100, dtype="u1").fastnn.weighted(series(1, 1, dtype="?")).mean(), 150)
    equal(series(np.inf, 4).fastnn.weighted(series(0, 1)).mean(), 4)
    equal(xarray.DataArray(np.full((100_000, 2), 0.1, "f4"), dims=("t", "x")).fastnn.mean("t"), 0.1, 0.1)
    assert cube().where(cube().y > 0).fastnn.quantile(0.3, "t").dtype == "f8"


def test_the_accessor_leaves_nothing_in_its_object():
    array = cube()
    pickled, values = pickle.dumps(array), weakref.ref(array.data)
    gc.disable()
    try:
        array.fastnn.mean("t")
        assert pickle.dumps(array) == pickled
        del array
        assert values() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("method", ["linear", "lower"])
def test_a_generator_of_dimensions_is_not_used_up(method):
    table = xarray.DataArray(np.arange(6).reshape(3, 2), dims=("time", "place"))
    assert table.fastnn.quantile(0.5, iter(["time"]), method=method).data.tolist() == [2, 3]


def test_a_quantile_keeps_the_encoding_of_a_dataset():
    dataset = xarray.Dataset({"depth": (("time", "place"), np.ones((3, 2)))})
    dataset.encoding["unlimited_dims"] = {"time"}
    assert dataset.fastnn.quantile(0.5, "place").encoding == dataset.quantile(0.5, "place").encoding != {}


def test_a_subclass_keeps_its_type():
    class Own(xarray.DataArray):
        __slots__ = ()

    series = Own([1.0, 2, 4], dims="time")
    results = series.fastnn.mean(), series.fastnn.quantile(0.5), series.fastnn.weighted(series).mean()
    assert set(map(type, results)) == {Own}


def test_windows_show_as_xarrays_own():
    series = xarray.DataArray([1.0, 2, 4], dims="time")
    assert repr(series.fastnn.rolling(time=2)) == repr(series.rolling(time=2))
    assert "median" in dir(series.fastnn.rolling(time=2))
