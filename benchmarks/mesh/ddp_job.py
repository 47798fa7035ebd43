"""The mesh suite's baseline: one rank of PyTorch DDP on Gloo. Arguments: FOLDER WORLD_SIZE RANK."""

from __future__ import annotations

import dataclasses
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed

from benchmarks.dit.compare import CASES
from benchmarks.dit.pytorch_step import as_params, predict
from benchmarks.dit.worker import LEARNING_RATE, WEIGHT_DECAY
from benchmarks.mesh.timed_rounds import STEPS, mean_interval, serve_rounds


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        self.names, self.values = list(params), torch.nn.ParameterList(params.values())

    def forward(self, *inputs: Any) -> Any:
        return predict(dataclasses.asdict(CASES[0][1]), dict(zip(self.names, self.values)), *inputs)


def main(folder: Path, world: int, rank: int) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / f"gloo-{world}").as_uri(), world_size=world, rank=rank)
    model = Model(as_params(np.load(folder / "params.npz")))
    if world > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    *inputs, targets = (
        torch.from_numpy(x).chunk(world)[rank] for x in np.load(folder / "batch.npz").values()
    )
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def broadcast_continue(decision: bool) -> bool:
        distributed.broadcast(flag := torch.tensor(int(decision)), 0)
        return bool(flag)

    def run_round() -> dict[str, Any]:
        timestamps, losses = [], torch.zeros(STEPS)
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(*inputs), targets)
            loss.backward()
            optimizer.step()
            losses[step] = loss.detach() / world
            timestamps.append(time.perf_counter())
        distributed.all_reduce(losses)
        return {"seconds": mean_interval(timestamps), "output": losses.tolist()}

    def lead() -> dict[str, Any]:
        broadcast_continue(True)
        return run_round()

    if rank == 0:
        serve_rounds(lead)
    while broadcast_continue(False):
        run_round()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
