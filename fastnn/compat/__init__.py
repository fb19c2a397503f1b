"""A module for each other library: `torch`, `onnx`, `tensorflow`, `jax`, `opencv` and `xarray`."""
