"""A small training run with dropout, AdamW and a schedule, so that a checkpoint has every kind of state.

Run as a script, it trains into the checkpoint file that it is given, and prints each step's number.
"""

import sys

import numpy as np

import shoal as sh
from shoal import ops, train

STEPS = 60


def make_trainer(width=2, optimizer=None, device="reference"):
    graph = sh.Graph()
    x, w = graph.input("x", ("batch", 3)), graph.param("w", (3, width), value=np.ones((3, width)))
    graph.set_outputs(ops.square(train.Random(graph).dropout(x, 0.5) @ w - 1).mean())
    optimizer = optimizer or train.AdamW(train.cosine_schedule(0.1, STEPS, warmup=5))
    return train.Trainer(graph, optimizer, clip_norm=1, seed=7, session=sh.Session(device))


def make_batches(batch_size=4):
    return train.Batches({"x": np.arange(33, dtype="float32").reshape(11, 3) / 10}, batch_size, seed=3)


if __name__ == "__main__":
    train.fit(
        make_trainer(device="auto"),
        make_batches(),
        STEPS,
        checkpoint=sys.argv[1],
        checkpoint_every=2,
        on_step=lambda step, metrics: print(step, flush=True),
    )
