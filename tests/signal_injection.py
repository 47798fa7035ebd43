"""Helpers that send this process a signal in the middle of its work."""

import contextlib
import signal

from shoal.system import collector_paused


def interrupt(*_):
    raise InterruptedError


@contextlib.contextmanager
def handling(handler, after=0.001):
    """Call `handler` once, after the block has used `after` seconds of CPU time. With 0, only install it.

    The garbage collector is paused meanwhile. A collection runs the weakref callbacks of earlier tests'
    garbage, and Python discards an exception that a signal handler raises inside such a callback.
    """
    before = signal.signal(signal.SIGVTALRM, handler)
    try:
        with collector_paused():
            signal.setitimer(signal.ITIMER_VIRTUAL, after)
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
