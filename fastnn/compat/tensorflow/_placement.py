"""Whether TensorFlow places an operation in this process, which alone can run our kernels."""

import uuid
from collections.abc import Sequence
from typing import Any

_MARK = f"fastnn_{uuid.uuid4().hex}"


def is_in_cluster(tf: Any) -> bool:
    """Whether this process can place operations on another task's devices."""
    devices = tf.config.list_logical_devices("CPU")
    return len(devices) > 1 and len({device.name.rpartition("/")[0] for device in devices}) > 1


def runs_on_our_cpu(tf: Any, tensors: Sequence[Any]) -> bool:
    """Of an eager operation on these."""
    if not is_in_cluster(tf):
        return bool(tensors[0].device.endswith("CPU:0"))
    in_scope = tf.fill([], 0.0)
    with tf.device(None), tf.device("CPU:0"):
        here = tf.fill([], 0.0).device
    return all(one.device == here for one in (in_scope, *tensors))


def mark_our_cpu(tf: Any) -> None:
    """With a variable, which lasts as long as the device."""
    with tf.device(None):
        tf.raw_ops.AssignVariableOp(resource=_mark(tf), value=True)


def is_marked(tf: Any) -> Any:
    """A tensor that says where a graph runs, which may be a worker that was unknown when it was traced."""
    return tf.raw_ops.VarIsInitializedOp(resource=_mark(tf))


def _mark(tf: Any) -> Any:
    with tf.device("CPU:0"):
        return tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=[], shared_name=_MARK)
