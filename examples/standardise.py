"""Finds the mean and standard deviation of each colour in a set of uint8 images, and standardises them."""

import numpy as np
from sklearn.datasets import load_sample_images

import fastnn

images = np.stack(load_sample_images().images)  # (image, row, column, colour)

mean, variance = fastnn.reduce_moments(images, axis=(0, 1, 2))
std = np.sqrt(variance)
standard = fastnn.bias_add(images, -mean, axis=-1, scale=1 / std, dtype="f4")

print("before: mean", mean.round(2), "std", std.round(2))
print("after:  mean", fastnn.reduce_mean(standard, (0, 1, 2)).round(4), "std", fastnn.reduce_std(standard, (0, 1, 2)))
