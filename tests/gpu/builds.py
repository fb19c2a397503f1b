"""The cache of what the tests compile."""

import hashlib
import tempfile
from pathlib import Path

from fastnn._gpu import variants

CACHE = Path(__file__).parents[2] / "build/cuda"


def built_once(settings, suffix, build):
    """The file that build(path) makes from today's CUDA sources. All workers and later runs share it."""
    key = hashlib.sha256(repr((settings, variants.source_digest())).encode()).hexdigest()[:24]
    path = CACHE / f"{key}{suffix}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            build(Path(folder, path.name))
            Path(folder, path.name).replace(path)
    return path
