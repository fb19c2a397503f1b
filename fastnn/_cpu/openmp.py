"""Loads the module that starts threads, and with it the OpenMP runtime.

By default, libgomp's idle workers spin for milliseconds, on cores that ONNX Runtime or BLAS may want next. It reads how
long to spin once, as it loads, so the variable is set for that moment. The build gives fastnn a copy of libgomp under
another name, so no other library sees the setting.
"""

import os
from importlib.util import find_spec

__all__ = ["team"]
_SPINS = "4000"  # about 0.1 ms, which spans the gap between two calls in a row

_package = os.path.dirname(__file__)
if find_spec("fastnn._cpu.team") is None:
    raise ImportError(
        f"fastnn's kernels are not built in {os.path.dirname(_package)}. To use this checkout, run "
        "`pip install -e .` in it. To use a copy made by `pip install .`, start Python in another directory."
    )

from fastnn._cpu import team  # noqa: E402

_is_ours_to_set = not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & {*os.environ}
if _is_ours_to_set:
    os.putenv("GOMP_SPINCOUNT", _SPINS)
try:
    team.load_own_runtime(f"{_package}/libgomp-f.so")
finally:
    if _is_ours_to_set:
        os.unsetenv("GOMP_SPINCOUNT")
os.register_at_fork(before=team.before_fork, after_in_child=team.after_fork_in_child)
