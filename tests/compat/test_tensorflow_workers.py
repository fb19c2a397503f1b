"""The drop-in in a cluster on this machine. A process cannot leave one, so each scenario has a new interpreter."""

import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from arrays import random
from interpreters import python
from sampling import only_in_full

from fastnn.compat import tensorflow as ours

tf = pytest.importorskip("tensorflow")
from test_tensorflow import THEIRS, assert_agree  # noqa: E402

X = 1 + random((4, 130, 130, 16)) / 1000  # large enough for each of our kernels
HUGE = np.full((1, 40, 40, 3), 1e20, "f4")  # whose LRN is 0 or NaN in TensorFlow's own code
WORKERS = ["/job:worker/replica:0/task:0/device:CPU:0", "/job:worker/replica:0/task:1/device:CPU:0"]
SERVE = (
    "import sys, tensorflow as tf; server = tf.distribute.Server({}, 'worker', {}); print(flush=True); sys.stdin.read()"
)


def every_operation(nn, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        results = [nn.lrn(x, 1), nn.bias_add(x, [1.0] * 16)]
        results += [pool(x, [1, 1.2, 1.2, 1], seed=1)[0] for pool in (nn.fractional_max_pool, nn.fractional_avg_pool)]
        results += [
            reduce(x, 3) for reduce in (nn.reduce_sum, nn.reduce_mean, nn.reduce_prod, nn.reduce_euclidean_norm)
        ]
    return results, tape.gradient(results, x), nn.raw_ops.BiasAddGrad(out_backprop=tf.round(x))


def on(device, function, *arguments):
    with tf.device(device):
        return function(*arguments)


def addresses(count):
    sockets = [socket.create_server(("localhost", 0)) for _ in range(count)]
    found = [f"localhost:{one.getsockname()[1]}" for one in sockets]
    for one in sockets:
        one.close()
    return found


def start_worker(cluster, task):
    """It ends with this process, when its input does."""
    command = [sys.executable, "-c", SERVE.format(cluster, task)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def resolver(cluster, **task):
    return tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec(cluster), rpc_layer="grpc", **task)


def placed_on_workers():
    cluster = {"worker": addresses(2)}
    _server, process = tf.distribute.Server(cluster, "worker", 0), start_worker(cluster, 1)
    expected, spec = every_operation(THEIRS, tf.constant(X)), tf.TensorSpec(X.shape)
    step = partial(every_operation, ours)
    early = tf.function(step, autograph=False).get_concrete_function(spec)
    early_in_scope = tf.function(partial(on, WORKERS[0], step), autograph=False).get_concrete_function(spec)
    assert_agree(early(tf.constant(X)), expected)

    process.stdout.readline()
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster))
    late = tf.function(step, autograph=False)
    assert_agree(early_in_scope(tf.constant(X)), expected)
    for worker in WORKERS:  # TensorFlow cannot start an early function itself on one
        local, remote = tf.constant(X), on(worker, tf.identity, X)
        for function in (step, late):
            assert_agree(on(worker, function, local), expected)
            assert_agree(function(remote), expected)
        assert_agree(early(remote), expected)
        for function in (late, early):
            assert_agree(tf.function(partial(on, worker, function), autograph=False)(local), expected)
        assert on(worker, ours.lrn, local).device == worker
    assert np.all(ours.lrn(tf.constant(HUGE)) > 0.5)


def under_a_parameter_server():
    cluster = {"worker": addresses(1), "ps": addresses(1)}
    _servers = [tf.distribute.Server(cluster, job, 0) for job in cluster]
    strategy = tf.distribute.ParameterServerStrategy(resolver(cluster))
    with strategy.scope():
        x = tf.Variable(X)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

    def step(nn):
        return tf.function(lambda: strategy.run(lambda: every_operation(nn, tf.identity(x))), autograph=False)

    assert_agree(*(coordinator.schedule(step(nn)).fetch() for nn in (ours, THEIRS)))


def under_mirrors():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        x = tf.Variable(X)

    def step():
        return strategy.experimental_local_results(strategy.run(lambda: every_operation(ours, tf.identity(x))))

    for function in (step, tf.function(step, autograph=False)):
        assert_agree(function(), [every_operation(THEIRS, tf.constant(X))] * 2)
    assert_agree(ours.reduce_max(x, 0), X.max(0))


def under_mirrored_workers():
    """The other worker only has to be there."""
    cluster = {"worker": addresses(2)}
    join = f"import sys, test_tensorflow_workers as t; strategy = t.mirrored_worker({cluster}, 1); sys.stdin.read()"
    _process = subprocess.Popen([sys.executable, "-c", join], stdin=subprocess.PIPE)
    strategy = mirrored_worker(cluster, 0)

    def step(x):
        return every_operation(ours, x), ours.lrn(tf.constant(HUGE))

    for function in (strategy.run, tf.function(strategy.run, autograph=False)):
        assert_agree(function(step, [tf.constant(X)]), [every_operation(THEIRS, tf.constant(X)), ours.lrn(HUGE)])


def mirrored_worker(cluster, task):
    return tf.distribute.MultiWorkerMirroredStrategy(resolver(cluster, task_type="worker", task_id=task))


@pytest.mark.parametrize(
    "scenario", [placed_on_workers, *only_in_full(under_mirrors, under_a_parameter_server, under_mirrored_workers)]
)
def test_a_cluster_gives_tensorflows_values(scenario):
    code = f"""
        import faulthandler, os, test_tensorflow_workers
        faulthandler.dump_traceback_later(240, exit=True)
        test_tensorflow_workers.{scenario.__name__}()
        os._exit(0)  # a server cannot be stopped
    """
    done = python(code, Path(__file__).parent)
    assert done.returncode == 0, done.stderr[-2500:]
