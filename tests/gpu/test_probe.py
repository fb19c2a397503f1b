"""Whatever is missing makes a device unusable, and the configuration names it. This needs no GPU."""

import sys
from unittest.mock import Mock

import pytest

import fastnn
from fastnn import _gpu

cupy = pytest.importorskip("cupy")
from fastnn._gpu import cupy_driver  # noqa: E402

DEVICES = [{"name": b"Pascal", "major": 6, "minor": 1}, {"name": b"Hopper", "major": 9, "minor": 0}]


@pytest.fixture(autouse=True)
def two_devices(monkeypatch):
    """The runtime answers these questions alone: any other call might spoil a capture, or make a context."""
    runtime = Mock(["driverGetVersion", "getDeviceCount", "getDeviceProperties"], is_hip=False)
    runtime.driverGetVersion.return_value = 1000 * cupy_driver.nvrtc.getVersion()[0]
    runtime.getDeviceCount.return_value = len(DEVICES)
    runtime.getDeviceProperties.side_effect = DEVICES.__getitem__
    runtime.CUDARuntimeError = cupy.cuda.runtime.CUDARuntimeError
    stand_in = Mock(["cuda"], cuda=Mock(["runtime"], runtime=runtime), __version__=cupy.__version__)
    monkeypatch.setattr(cupy_driver, "cupy", stand_in)
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", {"cudart": "include"}.get)
    _gpu.is_usable.cache_clear()
    yield runtime
    _gpu.is_usable.cache_clear()


def test_each_device_is_judged_once_and_by_itself(two_devices):
    assert [_gpu.is_usable(device) for device in range(3)] == [False, True, False]
    two_devices.reset_mock()
    assert _gpu.is_usable(1)
    assert not two_devices.mock_calls
    old, new = _gpu.describe().split("; ")
    assert "compute capability 6.1" in old
    assert new == f"Hopper (CuPy {cupy.__version__})"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("cupy.__version__", "13.6.0", "older than 14.1"),
        ("cupy.cuda.runtime.is_hip", True, "built for ROCm"),
        ("cupy.cuda.runtime.getDeviceProperties", Mock(side_effect=RuntimeError("none")), "driver or device: none"),
        ("nvrtc.getVersion", Mock(side_effect=OSError("no libnvrtc")), "lacks NVRTC"),
        ("nvrtc.compileProgram", Mock(side_effect=RuntimeError("no builtins")), "no builtins"),
        ("cupy.cuda.runtime.driverGetVersion", lambda: 11080, "the driver of CUDA 11"),
    ],
)
def test_a_part_is_missing(monkeypatch, capsys, name, value, message):
    monkeypatch.setattr(f"{cupy_driver.__name__}.{name}", value)
    assert not _gpu.is_usable(1)
    fastnn.show_config()
    assert message in capsys.readouterr().out


def test_the_headers_are_missing(monkeypatch):
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", lambda _: None)
    assert not _gpu.is_usable(1)
    assert "lacks the CUDA headers" in _gpu.describe()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ModuleNotFoundError(name='cupy')", "CuPy is not installed"),
        ("import cupys_missing_part", "cannot be imported: No module named 'cupys_missing_part'"),
        ("raise OSError('no libcudart')", "cannot be imported: no libcudart"),
        ("", "cannot be imported: module 'cupy' has no attribute"),
    ],
)
def test_cupy_cannot_be_imported(monkeypatch, tmp_path, source, message):
    (tmp_path / "cupy.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy")
    monkeypatch.delitem(sys.modules, cupy_driver.__name__)
    monkeypatch.delattr(_gpu, "cupy_driver")
    assert not _gpu.is_usable(1)
    assert message in _gpu.describe()
