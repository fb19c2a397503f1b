"""The accessor beside xarray's own methods, which have bottleneck and numbagg."""

from functools import partial

import numbagg  # noqa: F401  (without it, xarray would quietly take a slower way)
import numpy as np
import pytest
import xarray

import fastnn.compat.xarray  # noqa: F401

SHAPES = [(40, 2, 3), (100, 30, 40), (730, 90, 180)]
CALLS = {
    'mean("time")': lambda x, _: x.mean("time"),
    'sum("lon", skipna=False)': lambda x, _: x.sum("lon", skipna=False),
    'std("time")': lambda x, _: x.std("time"),
    'argmax("time")': lambda x, _: x.argmax("time"),
    'median("time")': lambda x, _: x.median("time"),
    'quantile([0.1, 0.9], "time")': lambda x, _: x.quantile([0.1, 0.9], "time"),
    "rolling(time=31).mean()": lambda x, _: x.rolling(time=31).mean(),
    "rolling(time=31).max()": lambda x, _: x.rolling(time=31).max(),
    'weighted(area).mean(("lat", "lon"))': lambda x, area: x.weighted(area).mean(("lat", "lon")),
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_accessor(measure_in_turn, name, shape):
    rng, call = np.random.default_rng(0), CALLS[name]
    values = np.where(rng.random(shape) < 0.01, np.nan, rng.standard_normal(shape, np.float32))
    cube = xarray.DataArray(values, dict(zip(("time", "lat", "lon"), map(np.arange, shape), strict=True)))
    area = np.cos(cube.lat / shape[1]).astype("f4")
    with xarray.set_options(use_bottleneck=True, use_numbagg=True):
        xarray.testing.assert_allclose(call(cube.fastnn, area), call(cube, area), rtol=1e-5, atol=1e-5)
        measure_in_turn(partial(call, cube, area), partial(call, cube.fastnn, area), "xarray", name, column=str(shape))
