"""Whole models, unchanged and with fastnn's drop-ins."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from networks import NETWORKS, training_step
from torch import nn

from fastnn.compat.onnx import InferenceSession
from fastnn.compat.torch import accelerate


@pytest.mark.parametrize(("name", "fuse"), [(next(iter(NETWORKS)), False), *((name, True) for name in NETWORKS)])
def test_training_step(measure_in_turn, name, fuse):
    network, shape = NETWORKS[name]
    model = network()
    steps = (training_step(one, shape) for one in (model, accelerate(copy.deepcopy(model), fuse=fuse)))
    measure_in_turn(*steps, "models", f"PyTorch{' with `fuse=True`' * fuse}, training step of {name}")


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_fractional_pooling(measure_in_turn, layout):
    x = torch.randn(16, 96, 60, 60).contiguous(memory_format=getattr(torch, layout)).requires_grad_()

    def both_ways(layer):
        grad = torch.ones_like(layer(x))
        return lambda: torch.autograd.grad(layer(x), x, grad)

    layer = nn.FractionalMaxPool2d(2, output_ratio=0.7)
    row = f"PyTorch, fractional pooling forward and backward, {layout.removesuffix('_format')}"
    measure_in_turn(both_ways(layer), both_ways(accelerate(copy.copy(layer))), "models", row)


@pytest.mark.parametrize("name", ["bvlc_alexnet", "zfnet512", "inception_v1"])
def test_onnx_model(measure_in_turn, name):
    path = Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx"
    sessions = onnxruntime.InferenceSession(path), InferenceSession(path)
    feed = {value.name: np.random.default_rng(0).random(value.shape, np.float32) for value in sessions[0].get_inputs()}
    runs = (partial(session.run, None, feed) for session in sessions)
    measure_in_turn(*runs, "models", f"ONNX Runtime, {name}", share_threads=False)
