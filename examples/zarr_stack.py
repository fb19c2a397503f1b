"""Normalises and pools a uint16 Zarr stack into a float32 one, on two workers whose memory it need not fit.

Usage: python examples/zarr_stack.py [--frames N] [folder]

It makes up a stack of N frames of 2 MiB first. By default the stacks go to a temporary folder.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster, progress
from tqdm import trange

import fastnn

SIDE, CHUNK_FRAMES, WORKERS, WORKER_MIB = 1024, 4, 2, 400


def make_stack(path: Path, frames: int) -> None:
    stack = zarr.create_array(path, shape=(frames, SIDE, SIDE), chunks=(CHUNK_FRAMES, SIDE, SIDE), dtype="u2")
    times, rows, columns = np.ogrid[:CHUNK_FRAMES, :SIDE, :SIDE]
    for start in trange(0, frames, CHUNK_FRAMES, desc="making the stack"):
        tiles = (rows // 32 * 97).astype("u2") + (columns // 32 * 31 + (times + start) % 4096).astype("u2")
        stack[start : start + CHUNK_FRAMES] = tiles[: frames - start]


def normalise_and_pool(stack: da.Array) -> da.Array:
    flat = fastnn.lrn(stack, (3, 9, 9), axis=(0, 1, 2), alpha=1.0, beta=0.5, dtype="f4")
    regions = fastnn.fractional_regions(flat.shape, 1.44, axis=(1, 2), overlapping=True, rng=0)
    return fastnn.fractional_max_pool(flat, regions)


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(folder: Path, frames: int) -> None:
    make_stack(folder / "stack.zarr", frames)
    options = {"threads_per_worker": 1, "memory_limit": WORKER_MIB << 20, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=WORKERS, host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        start, stack = time.perf_counter(), da.from_zarr(folder / "stack.zarr")
        job = client.compute(normalise_and_pool(stack).to_zarr(folder / "pooled.zarr", compute=False))
        progress(job)
        client.gather(job)
        seconds, peak = time.perf_counter() - start, max(client.run(peak_mib).values())
        print(f"\n{stack.nbytes >> 20} MiB in {seconds:.0f} s; a worker's peak was {peak:.0f} of {WORKER_MIB} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=160)
    parser.add_argument("folder", type=Path, nargs="?")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.folder or Path(temporary), arguments.frames)
