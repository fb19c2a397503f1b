"""Running code in a new interpreter, which can import the tests' helpers."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fastnn._cpu import team

needs_openmp = pytest.mark.skipif(team.openmp_runtime() is None, reason="this build has no OpenMP")
needs_own_runtime = pytest.mark.skipif(
    not Path(team.__file__).with_name("libgomp-f.so").exists(), reason="not built by GCC on Linux"
)
needs_plain_malloc = pytest.mark.skipif("FASTNN_SANITIZE" in os.environ, reason="AddressSanitizer cannot keep to a cap")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def python(code, *paths, **variables):
    """It has only the given OpenMP settings."""
    paths = [*paths, Path(__file__).parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")} | variables
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    command = [sys.executable, "-P", "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def output(code, **variables):
    done = python(code, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
