"""Plans that take several kernels: one launch after another, through arrays in between."""

import itertools
import math
from dataclasses import replace

import numpy as np

from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.plans import Buffer, Plan, StagedPlan


def prepare(backend: Backend, plan: StagedPlan) -> Kernel:
    buffers, buffer_bytes = plan.scratch()
    launches = []
    for stages, boxes in plan.groups:
        kernels = [(backend.prepare(stage.plan), stage.arrays) for stage in stages]
        launches += [(kernels, list(itertools.starmap(slice, spans))) for spans in boxes.tolist()]

    def run(*arrays: Array) -> None:
        scratch = [backend.empty((buffer_bytes,), np.dtype(np.uint8)) for _ in range(buffers)]

        def view(buffer: Buffer) -> Array:
            packed = scratch[buffer.number][: math.prod(buffer.shape) * buffer.dtype.itemsize].view(buffer.dtype)
            return packed.reshape(buffer.shape)[tuple(slice(span.start, span.stop) for span in buffer.box)]

        for kernels, slices in launches:
            remaining = iter(slices)
            boxes = [array[tuple(itertools.islice(remaining, array.ndim))] for array in arrays]
            for kernel, sources in kernels:
                kernel(*(view(source) if isinstance(source, Buffer) else boxes[source] for source in sources))

    return run


def after_activation(backend: Backend, plan: Plan) -> Kernel:
    """For a kernel that cannot activate its own input."""
    assert plan.activation
    work = plan.activation.work
    activate = backend.prepare(replace(plan.activation, types=(*plan.types[:-1], work)))
    kernel = backend.prepare(replace(plan, types=(work, plan.types[-1]), activation=None))
    dtype = np.dtype(work.name.lower())

    def run(*arrays: Array) -> None:
        activate(*arrays[:-1], activated := backend.empty(arrays[0].shape, dtype))
        kernel(activated, arrays[-1])

    return run
