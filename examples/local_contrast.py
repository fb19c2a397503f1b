"""Evens out the lighting of a photograph with dead pixels: each pixel becomes a z-score among its neighbours."""

import numpy as np
from sklearn.datasets import load_sample_image

import fastnn

image = load_sample_image("china.jpg").mean(axis=-1, dtype="f4")
image[np.random.default_rng(0).random(image.shape) < 0.1] = np.nan

box = {"size": 31, "axis": (0, 1), "skipna": True}
contrast = (image - fastnn.moving_mean(image, **box)) / (fastnn.moving_std(image, **box) + 1)

for label, values in ("before", image), ("after", contrast):
    top, bottom = (fastnn.reduce_mean(half, skipna=True) for half in np.array_split(values, 2))
    print(f"{label}: the sky's mean is {top:.2f}, the ground's {bottom:.2f}; {np.isnan(values).sum()} gaps")
