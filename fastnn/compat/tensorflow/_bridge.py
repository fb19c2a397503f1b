"""Runs functions of arrays on TensorFlow's tensors, eagerly and in graphs."""

import math
import sys
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import fastnn
from fastnn._core.backend import Array
from fastnn.compat._aligned import ALIGNMENT, aligned_empty
from fastnn.compat._errors import also
from fastnn.compat.tensorflow._placement import is_in_cluster, is_marked, mark_our_cpu, runs_on_our_cpu

Name = str | None
Function = Callable[..., Any]
_MODERATE = 1e30  # TensorFlow's pooling is right for values below this, and so not for NaN or inf
_WORTH_SHARING = 1 << 16  # bytes; a smaller result is copied


class Shortcut(NamedTuple):
    """TensorFlow's operations, where they are as right as the kernel and quicker than getting to it."""

    size: int  # of the first operand, below which it holds
    compute: Function
    in_graphs_only: bool = False
    moderate: int | None = None  # the operand whose values must be


class Operation(NamedTuple):
    """Each function gives one array with the dtype of the first operand, or a tuple of that and int64 arrays."""

    kernel: Function | None  # on arrays; None where TensorFlow's own is as good
    own: Function  # the same in TensorFlow's operations: for other devices and tasks, XLA and exported graphs
    gradient: Callable[..., Sequence[Any]] | None  # of (grad, *tensors, *results), for each operand
    shortcut: Shortcut | None = None


def is_below(tensor: Any, size: int) -> bool:
    """As far as its shape is known."""
    count = tensor.shape.num_elements()
    return count is not None and count < size


def apply(tf: Any, operation: Operation, tensors: Sequence[Any], name: Name = None) -> Any:
    if tf.executing_eagerly():
        results = _eagerly(tf, operation, tensors)
    else:
        results = _traced(tf, operation, tensors)
        results[0] = results[0] if name is None else tf.identity(results[0], name)
    return results[0] if len(results) == 1 else tuple(results)


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _eagerly(tf: Any, operation: Operation, tensors: Sequence[Any]) -> list[Any]:
    record = sys.modules["tensorflow.python.eager.record"]  # `tf.custom_gradient` takes longer than a small call
    gradient = operation.gradient
    try:
        if gradient is None or not record.could_possibly_record():
            return _computed(tf, operation, tensors)
        with record.stop_recording():
            results = _computed(tf, operation, tensors)
    except tf.errors.InvalidArgumentError as error:
        raise also(error, ValueError) from None
    except (TypeError, ValueError) as error:
        raise also(tf.errors.InvalidArgumentError(None, None, str(error)), type(error)) from error

    def backward(grad: Any, *_: Any) -> Sequence[Any]:
        return gradient(tf.convert_to_tensor(grad), *tensors, *results)

    record.record_operation("Fastnn", results[:1], list(tensors), backward)
    return results


def _computed(tf: Any, operation: Operation, tensors: Sequence[Any]) -> list[Any]:
    if operation.kernel is None or not runs_on_our_cpu(tf, tensors):
        return _listed(operation.own(*tensors))
    arrays, shortcut = list(map(_array, tensors)), operation.shortcut
    if shortcut and not shortcut.in_graphs_only and 0 < arrays[0].size < shortcut.size:
        values = None if shortcut.moderate is None else arrays[shortcut.moderate]
        if values is None or fastnn.reduce_euclidean_norm(values) < _MODERATE:
            return _listed(shortcut.compute(*tensors))
    return [_tensor(tf, result) for result in _listed(operation.kernel(*arrays))]


def result_like(tf: Any, x: Array, shape: tuple[int, ...]) -> Array:
    """An `out` that TensorFlow can take over without a copy; or None, where that would not pay."""
    return None if tf is None or math.prod(shape) * x.itemsize < _WORTH_SHARING else aligned_empty(shape, x.dtype)


def _array(tensor: Any) -> Array:
    return np.asarray(tensor if tensor.ndim else tensor.numpy())  # a bfloat16 scalar's `__array__` fails


def _tensor(tf: Any, array: Array) -> Any:
    if array.nbytes < _WORTH_SHARING or array.ctypes.data % ALIGNMENT or array.dtype.kind != "f":
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def _traced(tf: Any, operation: Operation, tensors: Sequence[Any]) -> list[Any]:
    gradient = operation.gradient
    if sys.modules["tensorflow.python.saved_model.save_context"].in_save_context():
        return _listed(operation.own(*tensors))

    def forward(*tensors: Any) -> list[Any]:
        return _listed(operation.own(*tensors)) if operation.kernel is None else _either(tf, operation, tensors)

    def with_gradient(*tensors: Any) -> Any:
        results = forward(*tensors)
        return results, lambda grad, *_: gradient(tf.convert_to_tensor(grad), *tensors, *results)  # type: ignore[misc]

    return _listed((tf.custom_gradient(with_gradient) if gradient else forward)(*tensors))


def _either(tf: Any, operation: Operation, tensors: Sequence[Any]) -> list[Any]:
    """The graph holds only TensorFlow's operations, so XLA can compile it and an export serves anywhere. The kernel is
    a second implementation of the same function, which Grappler swaps in where this process runs it on a CPU."""
    interface, specs = f"fastnn_{uuid.uuid4().hex}", [tf.TensorSpec(one.shape, one.dtype) for one in tensors]

    def implementation(body: Function, device: str) -> Any:
        marks = {"api_implements": interface, "api_preferred_device": device}
        function = tf.function(lambda *given: _listed(body(*given)), autograph=False, experimental_attributes=marks)
        return function.get_concrete_function(*specs)

    own = implementation(operation.own, "GPU")  # whose tracing checks the shapes
    known, shortcut = own.structured_outputs, operation.shortcut

    def call_kernel(*given: Any) -> list[Any]:
        results = tf.numpy_function(operation.kernel, given, [one.dtype for one in known])
        return [tf.ensure_shape(result, one.shape) for result, one in zip(_listed(results), known, strict=True)]

    def kernel_if_here(*given: Any) -> Any:
        return tf.cond(is_marked(tf), lambda: call_kernel(*given), lambda: _listed(operation.own(*given)))

    def on_cpu(*given: Any) -> Any:
        if shortcut is None or (given[0].shape.is_fully_defined() and not is_below(given[0], shortcut.size)):
            return kernel_if_here(*given)
        if shortcut.moderate is None and is_below(given[0], shortcut.size):
            return shortcut.compute(*given)
        size = tf.size(given[0], tf.int64)
        suits = (size > 0) & (size < shortcut.size)
        if (number := shortcut.moderate) is not None:
            suits = tf.cond(suits, lambda: tf.reduce_max(tf.abs(given[number])) < _MODERATE, lambda: suits)
        return tf.cond(suits, lambda: _listed(shortcut.compute(*given)), lambda: kernel_if_here(*given))

    runs_own_graphs = isinstance(tf.distribute.get_strategy(), tf.distribute.MultiWorkerMirroredStrategy)
    with tf.init_scope():
        # A Session's graph could be saved with ours, and a worker that has no Python could not even load it.
        if tf.executing_eagerly() and (runs_own_graphs or not is_in_cluster(tf)):
            mark_our_cpu(tf)
            ours = implementation(on_cpu, "CPU")
            ours.add_to_graph()
            own.graph.add_to_collection(interface, (own, ours))  # so they live as long as any graph that calls own
    return _listed(own(*map(tf.stop_gradient, tensors)))  # or a tape would ask for the function's own gradient
