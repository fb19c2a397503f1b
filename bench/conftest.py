import statistics
import time
import timeit

import pytest

import fastnn
from fastnn._cpu import CpuBackend


def warm_up(call):
    time.sleep(0.05)  # for the last library's idle threads to stop spinning
    call()


@pytest.fixture
def measure(benchmark):
    """Times a call, filed under a table of the report, a row and a column."""

    def measure(call, table, row, column, **facts):
        benchmark.group = f"{table}: {row}"
        benchmark.extra_info.update(table=table, row=row, column=column, **facts)
        warm_up(call)
        start = time.perf_counter()
        call()
        once = time.perf_counter() - start
        iterations = max(int(1e-3 / once), 1)
        benchmark.pedantic(call, rounds=max(int(0.3 / once / iterations), 5), iterations=iterations, warmup_rounds=1)

    return measure


@pytest.fixture
def measure_in_turn(benchmark):
    """Times a job with and without fastnn by turns, so that a machine whose speed drifts treats both alike."""

    def measure(unchanged, call, table, row, share_threads=True, column="fastnn", **facts):
        times = []

        def time_unchanged():
            if not share_threads:
                warm_up(unchanged)
            times.append(timeit.timeit(unchanged, number=1))
            if not share_threads:
                warm_up(call)

        benchmark.group = f"{table}: {row}"
        benchmark.pedantic(call, setup=time_unchanged, rounds=15, warmup_rounds=2)
        benchmark.extra_info.update(
            table=table, row=row, column=column, unchanged=statistics.median(times[2:]), **facts
        )

    return measure


@pytest.hookimpl(optionalhook=True)  # the timed tests need no plugin
def pytest_benchmark_update_machine_info(machine_info):
    machine_info["fastnn"] = {"threads": fastnn.get_num_threads(), "instruction set": CpuBackend().instruction_set}
