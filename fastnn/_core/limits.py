"""The limits that docs/operations.md and docs/accuracy.md state."""

import numpy as np

MOST_AXES = 64 if np.lib.NumpyVersion(np.__version__).major >= 2 else 32  # NumPy's limit on the rank
LONGEST_POOLED_AXIS = 2**28
MOST_QUANTILES = 2**24


def scratch_limit(input_bytes: int) -> int:
    """For a kernel. The rest of the promised 16 MiB is for the objects round it."""
    return (15 << 20) + input_bytes // 20
