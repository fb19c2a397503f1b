"""Forks, spawned processes, and the frameworks that share a process with fastnn."""

import sys

import pytest
from interpreters import needs, needs_fork, needs_linux, output
from operations import digest
from sampling import only_in_full

THREADS = {"OMP_NUM_THREADS": "3"}
FORK, FORKSERVER = (pytest.param(method, marks=needs_fork) for method in ("fork", "forkserver"))


@pytest.fixture(scope="module")
def expected():
    return digest()


@pytest.mark.parametrize("method", [FORK, "spawn", FORKSERVER])
def test_a_child_of_a_process_whose_threads_ran(expected, method):
    is_serial = sys.platform == "darwin" and method != "spawn"
    code = f"""
        import multiprocessing, fastnn, operations
        print(operations.digest())
        with multiprocessing.get_context("{method}").Pool(1) as pool:
            print(pool.apply_async(operations.digest).get(200))
            assert pool.apply(fastnn.get_num_threads) == {1 if is_serial else "fastnn.get_num_threads()"}
        print(operations.digest())
    """
    assert output(code, **THREADS).split() == [expected] * 3


@needs_linux
def test_a_fork_from_c(expected):
    code = """
        import ctypes, os, signal, operations
        operations.digest()
        for generation in range(2):
            if ctypes.PyDLL(None).fork():
                os.wait()
                break
            signal.alarm(100)
            print(operations.digest(), flush=True)
    """
    assert output(code, **THREADS).split() == [expected] * 2


@needs_fork
def test_a_fork_while_other_threads_compute(expected):
    code = """
        import os, threading, operations
        busy = threading.Thread(target=lambda: [operations.digest() for _ in range(5)])
        operations.digest(), busy.start()
        for _ in range(3):
            if os.fork() == 0:
                print(operations.digest(), flush=True), os._exit(0)
            os.wait()
    """
    assert output(code, **THREADS).split() == [expected] * 3


@needs_linux
@pytest.mark.parametrize("imports", ["torch", "fastnn, torch", *only_in_full("torch, fastnn")])
def test_a_fork_after_only_pytorchs_threads_ran(expected, imports):
    needs("torch")
    code = f"""
        import os, signal, {imports}
        torch.ones(1 << 22).exp()
        if os.fork() == 0:
            signal.alarm(200)
            import operations
            print(operations.digest(), flush=True), os._exit(0)
        os.wait()
    """
    assert output(code, **THREADS) == expected


@pytest.mark.parametrize("method", [FORK, *only_in_full("spawn")])
def test_data_loader_workers(tmp_path, method):
    needs("torch")
    (tmp_path / "images.py").write_text(
        "import fastnn, torch\n"
        "from fastnn.compat.torch import local_response_norm\n"
        "class Images(list):\n"
        "    __len__ = lambda self: 4\n"
        "    def __getitem__(self, i):\n"
        "        x = torch.arange(8e5).reshape(2, 40, 100, 100) % (i + 7)\n"
        "        return local_response_norm(x, 5), fastnn.lrn(x, axis=1)\n"
    )
    code = f"""
        import sys; sys.path.append({str(tmp_path)!r})
        import torch, images
        own = [images.Images()[i][0] for i in range(4)]
        loader = torch.utils.data.DataLoader(
            images.Images(), None, num_workers=2, timeout=200, multiprocessing_context="{method}"
        )
        print([all(torch.equal(y, one) for y in pair) for pair, one in zip(loader, own)])
    """
    assert output(code, **THREADS) == str([True] * 4)


WORK = {
    "torch": "assert torch.ones(1 << 22).sum() == 1 << 22",
    "tensorflow": "assert tensorflow.reduce_sum(tensorflow.ones(1 << 22)) == 1 << 22",
    "sklearn.cluster": "assert sklearn.cluster.KMeans(2, n_init=1).fit([[0], [1]] * 2000).inertia_ == 0",
}


@pytest.mark.sampled
@pytest.mark.parametrize("other", WORK)
@pytest.mark.parametrize("imports", ["fastnn, {}", "{}, fastnn"])
def test_either_order_of_imports(expected, other, imports):
    needs(other.partition(".")[0])
    code = f"""
        import {imports.format(other)}, operations
        for _ in range(2):
            {WORK[other]}
            print(operations.digest())
    """
    assert output(code, **THREADS).split() == [expected] * 2


# Workers meet tiles of several forms, and with some arguments a long window, or values that need a wider type.
BUSY = """
    import sys, threading, time
    import numpy as np, fastnn
    x = np.random.default_rng(0).standard_normal((2, 24, 200, 200), "f4")
    wild, bias = x * 1e30, np.ones(24, "f4")

    def gradient(x, size, out=None):
        regions = fastnn.fractional_regions(x.shape, 1.44, axis=(2, 3), overlapping=True)
        grad = np.ones(regions.output_shape(x.shape), "f4")
        return lambda: fastnn.epilogue_grad(grad, x, bias, axis=1, lrn={"size": size}, regions=regions, out=out)
"""


def test_daemon_threads_let_the_interpreter_exit():
    code = """
    def loop(*arguments):
        while True:
            gradient(*arguments)()

    for arguments in (x, 5), (x, 21), (wild, 5):
        threading.Thread(target=loop, args=arguments, daemon=True).start()
    time.sleep(0.3)
    print("done")
    """
    assert [output(BUSY + code, **THREADS) for _ in range(6)] == ["done"] * 6


@pytest.mark.parametrize("arguments", ["x, 5", "x, 21", "wild, 5"])
def test_the_work_goes_on_while_another_thread_holds_the_gil(arguments):
    code = f"""
    out = np.empty_like(x), np.empty_like(bias)
    call, corners = gradient({arguments}, out), memoryview(out[0][:, :, ::199, ::199])
    call()
    finished = corners.tobytes()
    out[0][:] = np.nan
    sys.setswitchinterval(1000)  # so a thread keeps the GIL until it gives it up
    thread = threading.Thread(target=call)
    thread.start()  # which gets it back once the kernel has let go of it
    deadline = time.monotonic() + 60
    while corners.tobytes() != finished and time.monotonic() < deadline:
        pass
    print(corners.tobytes() == finished)
    thread.join()
    """
    assert output(BUSY + code, **THREADS) == "True"
