"""The input mode of the terminal on standard input."""

import contextlib
import sys
import termios
from collections.abc import Iterator


@contextlib.contextmanager
def typeahead_held() -> Iterator[None]:
    """Keep the keys that are typed in this block, unechoed and unedited, for the next reader.

    Ctrl-C still interrupts.
    """
    saved, changed = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    changed[3] &= ~(termios.ECHO | termios.ICANON)  # the local modes
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, changed)
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal may have hung up
            termios.tcsetattr(sys.stdin, termios.TCSANOW, saved)
