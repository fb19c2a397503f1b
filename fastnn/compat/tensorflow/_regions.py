"""TensorFlow's pooling boundaries, bit for bit. They come from Philox4x32-10, which NumPy's Philox is not."""

import os
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fastnn._core.arguments import Shape
from fastnn._core.limits import LONGEST_POOLED_AXIS
from fastnn._regions import Boundaries, Regions

Seeds = tuple[int, int]
_LOW, _HALF = np.uint64(2**32 - 1), np.uint64(32)


def philox(seeds: Seeds, first: int, blocks: int) -> NDArray[np.uint64]:
    """Four 32-bit words for each block."""
    (k1, k0), (w3, w2) = (divmod(seed % 2**64, 2**32) for seed in seeds)
    numbers = np.arange(first, first + blocks, dtype=np.uint64)
    words = [numbers & _LOW, numbers >> _HALF, np.full_like(numbers, w2), np.full_like(numbers, w3)]
    for _ in range(10):
        p, q = np.uint64(0xD2511F53) * words[0], np.uint64(0xCD9E8D57) * words[2]
        words = [q >> _HALF ^ words[1] ^ np.uint64(k0), q & _LOW, p >> _HALF ^ words[3] ^ np.uint64(k1), p & _LOW]
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return np.stack(words, axis=1).ravel()


def cell_count(length: int, ratio: float) -> int:
    if not 1 <= ratio <= length <= LONGEST_POOLED_AXIS:
        raise ValueError(
            f"pooling_ratio has {ratio}, which must be from 1 to its axis's length, {length} (at most 2**28)"
        )
    return max(min(int(np.float32(length) / np.float32(ratio)), length), 1)


def draw(lengths: Shape, ratios: tuple[float, ...], pseudo_random: bool, overlapping: bool, seeds: Seeds) -> Regions:
    """Of the rows and the columns. Seeds of 0 give new ones, from any random words."""
    drawn, first = [], 0
    counts = [cell_count(length, ratio) for length, ratio in zip(lengths, ratios, strict=True)]
    for length, cells in zip(lengths, counts, strict=True):
        blocks = 1 if pseudo_random else -(-cells // 4)
        words = philox(seeds, first, blocks) if any(seeds) else np.frombuffer(os.urandom(16 * blocks), np.uint32)
        drawn.append((_spread if pseudo_random else _shuffled)(length, cells, words.tolist()))
        first += blocks
    return Regions(drawn, axis=(1, 2), overlapping=overlapping)


draw_seeded = lru_cache(16)(draw)  # which also keeps the regions' prepared calls


def _shuffled(length: int, cells: int, words: list[int]) -> Boundaries:
    narrow, wider = divmod(length, cells)
    widths = [narrow + 1] * wider + [narrow] * (cells - wider)
    for i in range(cells - 1):
        other = i + words[i] % (cells - i)
        widths[i], widths[other] = widths[other], widths[i]
    return np.cumsum([0, *widths], dtype=np.int64)


def _spread(length: int, cells: int, words: list[int]) -> Boundaries:
    step, narrow = length / cells, length // cells
    uniform = (words[0] % 2**20 * 2**32 + words[1]) / 2**52
    shift = uniform * min((narrow + 2) / step - 1, (length + 1 - narrow) / step - (cells - 1))
    return np.array([0, *np.ceil(step * (np.arange(1, cells) + shift)) - 1, length], np.int64)
