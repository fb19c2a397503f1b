"""Whether a model has work for our operator, told without loading it."""

import mmap
from collections.abc import Iterator
from typing import Any

Bytes = bytes | mmap.mmap
_LRN_IN_ONNX, _LRN_IN_ORT = b"\x22\x03LRN", b"\x03\0\0\0LRN\0"  # a node's type, in either format
_OPSET_IMPORT, _DOMAIN = 8, 1  # fields of ModelProto and of OperatorSetIdProto
_NUMBER, _SIZED = 0, 2  # the only kinds of field that these two have


def may_use_our_lrn(source: Any) -> bool:
    """Of bytes or a path. ONNX Runtime reports what cannot be read."""
    try:
        if isinstance(source, bytes):
            return _may_use(source)
        with open(source, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return _may_use(contents)
    except (OSError, ValueError):
        return False


def _may_use(model: Bytes) -> bool:
    if model[4:8] == b"ORTM":
        return model.find(_LRN_IN_ORT) >= 0
    return model.find(_LRN_IN_ONNX) >= 0 and any(map(_is_default, _fields(model, _OPSET_IMPORT)))


def _is_default(opset: bytes) -> bool:
    return all(domain in (b"", b"ai.onnx") for domain in _fields(opset, _DOMAIN))


def _fields(message: Bytes, wanted: int) -> Iterator[bytes]:
    """Of a protocol buffer. Parsing it whole would copy the weights."""
    position = 0
    while position < len(message):
        tag, position = _number_at(message, position)
        size, position = _number_at(message, position)
        field, kind = divmod(tag, 8)
        if kind not in (_NUMBER, _SIZED):
            raise ValueError("not a model")
        if kind == _SIZED:
            if field == wanted:
                yield message[position : position + size]
            position += size


def _number_at(message: Bytes, start: int) -> tuple[int, int]:
    """And where it ends."""
    number = 0
    for place, byte in enumerate(message[start : start + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    raise ValueError("not a model")
