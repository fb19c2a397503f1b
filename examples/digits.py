"""Trains a small network with LRN and two kinds of pooling on scikit-learn's digits, before and after `accelerate`."""

import copy
import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

from fastnn.compat.torch import accelerate

EPOCHS, BATCH, HELD_OUT = 8, 50, 397


def network() -> nn.Module:
    def block(channels: int, width: int, pool: nn.Module) -> list[nn.Module]:
        return [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(), nn.LocalResponseNorm(5, alpha=0.1), pool]

    layers = [*block(1, 32, nn.MaxPool2d(2, 1)), *block(32, 64, nn.FractionalMaxPool2d(2, output_ratio=0.6))]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def train(label: str, model: nn.Module, images: torch.Tensor, digits: torch.Tensor) -> float:
    """Returns the accuracy on the images that were held out."""
    torch.manual_seed(1)  # both runs draw the same batches and windows
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    start = time.perf_counter()
    for _ in trange(EPOCHS, desc=label):
        for batch in (HELD_OUT + torch.randperm(len(digits) - HELD_OUT)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), digits[batch]).backward()
            optimiser.step()
    seconds = time.perf_counter() - start
    accuracy = (model(images[:HELD_OUT]).argmax(1) == digits[:HELD_OUT]).float().mean().item()
    print(f"{label}: {accuracy:.1%} right after {seconds:.1f} s")
    return accuracy


def main() -> tuple[float, float]:
    torch.manual_seed(0)
    data, model = load_digits(), network()
    order = torch.randperm(len(data.target))
    images, digits = torch.tensor(data.images / 16).float()[order, None], torch.tensor(data.target)[order]
    fused = accelerate(copy.deepcopy(model), fuse=True)  # each ReLU and LRN, and the MaxPool2d, become one pass
    return train("PyTorch", model, images, digits), train("fastnn", fused, images, digits)


if __name__ == "__main__":
    main()
