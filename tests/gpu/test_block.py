"""The epilogue's own kernels: their tiles, walks and parts, at sizes that the emulator can afford."""

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, assert_same_bits, random
from devices import DEVICES, OnDevice
from test_epilogue import check, check_block, separately, with_wild_values
from test_views import VIEWS, in_the_same_order

import fastnn
from fastnn import _reference as reference
from fastnn._devices import BACKENDS
from fastnn._epilogue import input_grad
from fastnn._gpu import arguments
from fastnn._ops.execution import CACHE
from gpu import emulator
from gpu.emulator import DeviceArray
from gpu.recorder import recording


@pytest.fixture(scope="module", params=["emulated", "cuda"])
def gpu(request):
    with DEVICES[request.param]() as device:
        yield device


@pytest.fixture
def small_gpu(monkeypatch):
    """One that a few blocks fill, so that small arrays take long walks."""
    for module in "block", "block_gradient":
        monkeypatch.setattr(f"fastnn._gpu.{module}.ENOUGH_BLOCKS", 3)
    CACHE.clear()
    yield
    CACHE.clear()


def blank(shape, dtype="f4"):
    return np.empty(shape, dtype).view(DeviceArray)


def regions_for(shape, pooled, ratio, overlapping):
    return fastnn.fractional_regions(shape, ratio, axis=pooled, overlapping=overlapping, rng=0)


SHAPES = [
    ((3, 16, 23, 19), 1, (2, 3), 2),
    ((2, 8, 5, 610), 1, (2, 3), 1.5),  # rows that are cut, with too many cells to stage
    ((40, 8, 3, 2), 1, (2, 3), 1.5),  # many images in a block, with one column of cells
    ((1, 139, 6, 7), 1, (2, 3), 1.2),  # walks along some of the channels, and half a run
    ((2, 8, 40, 41), 1, (2, 3), 19),  # winners of two bytes
    ((9, 3, 400), 0, 2, 2),
    ((9, 11, 13, 24), 3, (1, 2), 2),  # from image to image
    ((1, 29, 31, 16), 3, (1, 2), 1.7),  # from pixel to pixel
    ((2, 3, 3, 1096), 3, (1, 2), 1.5),  # pixels that take several blocks
    ((5, 9, 70, 3), 3, (1, 2), 3),
]


@pytest.mark.sampled
@pytest.mark.parametrize(("shape", "axis", "pooled", "ratio"), SHAPES)
@pytest.mark.parametrize(
    ("dtype", "grad_dtype"), [("f4", "f4"), ("f2", "f8"), (ar.bfloat16, ar.bfloat16), ("f8", "f8")]
)
@pytest.mark.parametrize(
    ("slope", "overlapping", "wild", "lrn"),
    [
        (0, True, False, {}),
        (0, True, True, {"size": 4, "origin": 1, "beta": 0.6}),
        (0.1, False, True, {"size": 9}),
        (0.1, True, False, {"size": 7, "origin": -3, "beta": 0.5}),
    ],
)
def test_the_block(gpu, small_gpu, shape, axis, pooled, ratio, dtype, grad_dtype, slope, overlapping, wild, lrn):
    x, regions = with_wild_values(random(shape, dtype), wild), regions_for(shape, pooled, ratio, overlapping)
    steps = {"axis": axis, "negative_slope": slope, "lrn": lrn | {"alpha": 1.0}, "regions": regions}
    check_block(OnDevice(gpu), x, random(shape[axis], "f4", 1), steps, random(regions.output_shape(shape), grad_dtype))


@pytest.mark.sampled
@pytest.mark.parametrize(("shape", "axis", "pooled", "ratio"), SHAPES)
@pytest.mark.parametrize(("dtype", "slope"), [("f4", 0), ("f2", 0), ("f4", 1), ("f8", 0.1)])
@pytest.mark.parametrize(("overlapping", "lrn"), [(True, None), (False, None), (None, None), (None, {"alpha": 1.0})])
def test_the_gradient_without_a_step(gpu, small_gpu, shape, axis, pooled, ratio, dtype, slope, overlapping, lrn):
    """With ties, zeros of both signs and NaNs of both signs, of which the first must win."""
    x, nn, steps = random(shape, dtype).round(), OnDevice(gpu), {"axis": axis, "negative_slope": slope}
    x.flat[::97], x.flat[1::97], x.flat[2::194] = -np.nan, np.nan, -np.inf
    steps |= {"lrn": lrn} if lrn else {}
    if overlapping is not None:
        steps["regions"] = regions_for(shape, pooled, ratio, overlapping)
    y = separately(x, None, x, axis, slope, lrn)[0]
    y = y if overlapping is None else reference.fractional_max_pool(y, steps["regions"])
    grad = random(y.shape, dtype, 1)
    check((y.astype(dtype), nn.epilogue_grad(grad, x, **steps)), x, None, steps, grad)


@pytest.mark.sampled
@pytest.mark.parametrize("axis", [1, 3])
def test_a_drop_in_gets_the_same_dx_without_dbias(gpu, axis):
    x, grad, steps = random((6, 16, 13, 16)), random((6, 16, 13, 16), seed=1), {"axis": axis, "lrn": {}}
    dx = gpu.put(np.empty_like(x))
    input_grad(gpu.put(grad), gpu.put(x), **steps, negative_slope=0, regions=None, out=dx)
    assert_same_bits(gpu.get(dx), OnDevice(gpu).epilogue_grad(grad, x, **steps)[0])


def both_ways(nn, x, axis):
    regions = fastnn.regular_regions(x.shape, 2, axis=(2, 3) if axis == 1 else (1, 2), overlapping=True)
    steps, bias = {"axis": axis, "lrn": {"alpha": 1.0}, "regions": regions}, random(x.shape[axis], seed=1)
    y, winners = nn.epilogue(x, bias, **steps, return_winners=True)
    grad = np.broadcast_to(np.float32(1.5), y.shape) if not x.flags.c_contiguous else np.full_like(y, 1.5)
    return y, winners, *nn.epilogue_grad(grad, x, bias, **steps)


@pytest.mark.sampled
@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_gives_the_bits_of_its_copy(gpu, small_gpu, kind, axis):
    view = VIEWS[kind](random((6, 16, 13, 16)))
    for results in zip(*(both_ways(OnDevice(gpu), x, axis) for x in (view, in_the_same_order(view))), strict=True):
        assert_same_bits(*results)


@pytest.mark.sampled
@pytest.mark.parametrize("axis", [1, 3])
def test_wide_offsets_give_the_same_bits(gpu, small_gpu, axis, monkeypatch):
    x = random((6, 16, 13, 16))
    expected = both_ways(OnDevice(gpu), x, axis)
    monkeypatch.setattr(arguments, "NARROW_LIMIT", 0)
    for results in zip(both_ways(OnDevice(gpu), x, axis), expected, strict=True):
        assert_same_bits(*results)


@pytest.mark.parametrize(("order", "room"), [((0, 1, 2, 3), 1), ((1, 0, 2, 3), 3000), ((0, 2, 3, 1), 3000)])
def test_images_in_parts(gpu, small_gpu, order, room, monkeypatch):
    """Two huge gradients cancel, so that the others show where dbias was rounded."""
    x, nn = abs(random((7, 16, 19, 17))).transpose(order).copy().transpose(np.argsort(order)), OnDevice(gpu)
    monkeypatch.setattr("fastnn._gpu.block_gradient.scratch_limit", lambda size: (2 << 20) + size // 60 + room)
    steps = {"axis": 1, "negative_slope": 0, "regions": regions_for(x.shape, (2, 3), 2, True)}
    y, winners = nn.epilogue(x, **steps, return_winners=True)
    grad = np.full_like(y, 0.3)
    grad[0, :, 0, 0], grad[-1, :, -1, -1] = 2.0**52, -(2.0**52)
    searched, saved = (nn.epilogue_grad(grad, x, **steps, winners=one) for one in (None, winners))
    assert_same(searched[0], separately(x, None, grad, **steps)[1])
    for results in zip(searched, saved, strict=True):
        assert_same_bits(*results)
    grad = random(y.shape, seed=1)
    check((y, nn.epilogue_grad(grad, x, **steps)), x, None, steps, grad)


def test_blocks_beyond_a_short_last_part_stay_in_shared_memory(gpu, monkeypatch):
    """They use nothing that they read, so only a check of each index shows where that lies."""
    library, checks = emulator.library, ("-fsanitize=bounds", "-fsanitize-undefined-trap-on-error")
    monkeypatch.setattr(emulator, "library", lambda source, macros: library(source, macros + checks))
    monkeypatch.setattr("fastnn._gpu.block_gradient.scratch_limit", lambda size: (2 << 20) + size // 60 + 3200)
    x, grad = random((3, 4, 40, 40)), random((3, 4, 20, 20), seed=1)
    steps = {"axis": 1, "negative_slope": 0, "regions": fastnn.regular_regions(x.shape, 2, axis=(2, 3))}
    winners = reference.epilogue(x, **steps, return_winners=True)[1]
    dx, _ = OnDevice(gpu).epilogue_grad(grad, x, **steps, winners=winners)
    assert_same(dx, separately(x, None, grad, **steps)[1])


def test_the_search_gives_quiet_nans(gpu):
    """To drop a signalling one's last bits, as TF32 does, would make it an inf."""
    x = np.full((3, 16, 23, 19), np.nan, "f4")
    y = both_ways(OnDevice(gpu), x, axis=1)[0]
    assert np.isnan((y.view("u4") & 0xFFFF0000).view("f4")).all()


@pytest.mark.parametrize("dtype", ["u1", "i8"])
def test_a_winner_beyond_its_cell_gets_no_gradient(gpu, dtype):
    x, regions = np.ones((3, 16, 23, 19), "f4"), regions_for((3, 16, 23, 19), (2, 3), 2, True)
    winners = np.resize(np.array([-1, 16, 255, 200]).astype(dtype), regions.output_shape(x.shape))
    results = OnDevice(gpu).epilogue_grad(np.ones(winners.shape, "f4"), x, axis=1, regions=regions, winners=winners)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("dtype", ar.FLOATS, ids=str)
@pytest.mark.parametrize(("axis", "pooled"), [(1, (2, 3)), (3, (1, 2))])
@pytest.mark.parametrize("lrn", [None, {}, {"size": 13, "beta": 0.6}])
def test_the_gradients_launches(dtype, axis, pooled, lrn):
    x, bias = blank((8, 55, 55, 55), dtype), blank(55)
    steps = {"axis": axis, "lrn": lrn, "regions": regions_for(x.shape, pooled, 5.5, True)}
    grad = blank(steps["regions"].output_shape(x.shape), dtype)
    with recording(checks_limits=False) as launches:
        fastnn.epilogue_grad(x, x, bias, axis=axis, lrn=lrn)
        fastnn.epilogue_grad(grad, x, bias, **steps, winners=blank(grad.shape, "u1"))
        fastnn.epilogue_grad(grad, x, bias, **steps)
    assert [launch.name for launch in launches] == ["block_gradient", "add_up"] * 2 + [
        "block",
        "block_gradient",
        "add_up",
    ]


@pytest.mark.parametrize(
    ("shape", "axis", "stride"),
    [
        ((2000, 96, 55, 55), 1, 2),
        ((2000, 55, 55, 96), 3, 1),
        ((1, 500, 500, 2048), 3, None),
        ((3, 300, 300, 1000), 3, 3),
        ((100, 1, 1, 1 << 17), 3, None),
        ((1, 4, 9000, 9000), 1, None),
    ],
)
def test_scratch_is_bounded(shape, axis, stride):
    x, sizes = blank(shape, "f2"), []
    regions = stride and fastnn.regular_regions(shape, stride, axis=(2, 3) if axis == 1 else (1, 2))
    grad = blank(regions.output_shape(shape) if regions else shape, "f2")
    with recording(checks_limits=False):
        BACKENDS[DeviceArray].driver.scratch = lambda size: sizes.append(size) or blank(1)
        fastnn.epilogue_grad(
            grad, x, axis=axis, lrn={}, regions=regions, out=(blank(shape, "f2"), blank(shape[axis], "f2"))
        )
    assert 0 < sum(sizes) <= (16 << 20) + x.nbytes / 20
