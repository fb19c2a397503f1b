"""Whether TensorFlow places an operation in this process, which alone can run our kernels."""

import uuid

from fastnn.compat.tensorflow._operands import Tensor, tf

_MARK = f"fastnn_{uuid.uuid4().hex}"


def is_in_cluster() -> bool:
    """Whether this process can place operations on another task's devices."""
    devices = tf.config.list_logical_devices("CPU")
    return len(devices) > 1 and len({device.name.rpartition("/")[0] for device in devices}) > 1


def runs_on_our_cpu(tensors: list[Tensor]) -> bool:
    """Of an eager operation on these."""
    if not is_in_cluster():
        return bool(tensors[0].device.endswith("CPU:0"))
    in_scope = tf.fill([], 0.0)
    with tf.device(None), tf.device("CPU:0"):
        here = tf.fill([], 0.0).device
    return all(one.device == here for one in (in_scope, *tensors))


def mark() -> Tensor:
    """A variable that only this process's CPU sets. A graph may run on a worker that was unknown when it was traced."""
    with tf.device("CPU:0"):
        return tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=[], shared_name=_MARK)
