"""Runs the `shoal` command line, and prints the process's peak memory on standard error at exit."""

import atexit
import sys

from benchmarks.peak_memory import peak_bytes
from shoal.cli import main

atexit.register(lambda: print(peak_bytes(), file=sys.stderr))
main()
