"""Normalisation, softmax and their gradients, over any axes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastnn._core import dtypes
from fastnn._core.arguments import Ints, Shape, axes_of, flag, integers, real
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import DType, Element, Kind, element_of
from fastnn._core.layout import Order, padded
from fastnn._core.limits import MOST_AXES, scratch_limit
from fastnn._core.plans import NormaliseOptions, NormalisePlan, Phase, Slices
from fastnn._ops.call import Call, Inputs, Options, Result, Run
from fastnn._ops.execution import CACHE
from fastnn._ops.reduce import Reduce
from fastnn._ops.slice_axes import Groups, SliceAxes, same

Views = dict[int, Callable[[Array], Array]]  # what arranges each of the call's arrays that a kernel takes

# The reduction whose state each formula of _math/normalise.hpp starts from, where it cannot hold a slice.
_STATISTICS = {"LayerNorm": "var", "RmsNorm": "euclidean_norm", "Softmax": "logsumexp", "LogSoftmax": "logsumexp"}
_STATISTICS |= {"LayerNormGrad": "var", "RmsNormGrad": "euclidean_norm"}
_FLOAT64 = np.dtype(np.float64)


class Normalise(Call):
    """Its inputs are x or y, and then any of grad, where, scale, bias, states and sums, in this order.

    A call on a part of x has a `phase` and the slices' size. In a Dask chunk, dscale and dbias stay in float64.
    """

    arranges = elementwise = True

    @staticmethod
    def parse(formula: str, axis: Any, eps: Any = 0.0, dtype: Any = None, skipna: Any = False) -> Options:
        if not 0 <= (eps := real("eps", eps)) < math.inf:
            raise ValueError(f"eps={eps} must be finite and not negative")
        return formula, integers("axis", axis), eps, dtypes.requested(dtype), flag("skipna", skipna), (0, 0, False)

    def check(
        self, x: Array, formula: str, axis: Ints, eps: float, dtype: DType | None, skipna: bool, part: Options
    ) -> None:
        self.formula, self.eps, (phase, count, self.is_chunk) = formula, eps, part
        self.dtype = dtypes.result_dtype(dtype, dtypes.floating(x.dtype), Kind.FLOATING, Kind.FLOATING)
        self.shape, self.axes = x.shape, tuple(sorted(axes_of(axis, len(x.shape))))
        self.count = count or math.prod(x.shape[axis] for axis in self.axes)
        self.phase, self.skipna = Phase(phase), skipna and self.source.kind == Kind.FLOATING
        self.chunk_options = self.in_phase(self.phase, is_chunk=True)
        self.check_shapes(x.shape, f"that of {self.names[0]}", "grad")
        self.check_broadcasts(x.shape, "where", "scale", "bias")
        self.affine = {name: one.shape for name, one in self.inputs.items() if name in ("scale", "bias")}
        self.sums_affine = self.is_gradient and bool(self.affine) and self.phase != Phase.SUMS

    def results(self) -> list[Result]:
        if self.phase == Phase.SUMS:
            return [Result((2, *(1 if axis in self.axes else n for axis, n in enumerate(self.shape))), _FLOAT64)]
        sums = [Result(shape, _FLOAT64 if self.is_chunk else self.dtype) for shape in self.affine.values()]
        return [*super().results(), *sums * self.is_gradient]

    def in_phase(self, phase: Phase, is_chunk: bool = False) -> Options:
        part = int(phase), self.count, is_chunk or self.is_chunk
        return self.formula, self.axes, self.eps, self.dtype, self.skipna, part

    def in_passes(self, run: Run, inputs: Inputs, out: Any) -> Any:
        """For slices that cannot be held: their statistics by the reduce engine, a gradient's sums, and then a map."""
        if statistic := _STATISTICS.get(self.formula):
            values = {name: one for name, one in inputs.items() if name in ("x", "where")}
            inputs["states"] = run(Reduce, values, (statistic, self.axes, True, self.dtype, self.skipna, 0, True), None)
        if self.is_gradient:
            inputs["sums"] = run(Normalise, inputs, self.in_phase(Phase.SUMS), None)
        return run(Normalise, inputs, self.in_phase(Phase.GIVEN), out)

    def prepare(self, backend: Backend, order: Order) -> Kernel:
        rank = len(self.shape)
        varying = [{axis for axis, n in enumerate(padded(one, rank)) if n > 1} for one in self.affine.values()]
        if self.sums_affine and varying[0] != varying[-1]:
            return self.by_calls(backend, self.with_bias_apart)
        axes, is_whole = SliceAxes(self.shape, order, (*varying, set())[0], self.sums_affine), self.phase == Phase.WHOLE
        groups = axes.groups(self.axes if is_whole else axes.piece(self.axes), is_whole and backend.holds_slabs)
        most = backend.held // (2 if self.is_gradient else 1)
        if rank == MOST_AXES or (is_whole and not axes.can_hold(self.axes, groups, most)):
            return self.by_calls(backend, self.with_an_axis_less if rank == MOST_AXES else self.in_passes)

        plan, views = self.arranged(axes, groups)
        if self.sums_affine or self.phase == Phase.SUMS:
            return self.with_table(backend, plan, views, axes, groups)
        kernel = backend.prepare(plan)
        if all(view is same for view in views.values()):
            return kernel
        return lambda *arrays: kernel(*[view(arrays[number]) for number, view in views.items()])

    def by_calls(self, backend: Backend, way: Callable[[Run, Inputs, Any], Any]) -> Kernel:
        run, outs = partial(CACHE.compute, backend), slice(len(self.names), None) if self.sums_affine else -1
        return lambda *arrays: way(run, dict(zip(self.names, arrays, strict=False)), arrays[outs])

    def arranged(self, axes: SliceAxes, groups: Groups) -> tuple[NormalisePlan, Views]:
        arrays: dict[str, Any] = self.inputs | ({} if self.phase == Phase.SUMS else {"out": self})
        of_slices = {*axes.long} - {*(groups.lines if groups.slices == Slices.COLUMNS else groups.length)}
        spread = {"scale": set(), "bias": set(), "states": of_slices, "sums": of_slices}
        shapes, types, views = {}, [], {}
        for number, (name, array) in enumerate(arrays.items()):
            if not (name == "bias" and self.is_gradient):
                role = {"y": "x", "grad": "other", "where": "other"}.get(name, name)
                shapes[role], views[number] = axes.view(array.shape, groups, spread.get(name, axes.long))
                types.append(element_of(name, array.dtype))
        return self.plan_for(tuple(types), shapes, groups.slices), views

    def plan_for(self, types: tuple[Element, ...], shapes: dict[str, Shape], slices: Slices) -> NormalisePlan:
        result, root_eps = element_of("the result", self.dtype), math.sqrt(self.eps)
        formula, work = "Nan" * self.skipna + self.formula, dtypes.working_float(self.source, result)
        flat_gain = root_eps and min(1 / root_eps, float(np.finfo(work.name.lower()).max))
        options = NormaliseOptions(self.count, 1 / self.count, root_eps, flat_gain)
        return NormalisePlan("normalise", types, formula, self.phase, work, result, options, shapes, slices)

    def with_table(
        self, backend: Backend, plan: NormalisePlan, views: Views, axes: SliceAxes, groups: Groups
    ) -> Kernel:
        """The kernel leaves parts of the sums, which the reduce engine adds up."""
        run, sums_down = partial(CACHE.compute, backend), axes.sums_down(groups)
        plan = replace(plan, types=(*plan.types, Element.FLOAT64), sums_down=sums_down)
        summed, kept = (groups.lines, groups.length) if sums_down else (groups.length, groups.lines)
        named, parts = [*groups.slabs, *summed[:1], *kept], backend.table_parts(plan)
        shape = 2, *(parts if axis in summed else self.shape[axis] for axis in named)
        cuttable = axes.varying - set(self.axes if self.phase == Phase.WHOLE else ())
        is_large = 8 * math.prod(shape) > 0.8 * scratch_limit(math.prod(self.shape) * self.source.size)
        if self.sums_affine and cuttable and is_large:
            return self.by_calls(backend, partial(self.in_halves, max(cuttable, key=self.shape.__getitem__)))

        with_all_axes = (slice(None), *(slice(None) if axis in named else None for axis in range(len(self.shape))))
        in_order, kernel = (0, *(1 + np.argsort(named)).tolist()), backend.prepare(plan)

        def with_sums(*arrays: Array) -> None:
            table = backend.empty(shape, _FLOAT64)
            kernel(*[view(arrays[number]) for number, view in views.items()], table)
            table = table.transpose(in_order)[with_all_axes]
            if self.phase == Phase.SUMS:
                return _sum_into(run, table, arrays[-1])
            for name, out in zip(self.affine, arrays[-len(self.affine) :], strict=True):
                _sum_into(run, table[int(name == "bias"), ...], out)

        return with_sums

    def with_bias_apart(self, run: Run, inputs: Inputs, out: Any) -> None:
        """A table serves a bias only if that has the axes of scale."""
        del inputs["bias"]
        run(Normalise, inputs, self.options, out[:-1])
        with np.errstate(over="ignore"):
            grad = inputs["grad"]
            _sum_into(run, grad if np.can_cast(grad.dtype, self.dtype) else grad.astype(self.dtype), out[-1])

    def with_an_axis_less(self, run: Run, inputs: Inputs, out: Any) -> Any:
        """For a rank near a library's limit. States and tables have one more axis than x."""
        axis, (formula, _, *options) = self.shape.index(1), self.options
        axes = tuple(one - (one > axis) for one in self.axes if one != axis)
        less = partial(along, axis - len(self.shape), 0)
        out = tuple(map(less, out)) if isinstance(out, tuple) else None if out is None else less(out)
        return run(Normalise, {name: less(one) for name, one in inputs.items()}, (formula, axes, *options), out)

    def in_halves(self, axis: int, run: Run, inputs: Inputs, out: Any) -> None:
        """Where scale is so large that its table would pass the bound on scratch."""
        middle, axis = self.shape[axis] // 2, axis - len(self.shape)
        for half in slice(middle), slice(middle, None):
            parts = tuple(along(axis, half, one) if one.shape[axis] > 1 else one for one in (*inputs.values(), *out))
            run(Normalise, dict(zip(inputs, parts, strict=False)), self.in_phase(self.phase), parts[len(inputs) :])


def along(axis: int, index: Any, array: Array) -> Array:
    """Indexes an axis that counts from the end, if the array has it, or with None would then have it."""
    return array[..., index, *[slice(None)] * (-1 - axis)] if array.ndim + (index is None) >= -axis else array


def _sum_into(run: Run, terms: Array, out: Array) -> None:
    out = out[(None,) * (terms.ndim - out.ndim) + (...,)]
    axes = tuple(axis for axis, length in enumerate(out.shape) if length == 1)
    run(Reduce, {"x": terms}, ("sum", axes, True, dtypes.native(out.dtype)), out)
