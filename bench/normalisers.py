"""The other libraries' normalisations and softmaxes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cases import Case


def numpy_call(case: Case, library: Any) -> Callable[[], Any] | None:
    """As people spell them."""
    (x, *affine), options = case.arguments()
    along = {"axis": options["axis"], "keepdims": True}

    def softmax() -> Any:
        shares = library.exp(x - x.max(**along))
        return library.divide(shares, shares.sum(**along), out=shares)

    def log_softmax() -> Any:
        gaps = x - x.max(**along)
        return library.subtract(gaps, library.log(library.exp(gaps).sum(**along)), out=gaps)

    return {
        "layer_norm": lambda: (x - x.mean(**along)) / library.sqrt(x.var(**along) + 1e-5) * affine[0] + affine[1],
        "rms_norm": lambda: x / library.sqrt((x * x).mean(**along) + 1e-5) * affine[0],
        "softmax": softmax,
        "log_softmax": log_softmax,
    }.get(case.operation)


def torch_call(case: Case) -> Callable[[], Any]:
    import torch

    layers, name, axis = torch.nn.functional, case.operation.removesuffix("_grad"), case.options["axis"]
    x, *affine = map(torch.from_dlpack, case.arguments()[0][name != case.operation :])
    affine = [one.flatten() for one in affine]
    if "softmax" in name:
        forward = partial(getattr(torch, name), x, axis)
    elif axis == -1:
        forward = partial(getattr(layers, name), x, x.shape[-1:], *affine, eps=1e-5)
    elif 0 in axis:
        forward = partial(layers.batch_norm, x if 1 not in axis else x.movedim(-1, 1), None, None, *affine, True)
    else:
        forward = partial(layers.group_norm, x.flatten(1, 2), x.shape[1], *affine)
    if name == case.operation:
        return forward
    inputs = [one.requires_grad_() for one in (x, *affine)]
    y = forward()
    return partial(torch.autograd.grad, y, inputs, torch.ones_like(y), retain_graph=True)
