"""Threads, instruction sets and the command line."""

import concurrent.futures
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from arrays import assert_same_bits, random
from interpreters import needs_linux, needs_openmp, needs_own_runtime, output, python
from operations import OPERATIONS, bind

import fastnn
from fastnn._cpu.quota import cpu_quota


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("shape", [(6, 50, 41, 67), (900, 3, 5, 70)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_same_bits_on_any_number_of_threads_and_at_any_address(cpu, name, shape, dtype):
    x, results = random(shape, dtype), []
    for threads in (1, 2, 3, 7):
        fastnn.set_num_threads(threads)
        moved = np.empty(x.size + threads, dtype)[threads:].reshape(shape)
        moved[...] = x
        results.append(bind(name, moved)())
        assert_same_bits(results[-1], results[0])


@needs_openmp
def test_caps():
    most = fastnn.get_num_threads()
    fastnn.set_num_threads(1)
    assert fastnn.get_num_threads() == 1
    assert threadpoolctl.ThreadpoolController().select(user_api="openmp").info()[0]["num_threads"] > 1
    fastnn.set_num_threads(10**30)
    assert fastnn.get_num_threads() == most
    with threadpoolctl.threadpool_limits(1):
        assert fastnn.get_num_threads() == 1
    assert fastnn.get_num_threads() == most


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError), (True, TypeError)])
def test_bad_caps(n, error):
    with pytest.raises(error, match="n"):
        fastnn.set_num_threads(n)


@needs_linux
@needs_openmp
def test_the_count_follows_the_environment():
    count = "import fastnn; print(fastnn.get_num_threads())"
    assert output(count, OMP_NUM_THREADS="3") == "3"
    assert output(f"import fastnn; fastnn._cpu.team.set_quota(1); {count}") == "1"
    assert output(f"import fastnn, os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); {count}") == "1"


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "5000 100000"}, 1),
        (
            "4:cpu,cpuacct:/job",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "400000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"},
            4,
        ),
        (
            "5:memory:/x\n4:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("nonsense", {"cpu.max": "1 0"}, None),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, cpus):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(str(tmp_path)) == cpus


def test_same_bits_on_64_threads_and_on_fewer_than_were_asked_for():
    code = "import operations; print(operations.digest((8, 100, 40, 67)))"
    expected = output(code, OMP_NUM_THREADS="1")
    for more in ({}, {"OMP_DYNAMIC": "true"}, {"OMP_THREAD_LIMIT": "3"}, {"OMP_MAX_ACTIVE_LEVELS": "0"}):
        assert output(code, OMP_NUM_THREADS="64", **more) == expected


def test_many_python_threads_at_once():
    x = random((6, 50, 41, 67))
    calls = [bind(name, x) for name in OPERATIONS] * 4
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for call, result in zip(calls, list(pool.map(lambda call: call(), calls)), strict=True):
            assert_same_bits(result, call())


def test_the_gil_is_released():
    x, stop, ticks = np.ones((32, 400_000)), threading.Event(), []
    out = x.copy()

    def tick():
        while not stop.wait(0.001):
            ticks.append(time.perf_counter())

    ticker = threading.Thread(target=tick)
    ticker.start()
    fastnn.set_num_threads(1)
    start = time.perf_counter()
    fastnn.lrn_grad(x, x, axis=0, beta=0.6, out=out)
    end = time.perf_counter()
    stop.set()
    ticker.join()
    margin = (end - start) / 5
    assert any(start + margin < moment < end - margin for moment in ticks)


@needs_own_runtime
@pytest.mark.parametrize("first", ["os", "torch"])
def test_idle_workers_go_to_sleep_and_other_runtimes_are_left_alone(first):
    pytest.importorskip(first)
    code = f"""
        import {first}, os, time, numpy as np, fastnn
        x, spent = np.ones((64, 50000), "f4"), []
        for _ in range(9):
            fastnn.lrn(x, axis=0)
            start = time.process_time()
            time.sleep(0.05)
            spent.append(time.process_time() - start)
        libraries = open("/proc/self/maps").read()
        print(min(spent) < 1e-3, "libgomp.so" in libraries, os.system("test -z $GOMP_SPINCOUNT"))
    """
    assert output(code) == f"True {first == 'torch'} 0"


def test_the_instruction_set_can_be_capped():
    assert "instruction set: baseline" in output("import fastnn; fastnn.show_config()", FASTNN_ISA="baseline")
    assert "FASTNN_ISA='sse9' must be one of" in python("import fastnn", FASTNN_ISA="sse9").stderr


def test_import_needs_only_numpy():
    code = """
        import sys, numpy
        before = set(sys.modules)
        import fastnn
        added = {name.partition(".")[0] for name in set(sys.modules) - before if "cython" not in name}
        print(added - sys.stdlib_module_names - {"numpy"})
    """
    assert output(code) == "{'fastnn'}"


def test_an_unbuilt_checkout_says_what_to_do(tmp_path):
    shutil.copytree(Path(fastnn.__file__).parent, tmp_path / "fastnn", ignore=shutil.ignore_patterns("*.so"))
    assert "pip install -e ." in python("import fastnn", tmp_path).stderr


def test_the_self_check_covers_every_operation():
    printed = output("import runpy; runpy.run_module('fastnn', run_name='__main__')")
    assert "threads:" in printed
    assert {line.split()[0] for line in printed.splitlines() if line.endswith(" ok")} == set(OPERATIONS)
