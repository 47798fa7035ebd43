"""The entry point of `python -m shoal`, which runs the `shoal` command line."""

from shoal.cli import main

main()
