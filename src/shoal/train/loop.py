"""The training loop, on one process or on every rank of a group: steps, checkpoints and a progress bar."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from shoal import progress
from shoal.errors import ShoalError
from shoal.formats.files import PathLike, as_text
from shoal.ops.operands import argument_error
from shoal.train.batches import Batches
from shoal.train.trainer import Batch, Metrics, Trainer
from shoal.train.validation import checked_int


def fit(
    trainer: Trainer,
    batches: Callable[[int], Batch],
    steps: int,
    *,
    accumulate: int = 1,
    checkpoint: PathLike | None = None,
    checkpoint_every: int = 100,
    on_step: Callable[[int, Metrics], object] | None = None,
) -> dict[str, list[float]]:
    """Train until `steps` updates have been made in all, and return each metric's value at each of them.

    `batches` gives the batch of an index, as `Batches` does, and each update takes `accumulate` of them.
    If the file `checkpoint` exists the run goes on from it. It is written every so often, and at the end.
    """
    steps = checked_int("fit", "steps", steps)
    accumulate = checked_int("fit", "accumulate", accumulate, least=1)
    checkpoint_every = checked_int("fit", "checkpoint_every", checkpoint_every, least=1)
    if not isinstance(trainer, Trainer):
        raise argument_error("fit", f"it takes a Trainer first, and got {type(trainer).__name__}")
    if not callable(batches):
        raise argument_error(
            "fit", f"batches must be a function of an index, and it is {type(batches).__name__}"
        )
    order = (batches.order if isinstance(batches, Batches) else {}) | {"accumulate": accumulate}
    if trainer.rank is None:  # in a group, the coordinator resumes before it sends the tensors out
        resume(trainer, checkpoint, order)
    with contextlib.nullcontext() if trainer.rank else _progress_bar(trainer.steps, steps) as show:
        while trainer.steps < steps:
            metrics = trainer.step(*map(batches, range(trainer.batches, trainer.batches + accumulate)))
            if checkpoint is not None and (trainer.steps % checkpoint_every == 0 or trainer.steps == steps):
                trainer.save(checkpoint)
            if show:
                show(metrics)
            if on_step:
                on_step(trainer.steps, metrics)
    return trainer.history


def resume(trainer: Trainer, checkpoint: PathLike | None, order: dict[str, int]) -> None:
    """Restore the checkpoint if it exists, and otherwise start it. `order` is that of this run's data."""
    if checkpoint is not None and os.path.exists(as_text(checkpoint)):
        trainer.restore(checkpoint)
        if trainer.data_order and trainer.data_order != order:
            raise ShoalError(
                f"cannot resume from {as_text(checkpoint)}: its data came in the order {trainer.data_order}, "
                f"and this run's come in the order {order}"
            )
    trainer.data_order = order
    if checkpoint is not None and not os.path.exists(checkpoint):
        trainer.save(checkpoint)  # a path that cannot be written should fail before the work, not after it


@contextlib.contextmanager
def _progress_bar(done: int, steps: int) -> Iterator[Callable[[Metrics], None]]:
    if done >= steps or not (sys.stderr and sys.stderr.isatty()):
        with progress.task("Training", max(steps - done, 0), "steps") as advance:
            yield lambda metrics: advance(1)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        "Training",
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        "{task.description}",
    )
    with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("", total=steps, completed=done)
        yield lambda metrics: bar.update(task, advance=1, description=f"loss {metrics['loss']:.4g}")
