"""Run only the cases whose names contain a word: `python -m benchmarks.pytorch distilgpt2`."""

import argparse

from benchmarks import machine
from benchmarks.pytorch import run, worker
from benchmarks.timing import FULL, QUICK

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pytorch", description=__doc__)
    parser.add_argument("word")
    parser.add_argument("--quick", action="store_true", help="small models in one round, without Inductor")
    options = parser.parse_args()
    if not (cases := [name for name in worker.CASES if options.word in name]):
        parser.error(f"no case has {options.word!r} in its name: {'; '.join(worker.CASES)}")
    machine.pin_to_cores()
    print(machine.description())
    for table in run(QUICK if options.quick else FULL, cases):
        print(f"\n{table.markdown()}")
