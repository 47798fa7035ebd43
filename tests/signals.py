"""Sending this process a signal in the middle of its work."""

import contextlib
import signal


def interrupt(*_):
    raise InterruptedError


@contextlib.contextmanager
def handling(handler, after=0.001):
    """Call `handler` once, when the block has used so many seconds of CPU time. With 0, only install it."""
    before = signal.signal(signal.SIGVTALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, after)
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
