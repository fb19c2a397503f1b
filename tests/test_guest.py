"""Importing or calling fastnn changes no other library's threads or CPUs, and never costs a Ctrl-C."""

import sys

import numpy as np
import pytest
from interpreters import CPUS, needs, needs_linux, needs_openmp, needs_two_cpus, output

import fastnn


def test_no_python_code_runs_when_a_result_is_freed():
    """Python drops an exception that is raised there, a KeyboardInterrupt included."""
    results, events = [fastnn.lrn(np.ones(shape, "f4"), axis=0) for shape in [(3, 3), (16, 1 << 20)]], []
    sys.setprofile(lambda frame, event, _: events.append(event))
    del results
    sys.setprofile(None)
    assert "call" not in events


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no timer that sends a signal")
def test_every_ctrl_c_stops_a_loop():
    code = """
        import signal, time, numpy as np, fastnn
        x, stopped = np.ones((16, 1 << 20), "f4"), 0
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for trial in range(20):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.01 + trial * 0.003)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    fastnn.lrn(x, axis=0) * 2
                time.sleep(0.01)
            except KeyboardInterrupt:
                stopped += 1
        print(stopped)
    """
    assert output(code) == "20"


BINDINGS = {"OMP_PROC_BIND": "close", "OMP_PLACES": "threads", "GOMP_CPU_AFFINITY": " ".join(map(str, CPUS))}


@needs_two_cpus
@needs_openmp
@pytest.mark.parametrize("variable", BINDINGS)
def test_importing_under_a_binding_keeps_the_cpus(variable):
    code = "import os, fastnn; print(sorted(os.sched_getaffinity(0)), fastnn.get_num_threads() > 1)"
    assert output(code, **{variable: BINDINGS[variable]}) == f"{CPUS} True"


@pytest.mark.sampled
@needs_two_cpus
@needs_openmp
@pytest.mark.parametrize("variable", BINDINGS)
@pytest.mark.parametrize("imports", ["torch, fastnn", "fastnn, torch"])
def test_pytorch_and_fastnn_both_keep_their_cores_under_a_binding(variable, imports):
    needs("torch")
    code = f"""
        import os, {imports}
        fastnn.lrn(torch.ones(64, 1 << 16).exp(), axis=0)
        used = set().union(*(os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")))
        print(torch.get_num_threads(), fastnn.get_num_threads(), len(used) > 1)
    """
    theirs, ours, is_spread = output(code, **{variable: BINDINGS[variable]}).split()
    assert (int(theirs) > 1, int(ours) > 1, is_spread) == (True, True, "True")


@needs_linux
@needs_openmp
@pytest.mark.parametrize("imports", ["torch, fastnn", "fastnn, torch"])
def test_pytorchs_workers_are_neither_ended_nor_doubled(imports):
    needs("torch")
    code = f"""
        import os, time, {imports}
        from fastnn.compat.torch import local_response_norm
        x = torch.ones(4, 64, 64, 64)
        x.exp()
        before = set(os.listdir("/proc/self/task"))
        for cap in (None, 2, 1):
            fastnn.set_num_threads(cap)
            local_response_norm(x.exp(), 5), fastnn.lrn(x.exp(), axis=1)
        time.sleep(0.1)
        after = set(os.listdir("/proc/self/task"))
        has_own_workers = "fastnn_kernels.libs" in fastnn._cpu.runtime.threads.openmp_runtime()  # a wheel's libgomp
        print(after >= before if has_own_workers else after == before, torch.get_num_threads())
    """
    assert output(code, OMP_NUM_THREADS="4", MKL_DYNAMIC="false", OMP_DYNAMIC="false") == "True 4"


@needs_linux
@needs_openmp
def test_training_beside_more_pytorch_threads_starts_none_and_imports_no_compiler():
    needs("torch")
    code = """
        import os, sys, threading, torch
        from fastnn.compat.torch import local_response_norm
        x, seen = torch.ones(4, 64, 64, 64, requires_grad=True), []
        def steps(count):
            for _ in range(count):
                local_response_norm(x.exp(), 5).sum().backward()
                seen.append(set(os.listdir("/proc/self/task")))
        torch.set_num_threads(8)
        steps(20)
        torch.set_num_threads(1)
        thread = threading.Thread(target=steps, args=[2])
        thread.start(), thread.join()
        print(len(set().union(*seen) - seen[0] - {str(thread.native_id)}), "torch._dynamo" in sys.modules)
    """
    assert output(code, OMP_DYNAMIC="false") == "0 False"
