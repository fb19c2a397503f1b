"""Arrays that mean more than their numbers: honoured, or refused with advice that gives the right number."""

import collections
import re

import numpy as np
import pytest
from arrays import assert_same, random
from interpreters import needs, needs_plain_malloc, output
from operations import OPERATIONS, PAIRS, REDUCTIONS, bind
from test_views import peak_bytes

import fastnn
from fastnn._core.arguments import as_tuple
from fastnn.compat import _same_dtype

NAN = np.nan
pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")


def advice_of(call, **names):
    """What the call's TypeError says to pass instead."""
    with pytest.raises(TypeError) as refusal:
        call()
    advice, _, preparation = str(refusal.value).rpartition("pass ")[2].partition(", after ")
    names["np"] = np
    exec(preparation, names)
    return eval(re.split(", with one unit| if the numbers", advice)[0], names)


def with_gaps(shape=(5, 6, 7), dtype="f8"):
    mask = random(shape, bool, 1)
    mask[:, 2], mask[1, :, 3] = True, True
    return np.ma.array(np.where(mask, 99, random(shape) * 3).astype(dtype), mask=mask)


def assert_same_masked(result, values, is_left):
    assert result is np.ma.masked or result.dtype == values.dtype
    np.testing.assert_array_equal(np.ma.getmaskarray(result), ~is_left, strict=True)
    np.testing.assert_allclose(np.ma.getdata(result)[is_left], np.asarray(values)[is_left], rtol=1e-13)


@pytest.fixture
def variable(tmp_path):
    """Makes variables of a netCDF file."""
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "gaps.nc", "w") as file:

        def make(dtype="f4"):
            made = file.createVariable(dtype, dtype, [file.createDimension(f"t{dtype}", 4)], fill_value=-999)
            made[:] = np.ma.masked_less([2, 4, -1, 6], 0)
            return made

        yield make


@pytest.fixture(params=["in memory", "on Dask"])
def place(request):
    if request.param == "in memory":
        return lambda x: x
    return lambda x: pytest.importorskip("dask.array").from_array(x, 2 if x.size else -1)


def computed(results):
    return [one.compute(scheduler="sync") if hasattr(one, "compute") else one for one in as_tuple(results)]


@pytest.mark.parametrize("name", [name for name in REDUCTIONS if hasattr(np.ma, name[7:])])
@pytest.mark.parametrize("dtype", ["f8", "i2"])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_reduction_is_numpy_mas(place, name, dtype, axis):
    x = with_gaps(dtype=dtype)
    (result,) = computed(getattr(fastnn, name)(place(x), axis))
    assert isinstance(result, np.generic if axis is None else np.ma.MaskedArray)
    assert_same_masked(result, np.ma.getdata(getattr(np.ma, name[7:])(x, axis)), np.asarray(x.count(axis) > 0))


@pytest.mark.parametrize("name", ["reduce_sum", "reduce_euclidean_norm", "reduce_logsumexp", "reduce_argmax", *PAIRS])
@pytest.mark.parametrize("skipna", [False, True])
@pytest.mark.parametrize("where", [None, random((6, 1), bool, 3)])
@pytest.mark.parametrize("mask", [with_gaps().mask, np.ma.nomask])
def test_a_mask_joins_where_and_skipna(place, name, skipna, where, mask):
    x = np.where(random((5, 6, 7)) > 0, NAN, random((5, 6, 7), "f8", 2))
    keep = np.ones(x.shape, bool) & ~mask & (True if where is None else where) & ~(skipna & np.isnan(x))
    results = getattr(fastnn, name)(place(np.ma.array(x, mask=mask)), 0, keepdims=True, skipna=skipna, where=where)
    expected = as_tuple(getattr(fastnn, name)(x, 0, keepdims=True, where=keep))
    for result, values in zip(computed(results), expected, strict=True):
        assert_same_masked(result, values, keep.any(0, keepdims=True))


def test_nothing_left_is_masked(place):
    assert computed(fastnn.reduce_mean(place(np.ma.masked_all(5))))[0] is np.ma.masked
    assert computed(fastnn.reduce_sum(place(np.ma.ones((0, 2))), 0))[0].tolist() == [None, None]


def test_out_gets_the_mask_if_it_can_hold_one():
    x, out, plain = with_gaps(), (np.ma.zeros((6, 7)), np.ma.masked_all((6, 7)).harden_mask()), np.zeros((6, 7))
    assert fastnn.reduce_moments(x, 0, out=out)[1] is out[1]
    for result, expected in zip(out, (x.mean(0), x.var(0)), strict=True):
        assert_same_masked(result, expected.data, ~expected.mask)
    assert fastnn.reduce_mean(x, 0, out=plain) is plain
    np.testing.assert_allclose(plain, x.mean(0).filled(NAN))


@needs_plain_malloc
@pytest.mark.parametrize("options", [{}, {"skipna": True, "where": np.ones(2000, bool)}])
def test_a_mask_is_copied_once(options):
    x = np.ma.array(np.ones((8000, 2000), "f4"), mask=False)
    assert peak_bytes(lambda: fastnn.reduce_mean(x, 0, **options)) < 1.5 * x.size  # with the kernel's scratch


def test_a_netcdf_variable(variable):
    x = variable()
    assert fastnn.reduce_mean(x) == 4
    assert fastnn.reduce_sum([x, x], 0).tolist() == [4, 8, None, 12]
    assert fastnn.reduce_mean(pytest.importorskip("dask.array").from_array(x, 2)).compute() == 4


@pytest.mark.parametrize("dtype", ["f4", "i2"])
@pytest.mark.parametrize("read", [lambda x: x, lambda x: x[:]])
def test_other_operations_say_how_to_fill_the_gaps(variable, dtype, read):
    x = read(variable(dtype))
    with pytest.raises(TypeError, match=re.escape("x.filled(np.nan)")):
        fastnn.bias_add(x, [1] * 4, axis=0)
    filled = advice_of(lambda: fastnn.bias_add(x, [1] * 4, axis=0), x=x)
    np.testing.assert_array_equal(fastnn.bias_add(filled, [1] * 4, axis=0), [3, 5, NAN, 7])


@pytest.mark.parametrize("name", [name for name in OPERATIONS if not name.startswith("reduce_")])
def test_no_other_operation_takes_a_mask(place, name):
    x = random((3, 11, 4, 9))
    with pytest.raises(TypeError, match="masked"):
        bind(name, place(np.ma.array(x)))()
    if sum(isinstance(one, np.ndarray) for one in OPERATIONS[name](x)[0]) > 1:
        with pytest.raises(TypeError, match="masked"):
            bind(name, x, lambda other: place(np.ma.array(other)))()


def test_a_masked_where_says_how_to_fill_it(place):
    where = place(np.ma.array([True, True, False], mask=[0, 1, 0]))
    da = pytest.importorskip("dask.array")
    filled = advice_of(lambda: fastnn.reduce_sum([1, 2, 4], where=where), where=where, da=da)
    assert computed(fastnn.reduce_sum([1, 2, 4], where=filled)) == [1]


def test_masked_chunks_say_how_to_fill_them():
    da = pytest.importorskip("dask.array")
    x = da.ma.masked_less(da.from_array([2, -9, 4], 2), 0)
    filled = advice_of(lambda: fastnn.bias_add(x, [1] * 3, axis=0), x=x, da=da)
    np.testing.assert_array_equal(fastnn.bias_add(filled, [1] * 3, axis=0), [3, NAN, 5])


def test_a_mask_that_dask_does_not_declare():
    x = pytest.importorskip("dask.array").from_array(np.array([2.0, 4, -999, 6, 8, 10]), 2)
    x = x.map_blocks(lambda chunk: np.ma.masked_less(chunk, 0) if chunk.min() < 0 else chunk, meta=np.empty(0))
    assert (fastnn.reduce_mean(x).compute(), fastnn.reduce_min(x).compute()) == (6, 2)
    with pytest.raises(TypeError, match="masked"):
        fastnn.lrn(x, 3, axis=0).compute()


@pytest.mark.parametrize("sequence", [list, tuple, collections.deque])
def test_masks_in_a_list(sequence):
    row = np.ma.array([2, 900], mask=[0, 1])
    assert fastnn.reduce_mean(sequence([2, 4, np.ma.masked, 6])) == 4
    assert int(fastnn.reduce_max(sequence([2**53 + 1, np.ma.masked]))) == 2**53 + 1
    assert fastnn.reduce_sum([sequence([row, [5, 7]])], 1).tolist() == [[7, 7]]
    with pytest.raises(TypeError, match=re.escape("bias[1].filled(np.nan)")):
        fastnn.bias_add([1.0, 2], sequence([1, np.ma.masked]), axis=0)


@pytest.mark.parametrize("start", [[], [[]], [1.0]])
def test_a_list_that_holds_itself(start):
    values = list(start)
    values += [values, values]
    with pytest.raises(ValueError, match="nested"):
        fastnn.reduce_sum(values)


def test_astropys_masked():
    x = pytest.importorskip("astropy.utils.masked").Masked(np.array([2.0, 4, 900]), mask=[0, 0, 1])
    assert fastnn.reduce_mean(advice_of(lambda: fastnn.reduce_mean(x), x=x)) == 3


@pytest.fixture(params=["astropy.units", "pint"])
def units(request):
    """Kilometres and metres."""
    module = pytest.importorskip(request.param)
    module = module.get_application_registry() if request.param == "pint" else module
    return module.km, module.m


def test_units_say_how_to_take_them_off(units):
    km, m = units
    x, bias = np.array([1.0, 2]) * km, np.array([500.0, 500]) * m
    with pytest.raises(TypeError, match="Quantity"):
        fastnn.bias_add(x, bias, axis=0)
    x = advice_of(lambda: fastnn.bias_add(x, bias, axis=0), x=x, unit=km)
    bias = advice_of(lambda: fastnn.bias_add(x, bias, axis=0), bias=bias, unit=km)
    assert fastnn.bias_add(x, bias, axis=0).tolist() == [1.5, 2.5]


def test_units_anywhere_else(units):
    km, m = units
    lengths = np.array([1.0, 2]) * km
    for x in [1.0 * km, 500.0 * m], [[lengths]], pytest.importorskip("xarray").DataArray(lengths):
        with pytest.raises(TypeError, match="Quantity"):
            fastnn.reduce_sum(x)
    with pytest.raises(TypeError, match="Quantity"):
        fastnn.bias_add([1.0, 2], [1, 1], axis=0, out=lengths)


def test_units_under_a_mask():
    units = pytest.importorskip("astropy.units")
    x = np.ma.array([1, 900] * units.km, mask=[0, 1])
    assert fastnn.reduce_sum(advice_of(lambda: fastnn.reduce_sum(x), x=x, unit=units.m)) == 1000


@pytest.mark.parametrize("kind", ["sparse.COO", "scipy.sparse.csr_array"])
def test_sparse_arrays_say_how_to_make_them_dense(place, kind):
    module, _, name = kind.rpartition(".")
    x = place(getattr(pytest.importorskip(module), name)(np.eye(4)))
    dense = advice_of(lambda: fastnn.reduce_sum(x, 0), x=x)
    assert computed(fastnn.reduce_sum(dense, 0))[0].tolist() == [1] * 4


def test_any_type_that_takes_numpys_functions_over():
    class Logarithms:
        def __array__(self, dtype=None, copy=None):
            return np.array([1.0, 2])

        def __array_function__(self, *_):
            return NotImplemented

    with pytest.raises(TypeError, match="Logarithms"):
        fastnn.reduce_sum(Logarithms())
    assert fastnn.reduce_sum(advice_of(lambda: fastnn.reduce_sum(Logarithms()), x=Logarithms())) == 3


def test_labels_say_how_to_line_them_up():
    xarray = pytest.importorskip("xarray")
    a = xarray.DataArray([[1.0, 2], [30, 40]], {"t": [0, 1], "x": [5, 6]})
    where = xarray.DataArray([False, True], {"t": [7, 0]})
    where = advice_of(lambda: a.reduce(fastnn.reduce_mean, "t", where=where), where=where, a=a)
    assert a.reduce(fastnn.reduce_mean, "t", where=where).data.tolist() == [1, 2]
    bias = xarray.DataArray([200.0, 100], {"x": [6, 5]})
    bias = advice_of(lambda: fastnn.bias_add(a, bias, axis=1), bias=bias, a=a)
    assert fastnn.bias_add(a, bias, axis=1).tolist() == [[101, 202], [130, 240]]
    with pytest.raises(TypeError, match=r"fastnn\.compat\.xarray, as in a\.fastnn\.weighted"):
        fastnn.reduce_mean(a, weights=a)


@pytest.mark.parametrize(
    ("columns", "means"),
    [
        ({"Int64": [1, 2, 6], "UInt8": [3, 4, 8]}, [3, 5]),
        ({"Int64": [1, None, 5], "Float32": [None, 4, 8]}, [3, 6]),
        ({"float64": [1, 2, NAN], "bool": [True, False, True]}, [1.5, 2 / 3]),
        ({"boolean": [True, None, False], "category": [7, None, 9], "Sparse[float]": [NAN, 1, 2]}, [0.5, 8, 1.5]),
    ],
)
def test_a_table_gives_its_column_means(columns, means):
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({dtype: pandas.Series(values, dtype=dtype) for dtype, values in columns.items()})
    assert fastnn.reduce_mean(table, 0, skipna=True).tolist() == means


@pytest.mark.parametrize("large", [2**53 + 1, -(2**53) - 1, 2**63 - 1])
def test_an_integer_of_a_table_is_never_rounded(large):
    pandas = pytest.importorskip("pandas")
    column = pandas.Series([large, None, 4], dtype="Int64")
    mixed = pandas.DataFrame({"a": [large, 4], "b": [0.5, 1]})
    for x in column, column.array, column.astype("category"), column.to_frame(), mixed, [column]:
        with pytest.raises(TypeError, match=re.escape(".dropna()")):
            fastnn.reduce_minmax(x, skipna=True)
    assert list(map(int, fastnn.reduce_minmax(column.dropna()))) == sorted([large, 4])
    assert fastnn.reduce_max(pandas.Series([2**60, None], dtype="Int64"), skipna=True) == 2**60


def test_nor_is_one_of_an_arrow_table():
    arrow = pytest.importorskip("pyarrow")
    x = arrow.array([2**53 + 1, None, 4])
    assert int(fastnn.reduce_max(advice_of(lambda: fastnn.reduce_max(x, skipna=True), x=x))) == 2**53 + 1
    with pytest.raises(TypeError, match="round"):
        fastnn.reduce_max(arrow.table({"a": [0.5] * 3, "b": x}), skipna=True)
    exact = arrow.table({"a": [1e300, None], "b": [1, 2**60]})
    assert fastnn.reduce_max(exact, 0, skipna=True).tolist() == [1e300, 2**60]


def test_an_arrow_null_is_never_a_value():
    arrow = pytest.importorskip("pyarrow")
    x = arrow.chunked_array([arrow.array([2, None, 4]).dictionary_encode()])
    if not np.isnan(np.asarray(x)).any():  # as Arrow has it
        x = advice_of(lambda: fastnn.reduce_mean(x, skipna=True), x=x)
    assert fastnn.reduce_mean(x, skipna=True) == 3


def test_the_labels_of_tables_say_how_to_line_them_up():
    x = pytest.importorskip("pandas").DataFrame({"a": [1.0, 3], "b": [100.0, 300]})
    assert fastnn.bias_add(x, -x.mean(), axis=1).tolist() == [[-1, -100], [1, 100]]
    bias = -x.mean()[["b", "a"]]
    bias = advice_of(lambda: fastnn.bias_add(x, bias, axis=1), x=x, bias=bias)
    assert fastnn.bias_add(x, bias, axis=1).tolist() == [[-1, -100], [1, 100]]
    for where in x["a"] > 2, x.isin([3, 300])[::-1]:
        aligned = advice_of(lambda where=where: fastnn.reduce_mean(x, 0, where=where), x=x, where=where)
        assert fastnn.reduce_mean(x, 0, where=aligned).tolist() == [3, 300]


def test_a_unit_that_is_only_noted():
    frame = pytest.importorskip("astropy.nddata").CCDData
    x, bias = frame(np.array([1.0, 2]), unit="km"), frame(np.array([500.0, 500]), unit="m")
    assert fastnn.bias_add(x, x, axis=0).tolist() == [2, 4]
    bias = advice_of(lambda: fastnn.bias_add(x, bias, axis=0), x=x, bias=bias)
    assert fastnn.bias_add(x, bias, axis=0).tolist() == [1.5, 2.5]


def test_units_in_a_wrapper_say_how_to_take_them_off():
    units = pytest.importorskip("pint").get_application_registry()
    metres, da = np.array([500, 1000]) * units.m, pytest.importorskip("dask.array")
    for x in pytest.importorskip("xarray").DataArray(metres), da.from_array(metres, 1, asarray=False):
        numbers = advice_of(lambda x=x: fastnn.reduce_sum(x), x=x, unit=units.km)
        assert computed(fastnn.reduce_sum(numbers)) == [1.5]


def test_a_chunk_is_read_like_any_operand(variable):
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    for chunk in variable(), [2, 4, 0, 6], pytest.importorskip("pandas").Series([2, 4, None, 6], dtype="Int64"):
        lazy = da.from_delayed(dask.delayed(lambda chunk=chunk: chunk, pure=False)(), (4,), "f4")
        assert computed(fastnn.reduce_sum(lazy, skipna=True)) == [12]


def test_a_packed_netcdf_variable_on_dask(variable):
    packed = variable("i2")
    packed.scale_factor = 0.25
    x = pytest.importorskip("dask.array").from_array(packed, 2, lock=True)
    assert computed(fastnn.reduce_mean(x)) == [1]
    assert computed(fastnn.reduce_max(advice_of(lambda: computed(fastnn.reduce_max(x)), x=x))) == [1.5]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "dtype"), [("reduce_argmax", "f8"), ("reduce_var", "c16")])
def test_a_masked_reduction_warns_of_nothing(place, name, dtype):
    with np.errstate(all="warn"):
        assert computed(getattr(fastnn, name)(place(with_gaps(dtype=dtype)), 0))[0].mask[2].all()


def test_a_table_of_text_or_dates_is_refused():
    pandas = pytest.importorskip("pandas")
    for column in ["1", "2"], pandas.to_datetime([1, 2], utc=True):
        with pytest.raises(TypeError, match="dtype"):
            fastnn.reduce_mean(pandas.DataFrame({"a": [1, 2], "b": column}))


def test_fits_data_in_place(tmp_path):
    fits = pytest.importorskip("astropy.io.fits")
    fits.writeto(tmp_path / "frame.fits", values := random((300, 700)))
    with fits.open(tmp_path / "frame.fits", mode="update") as file:
        frame = file[0].data
        assert frame.dtype == ">f4"
        assert fastnn.bias_add(frame, values[0], axis=1, out=frame) is frame
    assert_same(fits.getdata(tmp_path / "frame.fits").astype("f4"), values + values[0])


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_out_takes_either_byte_order(cpu, name, dtype):
    call = bind(name, random((3, 11, 4, 70), dtype))
    expected = call()
    assert_same(call(out=np.zeros(expected.shape, expected.dtype.newbyteorder())).astype(expected.dtype), expected)


def test_pairs_and_complex_numbers_in_either_byte_order(cpu):
    x = random((3, 11, 40, 70))
    regions = fastnn.regular_regions(x.shape, 2, axis=(2, 3))
    for call in (
        lambda **out: fastnn.epilogue_grad(x[..., ::2, ::2], x, axis=1, lrn={}, regions=regions, **out),
        lambda **out: fastnn.reduce_moments(x.view("c8"), 1, **out),
    ):
        expected = call()
        results = call(out=[np.zeros(one.shape, one.dtype.newbyteorder()) for one in expected])
        for result, one in zip(results, expected, strict=True):
            assert_same(result.astype(one.dtype), one)


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_result_has_metadata(place, name):
    x = random((2, 5, 3, 8))
    for given in x.view(np.dtype("f4", metadata={"unit": "K"})), x:
        assert bind(name, place(given))().dtype.metadata is None


def test_a_jax_array_in_shards_on_the_host():
    needs("jax")
    code = """
        import jax, fastnn
        jax.config.update("jax_num_cpu_devices", 2)
        sharding = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
        print(fastnn.reduce_sum(jax.device_put(jax.numpy.arange(4.0), sharding)))
    """
    assert output(code) == "6.0"


@pytest.mark.parametrize("dtype", ["i4", "u8", "f4"])
@pytest.mark.parametrize(("name", "expected"), [("mean", 7), ("euclidean_norm", 10), ("max", 8)])
def test_the_drop_ins_reductions_honour_a_mask(place, name, expected, dtype):
    x = place(np.ma.masked_equal(np.array([[6, 99], [8, 99], [99, 99]], dtype), 99))
    results = computed((_same_dtype.reduce(name, x, 0, False), _same_dtype.reduce(name, x[2], None, False)))
    assert (results[0].tolist(), results[0].dtype, results[1].tolist()) == ([expected, None], dtype, None)
