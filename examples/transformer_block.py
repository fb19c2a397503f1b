"""A small transformer block in NumPy, timed with its layer normalisation and softmax from NumPy and from fastnn."""

import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

import fastnn

BATCH, TOKENS, WIDTH, HEADS = 4, 512, 256, 8
rng = np.random.default_rng(0)
tokens = rng.standard_normal((BATCH, TOKENS, WIDTH), np.float32)
scale, bias = rng.standard_normal((2, WIDTH), np.float32)
to_heads, from_heads, up, down = (
    rng.standard_normal((rows, columns), np.float32) / rows**0.5
    for rows, columns in [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
)
is_earlier = np.tri(TOKENS, dtype=bool)


def layer_norm(x: np.ndarray, scale: np.ndarray, bias: np.ndarray, *, axis: int) -> np.ndarray:
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5) * scale + bias


def softmax(x: np.ndarray, *, axis: int, where: np.ndarray, out: np.ndarray) -> np.ndarray:
    x = np.where(where, x, -np.inf)
    np.exp(x - x.max(axis, keepdims=True), out=out)
    return np.divide(out, out.sum(axis, keepdims=True), out=out)


def block(x: np.ndarray, layer_norm: Callable[..., np.ndarray], softmax: Callable[..., np.ndarray]) -> np.ndarray:
    heads = (layer_norm(x, scale, bias, axis=-1) @ to_heads).reshape(BATCH, TOKENS, 3, HEADS, -1)
    queries, keys, values = heads.transpose(2, 0, 3, 1, 4)
    scores = queries * (HEADS / WIDTH) ** 0.5 @ keys.swapaxes(-1, -2)
    attended = softmax(scores, axis=-1, where=is_earlier, out=scores) @ values
    x = x + attended.swapaxes(1, 2).reshape(x.shape) @ from_heads
    return x + np.maximum(layer_norm(x, scale, bias, axis=-1) @ up, 0) @ down


runs = {
    "NumPy": partial(block, tokens, layer_norm, softmax),
    "fastnn": partial(block, tokens, fastnn.layer_norm, fastnn.softmax),
}
for name, run in runs.items():
    print(f"{name}: {min(timeit.repeat(run, number=1, repeat=5)) * 1e3:.0f} ms")
print(f"largest difference: {abs(runs['NumPy']() - runs['fastnn']()).max():.1e}")
