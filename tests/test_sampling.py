"""A sample leaves no value, or pair of values, untried."""

import itertools
from types import SimpleNamespace

import pytest
import sampling

SHAPES = [((4, 5), 0), ((4, 5), 1), ([7], 0)]
CASES = list(itertools.product(SHAPES, ["f2", "f4", "f8"], ["emulated", "baseline"]))


class Item:
    """As pytest collects it from a test with two `parametrize` marks and the `device` fixture."""

    originalname, path = "test", "test.py"

    def __init__(self, case, mark):
        (shape, axis), dtype, device = self.case = case
        self.callspec = SimpleNamespace(params={"shape": shape, "axis": axis, "dtype": dtype, "device": device})
        self.get_closest_marker = {mark.name: mark}.get

    def iter_markers(self, name):
        return [pytest.mark.parametrize(("shape", "axis"), SHAPES), pytest.mark.parametrize("dtype", [])]


def kept(mark, exempt_devices=()):
    items = [Item(case, mark) for case in CASES]
    dropped = sampling.left_out(items, exempt_devices)
    return [item.case for item in items if item not in dropped]


@pytest.mark.parametrize("together", [1, 2])
def test_a_sample_is_small_repeatable_and_covers_all(together):
    def combinations(cases):
        return {repr(some) for case in cases for some in itertools.combinations(case, together)}

    sample = kept(pytest.mark.sampled(together=together))
    assert combinations(sample) == combinations(CASES)
    assert len(sample) <= 3**together + 2
    assert sample == kept(pytest.mark.sampled(together=together))


def test_a_device_that_may_be_skipped_stands_for_no_other():
    sample = kept(pytest.mark.sampled, {"baseline"})
    assert {dtype for _, dtype, device in sample if device == "emulated"} == {"f2", "f4", "f8"}
    assert sum(device == "baseline" for *_, device in sample) == len(CASES) / 2
