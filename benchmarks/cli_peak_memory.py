"""The `shoal` command, which ends by printing its peak memory on standard error."""

import atexit
import sys

from benchmarks.peak_memory import peak_bytes
from shoal.cli import main

atexit.register(lambda: print(peak_bytes(), file=sys.stderr))
main()
