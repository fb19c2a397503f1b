"""Times calls that alternate with another library's, against the two libraries running apart."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from cases import Case
from contenders import fastnn_call, onnxruntime_call
from pages import publish, table

MATRIX = np.ones((640, 640), np.float32)
SETTINGS = {"": {}, "`GOMP_SPINCOUNT=3000`": {"GOMP_SPINCOUNT": "3000"}}


def pytorch() -> Callable[[], Any]:
    import torch

    return partial(torch.mm, torch.from_numpy(MATRIX), torch.from_numpy(MATRIX))


HOSTS: dict[str, Callable[[], Any]] = {
    "PyTorch": pytorch,
    "ONNX Runtime": lambda: onnxruntime_call(Case("lrn", "", (1, 96, 55, 55), {"axis": 1})),
    "NumPy's BLAS": lambda: partial(np.matmul, MATRIX, MATRIX),
}


def milliseconds(*calls: Callable[[], Any]) -> list[float]:
    """Of each call, when they take turns."""
    time.sleep(0.3)  # for idle threads to go to sleep
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(100):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            own.append((time.perf_counter() - start) * 1e3)
    return [statistics.median(own) for own in times]


def measure(host: str) -> None:
    theirs, ours = HOSTS[host](), fastnn_call(Case("lrn", "", (8, 96, 55, 55), {"axis": 1}))
    (their_own,), (our_own,), (their_turn, our_turn) = (
        milliseconds(theirs),
        milliseconds(ours),
        milliseconds(theirs, ours),
    )
    print(*(f"{ms:.2f}" for ms in (their_own, their_turn, our_own, our_turn)))


def main() -> None:
    rows = []
    for host, (label, variables) in itertools.product(HOSTS, SETTINGS.items()):
        times = subprocess.check_output([sys.executable, __file__, host], text=True, env=os.environ | variables)
        rows.append([host, label, *times.split()])
    publish(
        "guest", table(["other library", "setting", "its ms alone", "in turn", "fastnn's ms alone", "in turn"], rows)
    )


if __name__ == "__main__":
    measure(sys.argv[1]) if len(sys.argv) > 1 else main()
