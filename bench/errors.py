"""Measures the errors of fastnn and other libraries on hard inputs, and writes the tables in the docs."""

import decimal
import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any

import bottleneck
import numpy as np
import pandas
import scipy
import torch
from pages import publish, table
from scipy import special

import fastnn

LIBRARIES: dict[str, dict[str, Callable[..., Any]]] = {
    "fastnn": {name: getattr(fastnn, f"reduce_{name}") for name in ("sum", "mean", "var", "std")}
    | {"norm": fastnn.reduce_euclidean_norm, "mean without NaN": partial(fastnn.reduce_mean, skipna=True)},
    "NumPy": {name: getattr(np, name) for name in ("sum", "mean", "var", "std")}
    | {"norm": lambda x, axis: np.linalg.norm(x, axis=axis), "mean without NaN": np.nanmean},
    "PyTorch": {
        "sum": lambda x, axis: torch.from_numpy(x).sum(axis),
        "mean": lambda x, axis: torch.from_numpy(x).mean(axis),
        "var": lambda x, axis: torch.from_numpy(x).var(axis, correction=0),
        "std": lambda x, axis: torch.from_numpy(x).std(axis, correction=0),
        "norm": lambda x, axis: torch.linalg.vector_norm(torch.from_numpy(x), dim=axis),
        "mean without NaN": lambda x, axis: torch.from_numpy(x).nanmean(axis),
    },
}
MOVING: dict[str, Callable[[str, np.ndarray, int], Any]] = {
    "fastnn": lambda name, x, size: getattr(fastnn, f"moving_{name}")(x, size, axis=0, origin="trailing"),
    "bottleneck": lambda name, x, size: getattr(bottleneck, f"move_{name}")(x, size),
    "pandas": lambda name, x, size: getattr(pandas.Series(x).rolling(size), name)(
        **{"ddof": 0} if name in ("var", "std") else {}
    ).to_numpy(x.dtype),
}
WEIGHTS = 0.5 + np.random.default_rng(1).random(1_000_000, np.float32)
LIBRARIES["fastnn"] |= {
    "median": fastnn.reduce_median,
    "lower quartile": lambda x, axis: fastnn.reduce_quantile(x, 0.25, axis),
    "weighted mean": lambda x, axis: fastnn.reduce_mean(x, axis, weights=WEIGHTS[:, None]),
}
LIBRARIES["NumPy"] |= {
    "median": np.median,
    "lower quartile": lambda x, axis: np.quantile(x, 0.25, axis),
    "weighted mean": lambda x, axis: np.average(x, axis, WEIGHTS),
}
LIBRARIES["PyTorch"] |= {
    "median": lambda x, axis: torch.from_numpy(x).quantile(0.5, axis),
    "lower quartile": lambda x, axis: torch.from_numpy(x).quantile(0.25, axis),
    "weighted mean": lambda x, _: torch.from_numpy(WEIGHTS) @ torch.from_numpy(x) / torch.from_numpy(WEIGHTS).sum(),
}
ROWS: dict[str, dict[str, Callable[[np.ndarray], Any]]] = {
    "fastnn": {
        name: partial(getattr(fastnn, name), axis=0) for name in ("layer_norm", "rms_norm", "softmax", "log_softmax")
    }
    | {"logsumexp": fastnn.reduce_logsumexp},
    "NumPy or SciPy": {name: getattr(special, name) for name in ("softmax", "log_softmax", "logsumexp")}
    | {
        "layer_norm": lambda x: (x - x.mean()) / np.sqrt(x.var() + 1e-5),
        "rms_norm": lambda x: x / np.sqrt((x * x).mean() + 1e-5),
    },
    "PyTorch": {
        "layer_norm": lambda x: torch.layer_norm(torch.from_numpy(x), x.shape),
        "rms_norm": lambda x: torch.rms_norm(torch.from_numpy(x), x.shape, eps=1e-5),
        "softmax": lambda x: torch.from_numpy(x).softmax(0),
        "log_softmax": lambda x: torch.from_numpy(x).log_softmax(0),
        "logsumexp": lambda x: torch.from_numpy(x).logsumexp(0),
    },
}


def hard_rows() -> Iterator[tuple[str, str, np.ndarray]]:
    """No value is near its row's mean, where any error would be many ulp."""
    rng = np.random.default_rng(0)
    apart = rng.uniform(1, 2, 768) * np.resize([1, -1], 768)
    yield "layer_norm", "768 values round 0", np.float32(apart)
    yield "layer_norm", "2\\*\\*20 + [0, 1, 3]", np.float32(2**20 + np.array([0, 1, 3]))
    yield "layer_norm", "768 values round 1e12", 1e12 + apart
    yield "rms_norm", "300 and -400", np.float16([300, -400])
    yield "rms_norm", "768 values of about 1e30", np.float32(1e30 * apart)
    yield "softmax", "50,257 normal values", rng.standard_normal(50_257, np.float32)
    yield "log_softmax", "25 and 0", np.float32([25, 0])
    yield "logsumexp", "0 and -25", np.float32([0, -25])


def row_truths(operation: str, row: np.ndarray) -> list[Fraction]:
    with decimal.localcontext(prec=50):
        values = list(map(Decimal, row.tolist()))
        if operation.endswith("norm"):
            mean = sum(values) / len(values) if operation == "layer_norm" else 0
            divisor = (sum((value - mean) ** 2 for value in values) / len(values) + Decimal("1e-5")).sqrt()
            return [Fraction((value - mean) / divisor) for value in values]
        total = sum(value.exp() for value in values).ln()
        logs = [total] if operation == "logsumexp" else [value - total for value in values]
        return [Fraction(log.exp() if operation == "softmax" else log) for log in logs]


def hard_series() -> Iterator[tuple[str, str, np.ndarray, int]]:
    rng = np.random.default_rng(0)
    spiked = np.r_[3e9, rng.random(10_000)]
    yield "mean", "1M values near 1,000", rng.normal(1000, 1, 1_000_000).astype(np.float32), 31
    yield "sum", "3e9, then uniform values", spiked.astype(np.float32), 10
    yield "sum", "1M uniform values", rng.random(1_000_000), 1000
    yield "var", "3e9, then uniform values", spiked, 10
    yield "std", "1M values near 1,000", rng.normal(1000, 1, 1_000_000).astype(np.float32), 21
    yield "std", "1M values near 1e12", rng.normal(1e12, 1, 1_000_000), 250


def hard_inputs() -> Iterator[tuple[str, str, np.ndarray, int]]:
    rng = np.random.default_rng(0)
    yield "sum", "2\\*\\*24 and 1,000 ones, down a column", np.float32([[2**24] * 2] + [[1, 1]] * 1000), 0
    yield "sum", "4M uniform values, down a column", rng.random((4_000_000, 2), np.float32), 0
    yield "sum", "4M uniform values, along a row", rng.random((2, 4_000_000), np.float32), 1
    yield "sum", "1M normal values, which cancel", rng.standard_normal((4, 1_000_000), np.float32), 1
    yield "sum", "4M tenths, down a column", np.full((4_000_000, 2), 0.1), 0
    yield "sum", "5,000 ones, down a column", np.ones((5000, 2), np.float16), 0
    yield "mean", "4M values near 1,000, down a column", rng.normal(1000, 1, (4_000_000, 3)).astype(np.float32), 0
    yield "norm", "4M normal values, along a row", rng.standard_normal((2, 4_000_000), np.float32), 1
    yield "norm", "1,000 values near 1e30", rng.normal(1e30, 1e29, (2, 1000)).astype(np.float32), 1
    yield "norm", "1,000 values near 1e-200", rng.normal(1e-200, 1e-201, (2, 1000)), 1
    yield "var", "2\\*\\*23 + [0, 1, 3]", np.float32([[2**23, 2**23 + 1, 2**23 + 3]]), 1
    yield "std", "1M values near 1,000, down a column", rng.normal(1000, 1, (1_000_000, 2)).astype(np.float32), 0
    yield "var", "1M values near 1e12, down a column", rng.normal(1e12, 1, (1_000_000, 2)), 0
    yield "std", "0 and 600, 500 times", np.float16([[0, 600] * 500]), 1
    gappy = np.tile(np.float32([[299], [301], [np.nan]]), (2**20, 2))
    yield "mean without NaN", "299, 301 and NaN, 1M times, down a column", gappy, 0
    near = rng.normal(1000, 1, (1_000_000, 2)).astype(np.float32)
    yield "weighted mean", "1M values near 1,000, down a column", near, 0
    yield "median", "3e38 and 3.2e38", np.float32([[3e38, 3.2e38]]), 1
    yield "lower quartile", "-3e38 and 3e38", np.float32([[-3e38, 3e38]]), 1
    yield "lower quartile", "1,000 pairs of normal values", rng.standard_normal((1000, 2), np.float32), 1


def truth(operation: str, values: list[float]) -> Fraction:
    if operation == "norm":
        return Fraction(math.hypot(*values))
    values = [value for value in values if not math.isnan(value)]
    if operation in ("median", "lower quartile"):
        below, share = divmod(Fraction(len(values) - 1, 2 if operation == "median" else 4), 1)
        low, high = map(Fraction, sorted(values)[below : below + 2])
        return low + (high - low) * share
    if operation == "weighted mean":  # a product of two float32 values is exact in float64
        return truth("sum", (WEIGHTS * np.float64(values)).tolist()) / truth("sum", WEIGHTS.tolist())
    if operation in ("var", "std"):
        mean = truth("mean", values)
        variance = sum((Fraction(value) - mean) ** 2 for value in values) / len(values)
        return variance if operation == "var" else Fraction(math.sqrt(variance))
    total = math.fsum(values)
    exact = Fraction(total) + Fraction(math.fsum([*values, -total]))
    return exact / len(values) if operation.startswith("mean") else exact


def worst_error(results: np.ndarray, truths: list[Fraction]) -> str:
    if (lost := results[~np.isfinite(results) | (results == 0)]).size:
        return f"gives {lost[0]:g}"
    errors = [
        abs(Fraction(float(result)) - true) / Fraction(float(np.spacing(abs(results.dtype.type(true)))))
        for result, true in zip(results, truths, strict=True)
    ]
    return f"{float(max(errors)):,.1f}"


def main() -> None:
    rows = []
    for operation, label, x, axis in hard_inputs():
        truths = [truth(operation, line.tolist()) for line in np.moveaxis(x, axis, -1)]
        with np.errstate(all="ignore"):
            errors = [worst_error(np.asarray(calls[operation](x, axis)), truths) for calls in LIBRARIES.values()]
        rows.append([f"{x.dtype} {operation}", label, *errors])
    versions = f"NumPy {np.__version__}, PyTorch {torch.__version__}."
    publish("errors", f"{table(['operation', 'input', *LIBRARIES], rows)}\n\n{versions}")

    rows = []
    for operation, label, x, size in hard_series():
        truths = [truth(operation, x[end - size : end].tolist()) for end in range(len(x) - 99, len(x) + 1)]
        errors = [worst_error(call(operation, x, size)[-100:], truths) for call in MOVING.values()]
        rows.append([f"{x.dtype} {operation} of {size:,}", label, *errors])
    versions = f"bottleneck {bottleneck.__version__}, pandas {pandas.__version__}."
    publish("moving-errors", f"{table(['moving', 'input', *MOVING], rows)}\n\n{versions}")

    rows = []
    for operation, label, x in hard_rows():
        truths = row_truths(operation, x)
        with np.errstate(all="ignore"):
            errors = [worst_error(np.ravel(np.asarray(calls[operation](x))), truths) for calls in ROWS.values()]
        rows.append([f"{x.dtype} `{operation}`", label, *errors])
    publish("row-errors", f"{table(['operation', 'input', *ROWS], rows)}\n\nSciPy {scipy.__version__}.")


if __name__ == "__main__":
    main()
