"""The job of examples/zarr_stack.py, on chunks in memory, beside plain dask.array and scipy.ndimage."""

import dask.array as da
import numpy as np
from scipy import ndimage

import fastnn

SHAPE, WINDOW = (32, 1024, 1024), (3, 9, 9)
REGIONS = fastnn.fractional_regions(SHAPE, 1.44, axis=(1, 2), overlapping=True, rng=0)


def with_fastnn(stack):
    return fastnn.fractional_max_pool(
        fastnn.lrn(stack, WINDOW, axis=(0, 1, 2), alpha=1.0, beta=0.5, dtype="f4"), REGIONS
    )


def with_scipy(stack):
    def normalise(chunk):
        x = chunk.astype("f4")
        return x / np.sqrt(1 + ndimage.uniform_filter(x * x, WINDOW, mode="constant"))

    def pool(chunk):
        for axis, starts in zip(REGIONS.axis, REGIONS.boundaries, strict=True):
            ends = np.minimum(starts[1:], starts[-1] - 1)
            picks = (chunk.take(np.minimum(starts[:-1] + k, ends), axis) for k in range(3))
            chunk = np.maximum(np.maximum(next(picks), next(picks)), next(picks))
        return chunk

    flat = stack.map_overlap(normalise, depth={0: 1}, boundary="none", dtype="f4")
    return flat.map_blocks(pool, chunks=(flat.chunks[0], *REGIONS.output_shape(SHAPE)[1:]), dtype="f4")


def test_stack(measure_in_turn):
    stack = da.from_array(np.random.default_rng(0).integers(0, 4096, SHAPE, "u2"), (4, -1, -1)).persist()
    np.testing.assert_allclose(with_scipy(stack)[:5], with_fastnn(stack)[:5], rtol=1e-4)
    row = f"LRN in a box, then max pooling, on uint16 {SHAPE}"
    measure_in_turn(with_scipy(stack).persist, with_fastnn(stack).persist, "dask", row)
