"""`python -m fastnn`: prints the configuration, then checks and times each operation against plain NumPy."""

import sys
import timeit
from functools import partial
from typing import Any

import numpy as np

import fastnn
from fastnn import _reference
from fastnn._core.arguments import as_tuple


def main() -> int:
    fastnn.show_config()
    rng = np.random.default_rng(0)
    x, grad = rng.standard_normal((2, 8, 64, 40, 40), np.float32)
    regions = fastnn.fractional_regions(x.shape, 1.44, axis=(2, 3), overlapping=True, rng=rng)
    pooled_grad = rng.standard_normal(regions.output_shape(x.shape), np.float32)
    calls: dict[str, tuple[list[Any], dict[str, Any]]] = {
        "lrn": ([x], {"axis": 1, "alpha": 1.0}),
        "lrn_grad": ([grad, x], {"axis": 1, "alpha": 1.0}),
        "bias_add": ([x, grad[0, :, 0, 0]], {"axis": 1}),
        "bias_add_grad": ([grad], {"axis": 1}),
        "fractional_max_pool": ([x, regions], {}),
        "fractional_max_pool_grad": ([pooled_grad, x, regions], {}),
        "fractional_avg_pool": ([x, regions], {}),
        "fractional_avg_pool_grad": ([pooled_grad, regions], {}),
    }
    steps = {"axis": 1, "lrn": {"alpha": 1.0}, "regions": regions}
    calls |= {"epilogue": ([x, grad[0, :, 0, 0]], steps), "epilogue_grad": ([pooled_grad, x, grad[0, :, 0, 0]], steps)}
    calls |= {name: ([x], {"axis": 1}) for name in fastnn.__all__ if name.startswith("reduce_")}
    calls["reduce_quantile"] = [x], {"q": [0.1, 0.5, 0.9], "axis": (0, 2, 3)}
    calls["reduce_std"] = [x], {"axis": (2, 3), "weights": np.cos(np.linspace(-1.5, 1.5, 40))[:, None]}
    scale, bias, shares = grad[0, :, :1, :1], grad[1, :, :1, :1], fastnn.softmax(x, axis=1)
    for name, inputs in {"layer_norm": [x, scale, bias], "rms_norm": [x, scale]}.items():
        calls |= {name: (inputs, {"axis": (0, 2, 3)}), f"{name}_grad": ([grad, *inputs], {"axis": 1})}
    for name, y in {"softmax": shares, "log_softmax": np.log(shares)}.items():
        calls |= {name: ([x], {"axis": -1}), f"{name}_grad": ([grad, y], {"axis": 1})}
    calls |= {name: ([x], {"size": 9, "axis": 1}) for name in fastnn.__all__ if name.startswith("moving_")}

    print(f"\n{f'float32 {x.shape}':26}{'fastnn':>11}{'NumPy':>11}")
    all_right = True
    for name, (arguments, keywords) in calls.items():
        ours, plain = (partial(getattr(module, name), **keywords) for module in (fastnn, _reference))
        expected = plain(*(a.astype(np.float64) if isinstance(a, np.ndarray) else a for a in arguments))
        pairs = zip(as_tuple(ours(*arguments)), as_tuple(expected), strict=True)
        right = all(np.allclose(*pair, rtol=1e-5, atol=1e-5) for pair in pairs)
        all_right &= right
        times = (min(timeit.repeat(partial(call, *arguments), number=1, repeat=3)) for call in (ours, plain))
        print(f"{name:26}" + "".join(f"{seconds * 1e3:8.2f} ms" for seconds in times), " ok" if right else " WRONG")
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
