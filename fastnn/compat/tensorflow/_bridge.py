"""Runs an operation on arrays, or on TensorFlow's tensors: eagerly and in graphs."""

import math
import sys
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastnn import reduce_euclidean_norm
from fastnn._core.arguments import Shape
from fastnn._core.backend import Array
from fastnn.compat._aligned import ALIGNMENT, aligned_empty
from fastnn.compat._errors import also
from fastnn.compat.tensorflow._operands import Tensor, cast, holds_tensor, tf
from fastnn.compat.tensorflow._placement import is_in_cluster, mark, runs_on_our_cpu

Name = str | None
Function = Callable[..., Any]
SMALL_SUM = 1 << 16  # elements, which TensorFlow reduces in the time that it takes to reach a kernel of ours
_MODERATE = 1e30  # TensorFlow's pooling is right for values below this, and so not for NaN or inf
_WORTH_SHARING = 1 << 16  # bytes; a smaller result is copied


class Operation(NamedTuple):
    """`kernel` and `own` give one array with the dtype of the first operand, or a tuple of that and int64 arrays.

    On a small tensor, `own` is done before the kernel is reached, and serves wherever it is as right. If there is a
    `moderate` operand, that is where its values are moderate. If not, it is in float64, which only pays in a graph.
    """

    kernel: Function | None  # of `new_out` and arrays; None where TensorFlow's own is as good
    own: Function  # the same in TensorFlow's operations: for other devices and tasks, XLA and exported graphs
    gradient: Function | None  # of (grad, *tensors, *results), for each operand
    small: int = 0  # a tensor is small below so many elements
    moderate: int | None = None


def apply(operation: Operation, operands: list[Array], name: Name = None) -> Any:
    if operation.kernel and not holds_tensor(operands[0]):
        return operation.kernel(lambda shape, dtype: None, *operands)
    if tf.executing_eagerly():
        results = _eagerly(operation, operands)
    else:
        results = _traced(operation, operands)
        results[0] = results[0] if name is None else tf.identity(results[0], name)
    return results[0] if len(results) == 1 else tuple(results)


def is_below(x: Tensor, size: int) -> bool:
    """As far as its shape is known."""
    count = x.shape.num_elements()
    return count is not None and count < size


def in_float64(function: Function, *tensors: Tensor) -> Tensor:
    dtype = tensors[0].dtype
    wide = tf.complex128 if dtype.is_complex else tf.float64 if dtype.is_floating else dtype
    return cast(function(*(cast(one, wide) for one in tensors)), dtype)


def gradient_of(function: Function, grad: Tensor, *tensors: Tensor) -> list[Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        result = function(*tensors)
    return list(tape.gradient(result, tensors, grad))


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _new_out(shape: Shape, dtype: Any) -> Array:
    """One that TensorFlow can take over without a copy; or None, where that would not pay."""
    return None if math.prod(shape) * dtype.itemsize < _WORTH_SHARING else aligned_empty(shape, dtype)


def _eagerly(operation: Operation, tensors: list[Tensor]) -> list[Tensor]:
    record = sys.modules["tensorflow.python.eager.record"]  # `tf.custom_gradient` takes longer than a small call
    gradient = operation.gradient
    try:
        if gradient is None or not record.could_possibly_record():
            return _computed(operation, tensors)
        with record.stop_recording():
            results = _computed(operation, tensors)
    except tf.errors.InvalidArgumentError as error:
        raise also(error, ValueError) from None
    except (TypeError, ValueError) as error:
        raise also(tf.errors.InvalidArgumentError(None, None, str(error)), type(error)) from error
    record.record_operation("Fastnn", results[:1], tensors, partial(_backward, gradient, tensors, results))
    return results


def _backward(gradient: Function, tensors: list[Tensor], results: list[Tensor], grad: Tensor, *_: Tensor) -> Any:
    return gradient(tf.convert_to_tensor(grad), *tensors, *results)


def _computed(operation: Operation, tensors: list[Tensor]) -> list[Tensor]:
    kernel, own, _, small, moderate = operation
    if kernel is None or not runs_on_our_cpu(tensors):
        return _listed(own(*tensors))
    arrays = [np.asarray(one if one.ndim else one.numpy()) for one in tensors]  # a bfloat16 scalar's `__array__` fails
    if moderate is not None and 0 < arrays[0].size < small and reduce_euclidean_norm(arrays[moderate]) < _MODERATE:
        return _listed(own(*tensors))
    return list(map(_taken_over, _listed(kernel(_new_out, *arrays))))


def _taken_over(array: Array) -> Tensor:
    if array.nbytes < _WORTH_SHARING or array.ctypes.data % ALIGNMENT or array.dtype.kind != "f":
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def _traced(operation: Operation, tensors: list[Tensor]) -> list[Tensor]:
    if sys.modules["tensorflow.python.saved_model.save_context"].in_save_context():
        return _listed(operation.own(*tensors))

    def forward(*tensors: Tensor) -> Any:
        results = _listed(operation.own(*tensors) if operation.kernel is None else _either(operation, *tensors))
        if operation.gradient is None:
            return results
        return results, partial(_backward, operation.gradient, list(tensors), results)

    return _listed((tf.custom_gradient(forward) if operation.gradient else forward)(*tensors))


def _either(operation: Operation, *tensors: Tensor) -> Any:
    """The graph holds only TensorFlow's operations, so XLA can compile it and an export serves anywhere. The kernel is
    a second implementation of the same function, which Grappler swaps in where this process runs it on a CPU."""
    interface, specs = f"fastnn_{uuid.uuid4().hex}", [tf.TensorSpec(one.shape, one.dtype) for one in tensors]

    def implementation(body: Function, device: str) -> Any:
        marks = {"api_implements": interface, "api_preferred_device": device}
        function = tf.function(lambda *given: _listed(body(*given)), autograph=False, experimental_attributes=marks)
        return function.get_concrete_function(*specs)

    own = implementation(operation.own, "GPU")  # whose tracing checks the shapes
    runs_own_graphs = isinstance(tf.distribute.get_strategy(), tf.distribute.MultiWorkerMirroredStrategy)
    with tf.init_scope():
        # A Session's graph could be saved with ours, and a worker that has no Python could not even load it.
        if tf.executing_eagerly() and (runs_own_graphs or not is_in_cluster()):
            with tf.device(None):
                tf.raw_ops.AssignVariableOp(resource=mark(), value=True)
            ours = implementation(partial(_on_cpu, operation, own.structured_outputs), "CPU")
            ours.add_to_graph()
            own.graph.add_to_collection(interface, (own, ours))  # so they live as long as any graph that calls own
    return own(*map(tf.stop_gradient, tensors))  # or a tape would ask for the function's own gradient


def _on_cpu(operation: Operation, like: list[Tensor], *tensors: Tensor) -> Any:
    """The second implementation, whose results must be `like` those of the first."""
    kernel, own, _, small, moderate = operation
    assert kernel is not None

    def by_kernel() -> list[Tensor]:
        results = tf.numpy_function(partial(kernel, _new_out), tensors, [one.dtype for one in like])
        return [tf.ensure_shape(result, one.shape) for result, one in zip(_listed(results), like, strict=True)]

    def if_large() -> Any:
        return tf.cond(tf.raw_ops.VarIsInitializedOp(resource=mark()), by_kernel, lambda: _listed(own(*tensors)))

    def if_small() -> list[Tensor]:
        return _listed(in_float64(own, *tensors) if moderate is None else own(*tensors))

    if not small or (tensors[0].shape.is_fully_defined() and not is_below(tensors[0], small)):
        return if_large()
    if moderate is None and is_below(tensors[0], small):
        return if_small()
    size = tf.size(tensors[0], tf.int64)
    suits = (size > 0) & (size < small)
    if moderate is not None:
        suits = tf.cond(suits, lambda: tf.nn.l2_loss(tensors[moderate]) < _MODERATE, lambda: suits)
    return tf.cond(suits, if_small, if_large)
