"""Runs bias, LRN, pooling and their gradients on a photograph, and draws the stages side by side.

Usage: python examples/demo.py demo.png
"""

import sys
import timeit
from functools import partial
from typing import Any

import numpy as np
import skimage.data
from PIL import Image, ImageDraw

import fastnn
from fastnn import _reference as plain_numpy

PANEL, CAPTION, COLUMNS = 384, 26, 5


def run(label: str, name: str, *arguments: Any, **keywords: Any) -> np.ndarray:
    """Prints the operation's time beside plain NumPy's, and returns its result."""
    ours, plain = (partial(getattr(module, name), *arguments, **keywords) for module in (fastnn, plain_numpy))
    our_time, plain_time = min(timeit.repeat(ours, number=1, repeat=20)), timeit.timeit(plain, number=1)
    np.testing.assert_allclose(ours(), plain(), rtol=1e-4, atol=1e-3)
    print(f"{label:28}{our_time * 1e3:8.2f} ms{plain_time * 1e3:9.2f} ms")
    return ours()


def stages(photo: np.ndarray) -> dict[str, np.ndarray]:
    shown = {"photograph": photo}

    def stage(label: str, *arguments: Any, **keywords: Any) -> np.ndarray:
        shown[label] = run(label, *arguments, **keywords)
        return shown[label]

    print(f"\n{f'float32 {photo.shape}':28}{'fastnn':>11}{'NumPy':>12}")
    warm = stage("bias", "bias_add", photo, np.array([0.15, 0.0, -0.1], np.float32), axis=-1)
    stage("LRN across colours", "lrn", warm, 5, axis=-1, alpha=5.0, beta=0.5, bias=0.01)
    box = {"size": 15, "axis": (0, 1), "alpha": 1.0, "beta": 0.5, "bias": 0.01}
    flat = stage("LRN in a 15 x 15 box", "lrn", warm, **box)
    regions = fastnn.fractional_regions(photo.shape, 3.4, axis=(0, 1), overlapping=True, rng=0)
    peaks = stage("max pool", "fractional_max_pool", flat, regions)
    means = stage("average pool", "fractional_avg_pool", flat, regions)

    # The gradients of half the pooled image's sum of squares.
    stage("max pool gradient", "fractional_max_pool_grad", peaks, flat, regions)
    flat_grad = stage("average pool gradient", "fractional_avg_pool_grad", means, regions)
    warm_grad = stage("LRN gradient", "lrn_grad", flat_grad, warm, **box)
    stage("bias gradient (as a colour)", "bias_add_grad", np.abs(warm_grad) / warm_grad.size, axis=-1)
    return shown


def panel(values: np.ndarray) -> Image.Image:
    low, high = (0, values.max()) if values.ndim == 1 else np.percentile(values, [1, 99])
    pixels = (255 * np.clip((values - low) / (high - low), 0, 1)).astype(np.uint8)
    return Image.fromarray(pixels.reshape(1, 1, 3) if values.ndim == 1 else pixels).resize((PANEL, PANEL))


def main(path: str) -> None:
    fastnn.show_config()
    shown = stages(skimage.data.astronaut().astype(np.float32) / 255)
    sheet = Image.new("RGB", (COLUMNS * PANEL, -(-len(shown) // COLUMNS) * (PANEL + CAPTION)), "white")
    for number, (label, values) in enumerate(shown.items()):
        left, top = number % COLUMNS * PANEL, number // COLUMNS * (PANEL + CAPTION)
        ImageDraw.Draw(sheet).text((left + 6, top + 3), f"{label}  {values.shape}", fill="black", font_size=16)
        sheet.paste(panel(values), (left, top + CAPTION))
    sheet.save(path)
    print(f"\nwrote {path}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "demo.png")
