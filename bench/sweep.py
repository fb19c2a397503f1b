"""Times the operations over shapes, parameters, dtypes and views; charts them; and looks for cliffs.

A cliff is a point that costs over twice as much for each element as both its neighbours, or, beyond the caches,
ten times the data taking over twelve times as long. Betas have a rule of their own, and test_cliffs.py
tries special values. The exit status says whether there is a cliff.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np
from matplotlib.figure import Figure
from pages import ROOT, publish, table

import fastnn

ELEMENTS = 1 << 19
LENGTHS = [*range(1, 71), *(2**power + step for power in range(7, 13) for step in (-1, 0, 1))]
WINDOWS = range(1, 65)
BETAS = [0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 1.0, 1.5, 2.0]
ROOT_BETAS = [0.5, 0.75, 1.0]  # whose powers take only square roots and a division
RATIOS = [1.0, 1.1, 1.25, 1.44, 1.73, 2, 2.3, 2.7, 3, 3.5, 4, 5, 6, 8, 12, 16, 32]
DTYPES = ["uint8", "int16", "float16", "bfloat16", "float32", "float64", "int32", "int64"]
SIZES = [10**power for power in range(3, 10)]
LARGE_WINDOWS = [3, 5, 7, 9, 13, 17, 21, 31, 41, 61, 81, 121, 161, 241, 321, 481, 641, 961, 1999]
VIEWS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "dense": lambda x: x,
    "crop": lambda x: x[:, 4:-4, 8:-8],
    "rows ::2": lambda x: x[:, ::2],
    "rows ::-1": lambda x: x[:, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "::-1": lambda x: x[..., ::-1],
    "::2": lambda x: x[..., ::2],
}
MOVING_SIZES = {
    ((4_000_000,), 0): [3, 31, 1000, 100_000, 1_000_000],
    ((200_000, 20), 0): [3, 250, 20_000],
    ((1000, 4000), 0): [31, 365],
    ((2000, 2000), (0, 1)): [3, 31, 101, 501],
    ((160, 160, 160), (0, 1, 2)): [3, 9, 31, 75],
}
SLICE_LENGTHS = [3, 25, 100, 300, 1000, 1500, 5000, 30_000, 40_000, 200_000, 4_000_000]
CACHES = 10**8  # bytes from which time must follow size; arrays then take turns, so that no cache helps one
SECOND_LOOKS = 5  # a real cliff survives them all; a shared machine's slow spell lasts for seconds

Timed = tuple[Callable[[], Any], int]  # a call and its number of elements


@cache
def noise() -> np.ndarray:
    return np.abs(np.random.default_rng(0).standard_normal(1 << 20, np.float32)) * 9


def array(*shape: int, dtype: str = "float32", elements: int = ELEMENTS) -> np.ndarray:
    """With a leading axis that brings it to about that many elements."""
    full = (max(elements // int(np.prod(shape)), 1), *shape)
    return np.resize(noise(), full).astype(getattr(ml_dtypes, dtype, dtype), copy=False)


def timed(name: str, x: np.ndarray, ratio: float = 1.44, **options: Any) -> Timed:
    arguments: list[Any] = [x, x] if name == "lrn_grad" else [x]
    if name == "bias_add":
        arguments.append(np.ones(x.shape[options["axis"]], x.dtype))
    if "pool" in name:
        regions = fastnn.fractional_regions(x.shape, ratio, axis=options.pop("axis"), overlapping=True, rng=0)
        grads = [fastnn.fractional_max_pool(x, regions)] * name.endswith("grad")
        name, arguments = f"fractional_{name}", [*grads, *[x] * (name != "avg_pool_grad"), regions]
    call = partial(getattr(fastnn, name), *arguments, **options)
    return partial(call, out=np.asarray(call())), x.size


POOLS = ["max_pool", "avg_pool", "max_pool_grad", "avg_pool_grad"]
EVERY = {
    "lrn": 1,
    "lrn_grad": 1,
    "bias_add": 1,
    "reduce_sum": 1,
    "reduce_max": 2,
    "max_pool": (1, 2),
    "avg_pool": (1, 2),
}


def over_lengths(name: str, axis: Any, *outer: int) -> Callable[[int], Timed]:
    return lambda length: timed(name, array(*outer, length), axis=axis)


def over_windows(name: str, axis: Any) -> Callable[[int], Timed]:
    return lambda size: timed(name, array(256, 256), size=size, axis=axis)


def over_large_windows(name: str, *shape: int) -> Callable[[int], Timed]:
    return lambda size: timed(name, array(*shape), size=size, axis=tuple(range(1, len(shape) + 1)))


def over_betas(name: str, dtype: str) -> Callable[[float], Timed]:
    return lambda beta: timed(name, array(64, 256, dtype=dtype), axis=1, alpha=1, beta=beta)


def over_ratios(name: str, axis: tuple[int, int], *shape: int) -> Callable[[float], Timed]:
    return lambda ratio: timed(name, array(*shape), ratio, axis=axis)


def over_sizes(name: str, axis: Any) -> Callable[[int], Timed]:
    def make(size: int) -> Timed:
        copies = SIZES[-1] // size if size >= CACHES else 1
        turns = [timed(name, array(10, 25, elements=size // 4), axis=axis) for _ in range(copies)]
        return turns[0] if copies == 1 else (lambda: [call() for call, _ in turns], copies * turns[0][1])

    return make


# By the panel's title: the values along it, and each line's call for a value.
PANELS: dict[str, tuple[Iterable[Any], dict[str, Callable[[Any], Timed]]]] = {
    "length of the contiguous axis, worked along": (
        LENGTHS,
        {name: over_lengths(name, -1) for name in ("lrn", "lrn_grad", "bias_add", "reduce_sum", "reduce_max")},
    ),
    "length of the contiguous axis, carried": (
        LENGTHS,
        {name: over_lengths(name, 1, 64) for name in ("lrn", "lrn_grad", "bias_add", "reduce_sum")}
        | {name: over_lengths(name, (1, 2), 24, 24) for name in POOLS},
    ),
    "LRN window": (
        WINDOWS,
        {
            f"{name} {label}": over_windows(name, axis)
            for name in ("lrn", "lrn_grad")
            for label, axis in [("along", 2), ("across", 1), ("box", (1, 2))]
        },
    ),
    "LRN window on every axis": (
        LARGE_WINDOWS,
        {
            f"{name} {' x '.join(map(str, shape))}": over_large_windows(name, *shape)
            for name in ("lrn", "lrn_grad")
            for shape in [(1000, 1000), (100, 100, 100)]
        },
    ),
    "LRN beta": (
        BETAS,
        {f"{name} {t}": over_betas(name, t) for name in ("lrn", "lrn_grad") for t in ("float32", "float64")},
    ),
    "pooling ratio": (
        RATIOS,
        {f"{name} NCHW": over_ratios(name, (1, 2), 128, 128) for name in POOLS}
        | {f"{name} NHWC": over_ratios(name, (1, 2), 64, 64, 32) for name in POOLS},
    ),
    "dtype": (
        DTYPES,
        {n: lambda dtype, n=n, a=a: timed(n, array(64, 256, dtype=dtype), axis=a) for n, a in EVERY.items()},
    ),
    "view": (
        VIEWS,
        {n: lambda kind, n=n, a=a: timed(n, VIEWS[kind](array(64, 256)), axis=a) for n, a in EVERY.items()},
    ),
    "bytes of input": (SIZES, {name: over_sizes(name, axis) for name, axis in EVERY.items()}),
}


def nanoseconds_per_element(call: Callable[[], Any], elements: int, budget: float = 0.01) -> float:
    times, stop = [], time.perf_counter() + budget
    while len(times) < (14 if elements < 10**8 else 4) or time.perf_counter() < stop:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times) / elements * 1e9


def cliffs_among_betas(costs: list[float]) -> list[int]:
    """The general power costs the same for any beta, and a shortcut by roots must not cost more than it."""
    general = statistics.median(cost for beta, cost in zip(BETAS, costs, strict=True) if beta not in ROOT_BETAS)
    limits = [general if beta in ROOT_BETAS else 1.5 * general for beta in BETAS]
    return [i for i, cost in enumerate(costs) if cost > limits[i]]


def cliffs(values: list[Any], costs: list[float]) -> list[int]:
    if values == SIZES:
        return [i for i in range(1, len(costs)) if values[i - 1] >= CACHES and costs[i] > 1.2 * costs[i - 1]]
    if values == BETAS:
        return cliffs_among_betas(costs)
    return [i for i in range(1, len(costs) - 1) if costs[i] > 2 * max(costs[i - 1], costs[i + 1])]


def publish_moving_sizes() -> None:
    columns = [(name, dtype) for name in ("mean", "max", "std") for dtype in ("float32", "float64")]
    rows = []
    for (shape, axis), sizes in MOVING_SIZES.items():
        for size in sizes:
            calls = (timed(f"moving_{name}", array(*shape, dtype=t)[0], size=size, axis=axis) for name, t in columns)
            rows.append(
                [str(shape), str(axis), f"{size:,}", *(f"{nanoseconds_per_element(*one):.2g}" for one in calls)]
            )
    publish("moving-sizes", table(["shape", "axis", "size", *map(" ".join, columns)], rows))


def publish_slice_lengths() -> None:
    columns = [("float32", 1, 1), ("float32", 1, 0), ("float64", 1, 1), ("uint16", 1, 0)]
    columns += [("float32", 3, 1), ("float32", 99, 1)]
    values, rows = np.random.default_rng(0).normal(1000, 100, 4_000_000), []
    for length in SLICE_LENGTHS:
        rows.append([f"{length:,}"])
        for dtype, count, axis in columns:
            x = values[: values.size // length * length].astype(dtype).reshape((-1, length) if axis else (length, -1))
            call = timed("reduce_quantile", x, q=tuple(np.arange(1, count + 1) / (count + 1)), axis=axis)
            # Longer than the time for which one slow worker can leave calls on a single thread.
            rows[-1].append(f"{nanoseconds_per_element(*call, budget=0.3):.2g}" if count <= length else "")
    heads = [f"{count} q, {dtype} {'rows' if axis else 'columns'}" for dtype, count, axis in columns]
    publish("slice-lengths", table(["length", *heads], rows))


def main() -> int:
    publish_moving_sizes()
    publish_slice_lengths()
    figure, found, points = Figure(figsize=(16, 12), layout="constrained"), [], 0
    for number, (title, (given, lines)) in enumerate(PANELS.items(), 1):
        axes, values = figure.add_subplot(3, 3, number), list(given)
        for label, make in lines.items():
            costs = [nanoseconds_per_element(*make(value)) for value in values]
            for _ in range(SECOND_LOOKS):
                for i in cliffs(values, costs):
                    costs[i] = min(costs[i], nanoseconds_per_element(*make(values[i]), budget=0.3))
            found += [f"{label} at {title} {values[i]}" for i in cliffs(values, costs)]
            points += len(costs)
            axes.plot(values, costs, ".-", label=label, linewidth=0.9, markersize=3)
        axes.set(xlabel=title, ylabel="ns per element", yscale="log")
        if not isinstance(values[0], str) and values != BETAS:
            axes.set_xscale("log")
        axes.tick_params(labelsize=8)
        axes.legend(fontsize=7, ncols=2)
    figure.savefig(ROOT / "docs/sweep.png", dpi=80)
    publish("sweep", f"Cliffs among the {points:,} points: {'; '.join(found) or 'none'}.")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
