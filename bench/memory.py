"""Measures the most memory that tensors take in a training step, and writes the table in the docs."""

import itertools

import torch
from networks import NETWORKS, training_step
from pages import publish, table

from fastnn.compat.torch import accelerate


def peak(model: torch.nn.Module, shape: tuple[int, ...]) -> str:
    step = training_step(model, shape)
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return f"{max(itertools.accumulate(changes)) / 2**20:.0f} MiB"


def main() -> None:
    rows = [
        [name, peak(network(), shape), peak(accelerate(network(), fuse=True), shape)]
        for name, (network, shape) in NETWORKS.items()
    ]
    publish("memory", table(["training step", "without fastnn", "with `fuse=True`"], rows))


if __name__ == "__main__":
    main()
