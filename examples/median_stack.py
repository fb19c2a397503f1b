"""Combines noisy exposures into one image: takes a dark frame off each, and then the median of every pixel.

It makes up the exposures. Cosmic rays hit each one in other places, which spoils their mean but not their median.
"""

import numpy as np

import fastnn

FRAMES, SIDE = 25, 800
rng = np.random.default_rng(0)
rows, columns = np.ogrid[:SIDE, :SIDE]
sky = 200 + 900 * np.exp(-((rows - 400) ** 2 + (columns - 380) ** 2) / 9000)
sensor = 1000 + rng.exponential(150, (SIDE, SIDE))  # what each pixel reads without light


def expose(light: np.ndarray | float) -> np.ndarray:
    # One array from the start: a list of frames would be copied into one by each call.
    stack = np.empty((FRAMES, SIDE, SIDE), np.uint16)
    for frame in stack:
        frame[...] = (sensor + light + rng.normal(0, 10, frame.shape)).round()
        frame[rng.random(frame.shape) < 0.001] = 60_000
    return stack


dark = fastnn.reduce_median(expose(0), axis=0, dtype="f4")
frames = fastnn.bias_add(expose(sky), -dark, axis=(1, 2), dtype="f4")

for combine in fastnn.reduce_mean, fastnn.reduce_median:
    errors = abs(combine(frames, axis=0) - sky)
    typical, worst = fastnn.reduce_quantile(errors, [0.5, 1])
    print(f"{combine.__name__}: a pixel is off by {typical:.1f} counts, and the worst by {worst:.0f}")
