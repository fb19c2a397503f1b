"""Whole models, unchanged and with fastnn's drop-ins."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from fastnn.compat.onnx import InferenceSession
from fastnn.compat.torch import accelerate


def alexnet_convolutions(groups):
    def block(*convolution, **options):
        return [nn.Conv2d(*convolution, **options), nn.ReLU()]

    def normalised(*convolution, **options):
        return [*block(*convolution, **options), nn.LocalResponseNorm(5, k=2), nn.MaxPool2d(3, 2)]

    layers = [*normalised(3, 96, 11, 4), *normalised(96, 256, 5, 1, 2, groups=groups), *block(256, 384, 3, 1, 1)]
    layers += [*block(384, 384, 3, 1, 1, groups=groups), *block(384, 256, 3, 1, 1, groups=groups)]
    return nn.Sequential(*layers, nn.MaxPool2d(3, 2))


def training_step(model):
    images, optimiser = torch.randn(16, 3, 227, 227), torch.optim.SGD(model.parameters(), 1e-3)

    def step():
        optimiser.zero_grad()
        model(images).square().mean().backward()
        optimiser.step()

    return step


@pytest.mark.parametrize(("groups", "variant"), [(2, "as published"), (1, "without its groups")])
def test_training_step(measure_in_turn, groups, variant):
    model = alexnet_convolutions(groups)
    steps = map(training_step, (model, accelerate(copy.deepcopy(model))))
    measure_in_turn(*steps, "models", f"PyTorch, training step of AlexNet's convolutions {variant}, batch 16")


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_fractional_pooling(measure_in_turn, layout):
    x = torch.randn(16, 96, 60, 60).contiguous(memory_format=getattr(torch, layout)).requires_grad_()

    def both_ways(layer):
        grad = torch.ones_like(layer(x))
        return lambda: torch.autograd.grad(layer(x), x, grad)

    layer = nn.FractionalMaxPool2d(2, output_ratio=0.7)
    row = f"PyTorch, fractional pooling forward and backward, {layout.removesuffix('_format')}"
    measure_in_turn(both_ways(layer), both_ways(accelerate(copy.copy(layer))), "models", row)


@pytest.mark.parametrize("column", ["unchanged", "fastnn"])
@pytest.mark.parametrize("name", ["bvlc_alexnet", "zfnet512", "inception_v1"])
def test_onnx_model(measure, column, name):
    path = Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx"
    session = (InferenceSession if column == "fastnn" else onnxruntime.InferenceSession)(path)
    feed = {value.name: np.random.default_rng(0).random(value.shape, np.float32) for value in session.get_inputs()}
    measure(partial(session.run, None, feed), "models", f"ONNX Runtime, {name}", column)
