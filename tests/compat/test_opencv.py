import numpy as np
import pytest
from arrays import random

from fastnn.compat.opencv import LRNLayer

cv2 = pytest.importorskip("cv2")


@pytest.mark.parametrize("norm_region", ["ACROSS_CHANNELS", "WITHIN_CHANNEL"])
@pytest.mark.parametrize("norm_by_size", [0, 1])
@pytest.mark.parametrize("local_size", [3, 9])
def test_results(device, norm_region, norm_by_size, local_size):
    options = {
        "norm_region": norm_region,
        "norm_by_size": norm_by_size,
        "local_size": local_size,
        "alpha": 0.7,
        "bias": 2.0,
    }
    layer, inputs = LRNLayer(**options), [random((2, 13, 7, 9)), random((1, 3, 10, 11))]
    halves = layer.forward([device.put(x.astype("f2")) for x in inputs])
    for x, y, half in zip(inputs, layer.forward(list(map(device.put, inputs))), halves, strict=True):
        net = cv2.dnn.Net()
        net.addLayerToPrev("lrn", "LRN", cv2.CV_32F, options)
        net.setInput(x)
        np.testing.assert_allclose(device.get(y), net.forward(), rtol=1e-5)
        np.testing.assert_allclose(device.get(half), net.forward(), rtol=2e-3, atol=1e-7)
        assert half.dtype == "f2"


def test_operation_count():
    """Worked out from OpenCV's rule, since its Python binding of getFLOPS takes no shapes."""
    shapes = [(2, 10, 3, 4), (1, 2, 1, 5)]
    assert LRNLayer().flops(shapes) == (24 * 44 + 12 * 15) + 5 * 12
    assert LRNLayer(norm_region="WITHIN_CHANNEL", local_size=3).flops(shapes) == 20 * (240 + 10)


@pytest.mark.parametrize("options", [{"local_size": 4}, {"norm_region": "BOTH"}, {"alpha": -1}])
def test_bad_parameters(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LRNLayer(**options)


def test_bad_inputs():
    with pytest.raises(TypeError, match="must be a list"):
        LRNLayer().forward(np.ones((1, 1, 1, 1, 1)))
    with pytest.raises(ValueError, match="NCHW"):
        LRNLayer().forward([np.ones(3)])


def test_a_mask_or_a_unit_is_refused():
    x = np.ones((1, 2, 1, 1), "f4")
    with pytest.raises(TypeError, match=r"inputs\[1\]\.filled"):
        LRNLayer().forward([x, np.ma.array(x, mask=True)])
    with pytest.raises(TypeError, match=r"inputs\[0\]\.m_as"):
        LRNLayer().forward([pytest.importorskip("pint").Quantity(x, "m")])
