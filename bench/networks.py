"""The convolutional parts of two networks, and a step of training."""

from collections.abc import Callable

import torch
from torch import nn


def block(*convolution: int, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(*convolution, groups=groups), nn.ReLU()]


def alexnet(groups: int = 2) -> nn.Module:
    def normalised(*convolution: int, groups: int = 1) -> list[nn.Module]:
        return [*block(*convolution, groups=groups), nn.LocalResponseNorm(5, k=2), nn.MaxPool2d(3, 2)]

    layers = [*normalised(3, 96, 11, 4), *normalised(96, 256, 5, 1, 2, groups=groups), *block(256, 384, 3, 1, 1)]
    layers += [*block(384, 384, 3, 1, 1, groups=groups), *block(384, 256, 3, 1, 1, groups=groups)]
    return nn.Sequential(*layers, nn.MaxPool2d(3, 2))


def vgg11() -> nn.Module:
    layers, channels = [], 3
    for widths in [64], [128], [256, 256], [512, 512], [512, 512]:
        for width in widths:
            layers += block(channels, channels := width, 3, 1, 1)
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers)


# By the name in the report: the network, and the shape of its batch.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "AlexNet's convolutions as published, batch 16": (alexnet, (16, 3, 227, 227)),
    "AlexNet's convolutions without its groups, batch 16": (lambda: alexnet(1), (16, 3, 227, 227)),
    "VGG-11's convolutions, batch 4": (vgg11, (4, 3, 224, 224)),
}


def training_step(model: nn.Module, shape: tuple[int, ...]) -> Callable[[], None]:
    images, optimiser = torch.randn(shape), torch.optim.SGD(model.parameters(), 1e-3)

    def step() -> None:
        optimiser.zero_grad()
        model(images).square().mean().backward()
        optimiser.step()

    return step
