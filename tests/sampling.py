"""`make test` runs a seeded sample of the costly cases, and `make test-full` all of them."""

import collections
import itertools
import os
import random
import zlib

FULL = bool(os.environ.get("FASTNN_TEST_FULL"))


def only_in_full(*values):
    import pytest  # here, since the emulator also serves scripts that have none

    return [pytest.param(value, marks=pytest.mark.full) for value in values]


def is_sampled(thing, one_in):
    """The answer depends on the repr alone, so all processes agree."""
    return FULL or zlib.crc32(repr(thing).encode()) % one_in == 0


def covering(features, seed=0):
    """Few of the cases, which together have every feature. `features` has the set of each case."""
    cases, chosen = list(features), set()
    random.Random(seed).shuffle(cases)
    missing = set().union(*features.values())
    while missing:
        best = max(cases, key=lambda case: len(features[case] & missing))
        chosen.add(best)
        missing -= features[best]
    return chosen


def choices_of(item):
    """What a case takes from each `parametrize` and each fixture with parameters. Not all values can be hashed."""
    left, choices = dict(item.callspec.params), []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0]
        choices.append(tuple((name, id(left.pop(name))) for name in names))
    return choices + [(name, id(value)) for name, value in left.items()]


def left_out(items, exempt_devices):
    """The cases marked `full`, and those of each `sampled` test that its sample can do without.

    With `sampled`, each value of each parameter runs, and with `sampled(together=2)` each pair of values;
    `sampled(together=0)` runs one case. The back end counts as a parameter.
    """
    dropped, tests = set(), collections.defaultdict(dict)
    for item in items:
        if item.get_closest_marker("full"):
            dropped.add(item)
        elif mark := item.get_closest_marker("sampled"):
            parameters = item.callspec.params
            if parameters.get("device", parameters.get("cpu")) not in exempt_devices:
                combinations = itertools.combinations(choices_of(item), mark.kwargs.get("together", 1))
                tests[item.originalname, item.path][item] = set(combinations)
    for (name, _), features in tests.items():
        assert all(features.values()), f"{name} has too few parameters for its sample"
        dropped |= features.keys() - covering(features, seed=name)
    return dropped
