"""One suite for every back end: a test that takes `nn` or `device` runs on each of them."""

import gc
import os

# More threads than most machines have cores, so that every machine tests the same splits.
os.environ.setdefault("OMP_NUM_THREADS", "7")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OMP_DYNAMIC", "false")

import hypothesis
import numpy as np
import pytest
import sampling
from devices import DEVICES, OnDevice

import fastnn
from fastnn._cpu import runnable_instruction_sets
from fastnn._cpu.runtime.instruction_sets import INSTRUCTION_SETS
from fastnn._devices import BACKENDS

hypothesis.settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("FASTNN_TEST_EXAMPLES", 150 if sampling.FULL else 50)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(trylast=True)  # after -k and -m, so that the sample covers whatever they select
def pytest_collection_modifyitems(config, items):
    if not sampling.FULL:
        # A case on a back end that may be skipped cannot stand for others.
        dropped = sampling.left_out(items, DEVICES.keys() - {"emulated", *runnable_instruction_sets()})
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would visit all that the frameworks have imported


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    with DEVICES[request.param]() as device:
        yield device


@pytest.fixture(scope="module")
def nn(device):
    """fastnn's functions, taking and giving NumPy arrays but computing on the device."""
    return OnDevice(device)


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def cpu(request):
    """For what only the host's back end does."""
    with DEVICES[request.param]():
        yield BACKENDS[np.ndarray]


@pytest.fixture(autouse=True)
def defaults():
    with np.errstate(all="ignore"):  # the oracle overflows where the inputs are meant to
        yield
    fastnn.set_num_threads(None)
