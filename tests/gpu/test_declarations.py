"""The launch code fills a kernel's struct by name, as the compiler lays it out."""

from pathlib import Path

import numpy as np
import pytest

from fastnn._core.dtypes import Element, Kind
from fastnn._gpu.declarations import constant
from fastnn._gpu.variants import Storage, variant
from gpu.emulator import Emulator

SOURCE = str(Path(__file__).with_name("declared.cu"))
FIELDS = {
    "type": Element.FLOAT16,
    "wide": {"is_set": True, "values": [1, 0.1]},
    "narrow": [None, {"is_set": False, "values": [2.5]}],
    "first": None,
    "second": -7,
}


def bind(fields, is_long=False):
    return Emulator().bind(variant(SOURCE, Storage(is_narrow=is_long), LONG=is_long), "echo", 1, fields)


@pytest.mark.parametrize("is_long", [False, True])
def test_a_kernel_reads_what_was_named(is_long):
    out = Emulator().empty((7,), np.dtype("f8"))
    bind(FIELDS, is_long)(out)
    assert out.tolist() == [1, 1, 0.1, 0, 0, 0 if is_long else 2.5, -7]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"third": 1}, TypeError, "unknown fields of echo: .*third"),
        ({"wide": {"values": []}}, TypeError, "missing .* of echo.wide: .*is_set"),
        ({"narrow": [None] * 3}, ValueError, "at most 2"),
        ({"type": Kind.FLOATING}, KeyError, "FLOATING"),
    ],
)
def test_a_wrong_field_is_an_error(change, error, message):
    with pytest.raises(error, match=message):
        bind(FIELDS | change)


def test_constants_are_read_from_a_source_and_its_headers():
    assert (constant(SOURCE, "MOST"), constant(SOURCE, "THREADS")) == (3, 256)
