"""Two whole jobs, each beside its quickest usual form. Reading the file is timed apart."""

import statistics
import time
import timeit
from functools import partial
from unittest import mock

import bottleneck
import numbagg  # noqa: F401  (without it, xarray would quietly take a slower way)
import numpy as np
import xarray

import fastnn
import fastnn.compat.xarray

YEARS, DAYS, GRID = 10, 365, (72, 144)
FRAMES, BOX = (25, 1024, 2048), 65
PERCENTILES = [0.1, 0.5, 0.9]


def write_cube(path):
    """Daily temperatures with seasons and noise. A tenth are missing, and all those of one region."""
    rng, (rows, columns) = np.random.default_rng(0), GRID
    days = xarray.date_range("2001", periods=YEARS * DAYS, calendar="noleap", use_cftime=True)
    coords = {"time": days, "lat": np.linspace(-88.75, 88.75, rows, dtype="f4"), "lon": np.arange(columns) * 2.5}
    values = 3 * rng.standard_normal((len(days), *GRID), np.float32)
    values += 280 + 10 * np.sin(np.arange(len(days), dtype="f4") * 2 * np.pi / DAYS)[:, None, None]
    values[rng.random(values.shape, np.float32) < 0.1] = values[:, 10:20, 30:60] = np.nan
    xarray.DataArray(values, coords, name="temperature").to_netcdf(path, encoding={"temperature": {"_FillValue": -999}})


def climate_with_xarray(cube):
    years = cube.coarsen(time=DAYS).construct(time=("year", "day"))  # much quicker than groupby
    anomalies = cube.copy(data=(years - years.mean("year")).data.reshape(cube.shape))
    smooth = anomalies.rolling(time=31, center=True, min_periods=16).mean()
    return smooth.quantile(PERCENTILES, "time"), smooth.weighted(np.cos(np.radians(cube.lat))).mean(("lat", "lon"))


def climate_with_fastnn(cube):
    years = cube.coarsen(time=DAYS).construct(time=("year", "day"))
    departures = fastnn.bias_add(years.data, -years.fastnn.mean("year").data, axis=(1, 2, 3))
    anomalies = cube.copy(data=departures.reshape(cube.shape))
    smooth = anomalies.fastnn.rolling(time=31, center=True, min_periods=16).mean().fastnn
    return smooth.quantile(PERCENTILES, "time"), smooth.weighted(np.cos(np.radians(cube.lat))).mean(("lat", "lon"))


def stack_with_numpy(frames, dark):
    image = np.median(frames - dark, axis=0, overwrite_input=True)  # bottleneck's is slower down a stack
    background = np.pad(image, (0, BOX // 2), constant_values=np.nan)  # its windows trail
    for axis in 0, 1:
        background = bottleneck.move_mean(background, BOX, min_count=1, axis=axis)
    return image - background[BOX // 2 :, BOX // 2 :]


def stack_with_fastnn(frames, dark):
    image = fastnn.reduce_median(fastnn.bias_add(frames, -dark, axis=(1, 2), dtype="f4"), axis=0)
    image -= fastnn.moving_mean(image, BOX, axis=(0, 1))
    return image


def share_outside_fastnn(job):
    """Of the job's time, that which none of the core's functions takes. So the accessor's labelling is outside."""
    inside = []

    def timed(function, *arguments, **keywords):
        start = time.perf_counter()
        result = function(*arguments, **keywords)
        inside.append(time.perf_counter() - start)
        return result

    def share():
        inside.clear()
        whole = timeit.timeit(job, number=1)
        return 1 - sum(inside) / whole

    with mock.patch.multiple(fastnn, **{name: partial(timed, getattr(fastnn, name)) for name in fastnn.__all__}):
        return statistics.median(share() for _ in range(9))


def compare(measure_in_turn, row, read, usual, ours):
    facts = {
        "reading": statistics.median(timeit.repeat(read, number=1, repeat=5)),
        "outside": share_outside_fastnn(ours),
    }
    measure_in_turn(usual, ours, "jobs", row, share_threads=False, **facts)


def test_climate_cube(measure_in_turn, tmp_path):
    write_cube(tmp_path / "cube.nc")
    read = partial(xarray.load_dataarray, tmp_path / "cube.nc")
    cube = read()
    usual, ours = partial(climate_with_xarray, cube), partial(climate_with_fastnn, cube)
    with xarray.set_options(use_bottleneck=True, use_numbagg=True):
        for result, expected in zip(ours(), usual(), strict=True):
            xarray.testing.assert_allclose(result, expected, rtol=0, atol=1e-4)  # float32 steps by 3e-5 at 280
        compare(measure_in_turn, f"a climate cube, float32 {cube.shape}", read, usual, ours)


def test_stack_of_frames(measure_in_turn, tmp_path):
    rng = np.random.default_rng(0)
    dark = rng.normal(500, 20, FRAMES[1:]).astype("f4")
    np.save(tmp_path / "frames.npy", (dark + rng.integers(80, 120, FRAMES, "u2")).astype("u2"))
    read = partial(np.load, tmp_path / "frames.npy")
    frames = read()
    usual, ours = partial(stack_with_numpy, frames, dark), partial(stack_with_fastnn, frames, dark)
    np.testing.assert_allclose(ours(), usual(), rtol=0, atol=1e-3)  # bottleneck's float32 sums drift
    compare(measure_in_turn, f"a stack of frames, uint16 {FRAMES}", read, usual, ours)
