"""Streams that run their work as late as possible, so that code which omits a needed ordering fails."""

import collections
import itertools
import threading
import time

from .driver import CUDARuntimeError

DEVICE_COUNT = 2
LOCK = threading.RLock()
counts = collections.Counter()
"""Counters of the kernel launches, GEMMs, collectives, graph captures and graph replays so far."""
_streams, _pointers = {}, itertools.count(16)


class _Current(threading.local):
    def __init__(self):
        self.device, self.device_stack, self.streams = 0, [], {}


current = _Current()


class Device:
    def __init__(self, device=None):
        self.id = current.device if device is None else device

    def __enter__(self):
        if not 0 <= self.id < DEVICE_COUNT:
            raise CUDARuntimeError(101, "cudaErrorInvalidDevice: invalid device ordinal")
        current.device_stack.append(current.device)
        current.device = self.id
        return self

    def __exit__(self, *error):
        current.device = current.device_stack.pop()


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.device_id, self.mark = current.device, None

    def record(self, stream=None):
        (stream or get_current_stream()).record(self)

    @property
    def done(self):
        return self.mark is None or self.mark[0].advance(self.mark[1])

    def synchronize(self):
        while not self.done:
            time.sleep(0.001)


class Stream:
    """A queue of functions. One that returns False is blocked, and is called again later."""

    def __init__(self, non_blocking=False):
        assert non_blocking, "the order between a blocking stream and the default one is not modelled"
        self.device_id, self.ptr = current.device, next(_pointers)
        self._waiting, self._finished, self._captured = collections.deque(), 0, None
        _streams[self.ptr] = self

    def enqueue(self, work):
        self.require_current_device()
        with LOCK:
            (self._waiting if self._captured is None else self._captured).append(work)

    def advance(self, end=None):
        with LOCK:
            while self._waiting and (end is None or self._finished < end):
                try:
                    if self._waiting[0]() is False:
                        return False
                except CUDARuntimeError:
                    self._finished += len(self._waiting)
                    self._waiting.clear()
                    raise
                self._waiting.popleft()
                self._finished += 1
            return True

    @property
    def done(self):
        self.forbid_capture("a wait")
        return self.advance()

    def synchronize(self):
        while not self.done:
            time.sleep(0.001)

    def record(self, event=None):
        event = event or Event()
        self.forbid_capture("an event")
        if event.device_id != self.device_id:
            raise CUDARuntimeError(400, "cudaErrorInvalidResourceHandle: the event is another GPU's")
        with LOCK:
            event.mark = self, self._finished + len(self._waiting)
        return event

    def wait_event(self, event):
        self.forbid_capture("an event")
        if event.mark and event.mark[0] is not self:
            stream, end = event.mark
            with LOCK:
                self._waiting.append(lambda: stream.advance(end))

    def use(self):
        self.require_current_device()
        current.streams[self.device_id] = self

    def __enter__(self):
        self._outer = get_current_stream()
        self.use()
        return self

    def __exit__(self, *error):
        self._outer.use()

    def begin_capture(self):
        self.forbid_capture("another capture")
        self._captured, self._invalidated = [], False

    def end_capture(self):
        work, self._captured = self._captured, None
        if self._invalidated:
            raise CUDARuntimeError(901, "cudaErrorStreamCaptureInvalidated")
        counts["captures"] += 1
        return Graph(work)

    def is_capturing(self):
        return self._captured is not None

    def forbid_capture(self, what):
        if self.is_capturing():
            self._invalidated = True
            raise CUDARuntimeError(900, f"cudaErrorStreamCaptureUnsupported: {what} during a capture")

    def require_current_device(self):
        if self.device_id != current.device:
            raise CUDARuntimeError(400, "cudaErrorInvalidResourceHandle: the stream is another GPU's")


class Graph:
    def __init__(self, work):
        self._work = work

    def launch(self, stream=None):
        counts["replays"] += 1
        for work in self._work:
            (stream or get_current_stream()).enqueue(work)


def get_current_stream(device_id=-1):
    device = current.device if device_id == -1 else device_id
    return current.streams.get(device) or _defaults[device]


def by_pointer(pointer):
    return _streams[pointer] if pointer else _defaults[current.device]


def synchronize_all():
    for stream in list(_streams.values()):
        stream.advance()


def _default_stream(device):
    with Device(device):
        return Stream(non_blocking=True)


_defaults = list(map(_default_stream, range(DEVICE_COUNT)))
