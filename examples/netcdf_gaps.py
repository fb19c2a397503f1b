"""Writes a year of sea temperatures with gaps to a netCDF file, and maps each place's mean and standard deviation."""

import tempfile
from pathlib import Path

import netCDF4
import numpy as np

import fastnn

DAYS, ROWS, COLUMNS = 365, 90, 180


def write(path: Path) -> None:
    """Land never has a value, and clouds hide a third of the sea."""
    rng = np.random.default_rng(0)
    day, latitude, longitude = np.ogrid[:DAYS, -1 : 1 : ROWS * 1j, -1 : 1 : COLUMNS * 1j]
    kelvin = 300 - 25 * latitude**2 + 6 * latitude * np.cos(2 * np.pi * day / DAYS)
    kelvin = kelvin + rng.standard_normal((DAYS, ROWS, COLUMNS))
    is_hidden = (np.hypot(latitude - 0.2, longitude) < 0.35) | (rng.random(kelvin.shape) < 1 / 3)
    with netCDF4.Dataset(path, "w") as file:
        axes = [file.createDimension(*axis) for axis in zip(("time", "lat", "lon"), kelvin.shape, strict=True)]
        file.createVariable("sst", "f4", axes, fill_value=-999)[:] = np.ma.array(kelvin, mask=is_hidden)


def show(title: str, values: np.ma.MaskedArray) -> None:
    low, high = fastnn.reduce_minmax(values)
    shades = np.array([*".:-=+*#%@", " "])[((values - low) / (high - low) * 8.99).filled(9).astype(int)]
    print(f"{title}, from {low:.1f} K (.) to {high:.1f} K (@); land is blank")
    print(*map("".join, shades[::-8, ::3]), sep="\n")


with tempfile.TemporaryDirectory() as folder:
    write(Path(folder, "sst.nc"))
    with netCDF4.Dataset(Path(folder, "sst.nc")) as file:
        mean, std = fastnn.reduce_mean(file["sst"], axis=0), fastnn.reduce_std(file["sst"], axis=0)
        wide = file["sst"][:].astype(np.float64)  # in float32, numpy.ma's own sums drift

show("mean", mean)
show("standard deviation", std)
for ours, numpys in (mean, wide.mean(axis=0)), (std, wide.std(axis=0)):
    np.testing.assert_array_equal(ours.filled(np.nan), numpys.astype(np.float32).filled(np.nan))
print(f"Both equal numpy.ma's, and have no value at the same {mean.mask.sum():,} places.")
