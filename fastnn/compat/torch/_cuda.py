"""Where LRN has been measured to win on a GPU. Pooling and fusing have not, so they stay with PyTorch there."""

import torch
from torch import Tensor

from fastnn import _gpu
from fastnn.compat.torch._bridge import is_autocast

# On an H200, a layer of AlexNet's training step costs the host 0.9 ms more and the GPU 87 ps an element less.
# That is even at 10 million elements; this is three times that, and just under the smallest layer that won.
_FEWEST_ELEMENTS = 1 << 25
_LARGEST_SIZE = 11
_DTYPES = (torch.float32, torch.float16)


def lrn_wins(x: Tensor, size: int) -> bool:
    if torch.compiler.is_compiling():  # Inductor fuses LRN with its neighbours, and no such step has been timed
        return False
    if x.numel() < _FEWEST_ELEMENTS or size > _LARGEST_SIZE or not (x.dtype in _DTYPES or is_autocast(x)):
        return False
    is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    return is_dense and not torch.version.hip and _gpu.is_usable(x.device.index)
