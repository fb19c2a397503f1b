"""Plans that take several kernels: one launch after another, through arrays in between."""

import itertools
import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.plans import Buffer, Plan, StagedPlan


def prepare(backend: Backend, plan: StagedPlan) -> Kernel:
    spans, forms = plan.spans.tolist(), plan.forms.tolist()

    @lru_cache(64)
    def kernels(form: int) -> list[tuple[Kernel, tuple[int | Buffer, ...]]]:
        return [(backend.prepare(stage.plan), stage.arrays) for stage in plan.stages(form)]

    def run(*arrays: Array) -> None:
        scratch = [backend.empty((plan.buffer_bytes,), np.dtype(np.uint8)) for _ in range(plan.buffers)]

        def view(buffer: Buffer) -> Array:
            packed = scratch[buffer.number].view(buffer.dtype)[: math.prod(buffer.shape)].reshape(buffer.shape)
            return packed[tuple(slice(span.start, span.stop) for span in buffer.kept)]

        for parts in itertools.product(*map(range, plan.counts)):
            tiles = [
                array[tuple(slice(*axis[part]) for axis, part in zip(own, parts, strict=True))]
                for array, own in zip(arrays, spans, strict=True)
            ]
            for kernel, sources in kernels(sum(axis[part] for axis, part in zip(forms, parts, strict=True))):
                kernel(*(view(source) if isinstance(source, Buffer) else tiles[source] for source in sources))

    return run


def after_activation(backend: Backend, plan: Plan) -> Kernel:
    """For a kernel that cannot activate its own input."""
    assert plan.activation
    work = plan.activation.work
    activate = backend.prepare(Plan("activate", (*plan.types[:-1], work), activation=plan.activation))
    kernel, dtype = (
        backend.prepare(replace(plan, types=(work, plan.types[-1]), activation=None)),
        np.dtype(work.name.lower()),
    )

    def run(*arrays: Array) -> None:
        activate(*arrays[:-1], activated := backend.empty(arrays[0].shape, dtype))
        kernel(activated, arrays[-1])

    return run
