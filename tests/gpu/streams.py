"""CUDA's rules of order: which work is sure to precede which. Nothing finishes until the host waits for it."""

import itertools
from collections import defaultdict
from typing import NamedTuple


class Work(NamedTuple):
    name: str
    stream: int
    number: int


class Event:
    def __init__(self, streams, stream):
        self.streams, self.past = streams, frozenset(streams.past[stream])
        self.is_captured = stream in streams.capturing

    @property
    def done(self):
        assert not self.streams.capturing, "no event may be asked during a capture"
        return self.past <= self.streams.finished

    def synchronize(self):
        self.streams.finish(self.past)


class Streams:
    def __init__(self):
        self.past = defaultdict(set)  # of each stream: all that precedes its next work
        self.before = {}  # of each piece of work: all that precedes it
        self.finished, self.capturing = set(), set()
        self.events = self.host_waits = 0

    def enqueue(self, name, stream):
        work = Work(name, stream, len(self.before))
        self.before[work] = self.past[stream] | self.finished
        self.past[stream] = self.before[work] | {work}
        return work

    def are_in_order(self, *works):
        return all(first in self.before[then] for first, then in itertools.pairwise(works))

    def record(self, stream):
        self.events += 1
        return Event(self, stream)

    def make_wait(self, stream, event):
        assert event.is_captured == (stream in self.capturing), "an event crosses the edge of a capture"
        self.past[stream] |= event.past

    def finish(self, works=None):
        assert not self.capturing, "the host may not wait during a capture"
        self.host_waits += 1
        self.finished |= set(self.before if works is None else works)
