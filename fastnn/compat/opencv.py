"""OpenCV's and Caffe's LRN layer. It needs neither."""

from collections.abc import Sequence
from dataclasses import dataclass

import fastnn
from fastnn._core.arguments import as_tuple, integer, integers, shown
from fastnn._core.backend import Array
from fastnn._dispatch import as_array

__all__ = ["LRNLayer"]
_AXES = {"ACROSS_CHANNELS": (1,), "WITHIN_CHANNEL": (2, 3)}


@dataclass(eq=False, kw_only=True)
class LRNLayer:
    """Normalises NCHW arrays across channels, or in a square within each channel.

    Examples
    --------
    >>> from fastnn.compat.opencv import LRNLayer
    >>> layer = LRNLayer(local_size=3, alpha=1, beta=0.5, bias=0, norm_by_size=False)
    >>> (y,) = layer.forward([np.reshape([3.0, 4.0], (1, 2, 1, 1))])
    >>> y.ravel()
    array([0.6, 0.8])
    """

    norm_region: str = "ACROSS_CHANNELS"
    local_size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0
    norm_by_size: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.norm_region, str) or self.norm_region not in _AXES:
            raise ValueError(f"norm_region={shown(self.norm_region)} must be one of: {', '.join(_AXES)}")
        self.local_size = integer("local_size", self.local_size)
        if self.local_size < 1 or self.local_size % 2 == 0:
            raise ValueError(f"local_size={shown(self.local_size)} must be positive and odd")
        self._normalise([[[[]]]])  # reports a bad parameter now

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        """One result for each input."""
        arrays = [as_array(f"inputs[{number}]", x) for number, x in enumerate(_listed("inputs", inputs))]
        for x in arrays:
            _nchw(x.shape)
        return [self._normalise(x) for x in arrays]

    def flops(self, shapes: Sequence[Sequence[int]]) -> int:
        """OpenCV's count of the operations for inputs of these shapes."""
        size, radius, total = self.local_size, self.local_size // 2, 0
        for batch, channels, height, width in map(_nchw, _listed("shapes", shapes)):
            if self.norm_region == "WITHIN_CHANNEL":
                per_pixel = batch * channels * (2 * size**2 + 2)
            else:
                per_pixel = batch * (2 * min(radius, channels) + 4 * channels)
                if radius < channels:
                    per_pixel += 2 * channels - size
            total += height * width * per_pixel
        return total

    def _normalise(self, x: Array) -> Array:
        size, axis, by_size = self.local_size, _AXES[self.norm_region], self.norm_by_size
        return fastnn.lrn(x, size, axis=axis, alpha=self.alpha, beta=self.beta, bias=self.bias, norm_by_size=by_size)


def _listed(name: str, values: Array) -> Sequence[Array]:
    if not isinstance(values, list | tuple):
        raise TypeError(f"{name} is a {type(values).__name__}, but must be a list")
    return values


def _nchw(shape: Sequence[int]) -> tuple[int, ...]:
    lengths = as_tuple(integers("shape", shape))
    if len(lengths) != 4 or min(lengths) < 0:
        raise ValueError(f"an input has shape {shown(shape)}, but must be NCHW")
    return lengths
