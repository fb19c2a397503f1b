"""Drop-ins that keep another library's names, arguments and result dtypes: `torch`, `onnx`, `tensorflow`, `opencv`."""
