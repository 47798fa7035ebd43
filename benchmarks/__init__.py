"""Benchmarks of Shoal against other runtimes. Run `make bench`, or `python -m benchmarks --help`."""

import os

THREADS = 2

# The baseline libraries read these variables on import, in this process and in every child process.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", JAX_PLATFORMS="cpu")
