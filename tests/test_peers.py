"""The core functions against the real PyTorch and OpenCV."""

import numpy as np
import pytest
from arrays import assert_same, bfloat16, random

import fastnn

torch = pytest.importorskip("torch")
cv2 = pytest.importorskip("cv2")


@pytest.mark.parametrize("size", [1, 2, 4, 5, 30])
@pytest.mark.parametrize("beta", [0.75, 0.6])
def test_lrn_and_its_gradient_match_pytorch(nn, size, beta):
    x, grad = random((2, 13, 7, 9), "f8"), random((2, 13, 7, 9), "f8", 1)
    tensor = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.local_response_norm(tensor, size, 0.7, beta, 2.0)
    y.backward(torch.tensor(grad))
    options = {"axis": 1, "alpha": 0.7, "beta": beta, "bias": 2.0}
    np.testing.assert_allclose(nn.lrn(x, size, **options), y.detach(), rtol=1e-14)
    np.testing.assert_allclose(nn.lrn_grad(grad, x, size, **options), tensor.grad, atol=1e-14)


@pytest.mark.parametrize(("region", "axis"), [("ACROSS_CHANNELS", 1), ("WITHIN_CHANNEL", (2, 3))])
@pytest.mark.parametrize("norm_by_size", [True, False])
@pytest.mark.parametrize("size", [3, 5])
def test_lrn_matches_opencv(nn, region, axis, norm_by_size, size):
    x, options = random((2, 13, 7, 9)), {"alpha": 0.7, "beta": 0.75, "bias": 2.0, "norm_by_size": norm_by_size}
    net = cv2.dnn.Net()
    parameters = options | {"norm_region": region, "local_size": size, "norm_by_size": int(norm_by_size)}
    net.addLayerToPrev("lrn", "LRN", cv2.CV_32F, parameters)
    net.setInput(x)
    np.testing.assert_allclose(nn.lrn(x, size, axis=axis, **options), net.forward(), rtol=1e-5)


def test_tensors_are_viewed_unless_they_need_a_gradient():
    x = random((3, 9))
    assert_same(fastnn.lrn(torch.tensor(x), axis=1), fastnn.lrn(x, axis=1))
    assert_same(fastnn.lrn(torch.tensor(x).bfloat16(), axis=1), fastnn.lrn(x.astype(bfloat16), axis=1))
    with pytest.raises(TypeError, match=r"fastnn\.compat\.torch"):
        fastnn.lrn(torch.tensor(x, requires_grad=True), axis=1)
