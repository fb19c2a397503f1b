"""The cache of what the tests compile. All workers and later runs share it."""

import functools
import hashlib
import re
import tempfile
from pathlib import Path

from fastnn._gpu import variants

CACHE = Path(__file__).parents[2] / "build/cuda"
INCLUDE_OPTION = "--include-path="
INCLUDE_PATH = [
    Path(option.removeprefix(INCLUDE_OPTION))
    for option in variants.options_for(variants.Variant("", ()), "")
    if option.startswith(INCLUDE_OPTION)
]


@functools.cache
def texts_of(source):
    """The text of a source and of each header that it includes, so that an edit voids only the builds that see it."""
    texts, waiting = {}, [source]
    for path in waiting:
        if path not in texts:
            texts[path] = path.read_text("utf-8")
            for name in re.findall(r'(?m)^\s*#\s*include "(.+)"', texts[path]):
                candidates = (folder / name for folder in [path.parent, *INCLUDE_PATH])
                waiting += [header.resolve() for header in candidates if header.exists()]
    return tuple(texts.values())


def built_once(inputs, suffix, build):
    """The file that build(path) makes. `inputs` is all that decides its content."""
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]
    path = CACHE / f"{key}{suffix}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            build(Path(folder, path.name))
            Path(folder, path.name).replace(path)
    return path
