"""Threads, instruction sets and the command line."""

import concurrent.futures
import importlib.metadata
import os
import re
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from arrays import assert_same_bits, random
from interpreters import needs_linux, needs_openmp, output, python
from operations import OPERATIONS, PAIRS, bind

import fastnn
from fastnn._system import cpu_quota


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


def test_a_wheel_has_threads_and_the_licences_of_what_it_bundles():
    if "FASTNN_TEST_WHEEL" not in os.environ:
        pytest.skip("only for a repaired wheel")
    assert fastnn.get_num_threads() > 1
    files = {file.name for file in importlib.metadata.files("fastnn-kernels")}
    bundled = {re.match("[a-z]+", name)[0] for name in files if re.match(r"lib.*\.(so|dll|dylib)", name)}
    assert bundled == ({"libgomp"} if sys.platform == "linux" else set())
    linked = {"linux": ["gcc-runtime"], "win32": ["gcc-runtime", "mingw-w64"], "darwin": []}[sys.platform]
    assert {f"LICENSE-{name}.txt" for name in linked} <= files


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
    fastnn.set_num_threads(1)
    with pytest.raises(error, match=rf"^n\b(={n} must be at least 1| must be an integer, not {n}$)"):
        fastnn.set_num_threads(n)
    assert fastnn.get_num_threads() == 1


@needs_openmp
def test_threadpool_limits_hold_for_the_thread_that_sets_them_and_the_cap_for_all():
    def limited(threads):
        with threadpoolctl.threadpool_limits(threads):
            return fastnn.get_num_threads()

    most = fastnn.get_num_threads()
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        others = other.submit(fastnn.get_num_threads).result()
        assert (other.submit(limited, 2).result(), fastnn.get_num_threads()) == (2, most)
        with threadpoolctl.threadpool_limits(1):
            assert other.submit(fastnn.get_num_threads).result() == others > 1
        fastnn.set_num_threads(1)
        assert other.submit(limited, 2).result() == 1


@needs_linux
@needs_openmp
def test_the_count_follows_the_environment():
    count = "import fastnn; print(fastnn.get_num_threads())"
    assert output(count, OMP_NUM_THREADS="3") == "3"
    assert output(f"import fastnn; fastnn._cpu.runtime.threads.configure(1, 0, False); {count}") == "1"
    assert output(f"import fastnn, os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); {count}") == "1"


VERSION_2 = "/ /cg rw - cgroup2 cgroup2 rw"
VERSION_1 = "/ /cg rw shared:9 - cgroup cgroup rw,cpu,cpuacct"


@needs_linux
@pytest.mark.parametrize(
    ("groups", "mount", "quotas", "cpus"),
    [
        ("0::/", VERSION_2, {"cg": 150000}, 2),
        ("0::/", VERSION_2, {"cg": "max"}, None),
        ("0::/a/b", VERSION_2, {"cg/a/b": 800000, "cg/a": 300000}, 3),
        ("0::/not/mounted", VERSION_2, {"cg": 5000}, 1),
        ("0::/my job", r"/ /c\040g rw - cgroup2 none rw", {"c g/my job": 200000}, 2),
        ("4:cpu,cpuacct:/job", VERSION_1, {"cg/job": 400000}, 4),
        ("5:cpuset:/x\n4:cpu,cpuacct:/a/b c", VERSION_1, {"cg/a/b c": -1, "cg/a": 200000, "cg/x": 1}, 2),
        ("4:cpu:/docker/1/inner", "/docker/1 /cg rw - cgroup cgroup rw,cpu", {"cg/inner": 300000, "cg": -1}, 3),
        ("4:cpu:/", VERSION_1, {"cg": -1}, None),
        ("nonsense", VERSION_2, {"cg": 1}, None),
    ],
)
def test_cgroup_quotas(tmp_path, groups, mount, quotas, cpus):
    files = {"proc/self/cgroup": groups, "proc/self/mountinfo": f"1 1 0:1 / / rw - ext4 disk rw\n2 1 0:2 {mount}"}
    for folder, quota in quotas.items():
        if "cgroup2" in mount:
            files[f"{folder}/cpu.max"] = f"{quota} 100000"
        else:
            files |= {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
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


def test_workers_do_not_pile_up_as_calling_threads_come_and_go():
    code = """
        import threading, numpy as np, psutil, fastnn
        x, before = np.ones((6, 50, 41, 67), "f4"), psutil.Process().num_threads()
        for _ in range(60):
            caller = threading.Thread(target=lambda: fastnn.lrn(x, axis=1))
            caller.start(), caller.join()
        print(psutil.Process().num_threads() - before)
    """
    assert int(output(code, OMP_NUM_THREADS="4", OMP_DYNAMIC="false")) < 30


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


@pytest.mark.skipif("FASTNN_SANITIZE" in os.environ, reason="that build may lack the baseline")
def test_the_instruction_set_can_be_capped():
    assert "instruction set: baseline" in output("import fastnn; fastnn.show_config()", FASTNN_ISA="baseline")
    assert "FASTNN_ISA='sse9' must be one of" in python("import fastnn", FASTNN_ISA="sse9").stderr


def test_import_needs_only_numpy():
    code = """
        import sys, numpy
        before = set(sys.modules)
        import fastnn
        added = {name.partition(".")[0] for name in set(sys.modules) - before if "cython" not in name}
        print(added - sys.stdlib_module_names - {"numpy", "_missing_stdlib_info"})
    """
    assert output(code) == "{'fastnn'}"


def test_an_unbuilt_checkout_says_what_to_do(tmp_path):
    shutil.copytree(Path(fastnn.__file__).parent, tmp_path / "fastnn", ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    assert "pip install -e ." in python("import fastnn", tmp_path).stderr


def test_the_self_check_covers_every_operation():
    printed = output("import runpy; runpy.run_module('fastnn', run_name='__main__')")
    assert "threads:" in printed
    assert {line.split()[0] for line in printed.splitlines() if line.endswith(" ok")} == {
        *OPERATIONS,
        *PAIRS,
        "epilogue_grad",
        "layer_norm_grad",
        "rms_norm_grad",
    }
