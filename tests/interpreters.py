"""Running code in a new interpreter, which can import the tests' helpers."""

import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fastnn._cpu.runtime import threads

needs_openmp = pytest.mark.skipif(threads.openmp_runtime() is None, reason="this build has no OpenMP")
needs_plain_malloc = pytest.mark.skipif("FASTNN_SANITIZE" in os.environ, reason="sanitizers change memory and time")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
CPUS = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs, on Linux")


def needs(*modules):
    """Skips the test without importing them."""
    for module in modules:
        if not importlib.util.find_spec(module):
            pytest.skip(f"{module} is not installed")


def python(code, *paths, **variables):
    """It has only the given OpenMP settings."""
    paths = [*paths, Path(__file__).parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "MKL_"))}
    environment = inherited | variables
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    command = [sys.executable, "-P", "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def output(code, **variables):
    done = python(code, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
