"""Train the diffusion transformer of digits.py on several ranks.

    pip install ".[mpi,plot]" scikit-learn
    mpiexec -n 2 python examples/digits_on_a_mesh.py
    python examples/digits_on_a_mesh.py --world 2      # prints the command for the other machine

The batches and the noise do not depend on the number of ranks, so a run can resume from its checkpoint with
a different number.
"""

import argparse
import sys
from pathlib import Path

import digits
import numpy as np

import shoal as sh
from shoal import mesh, models, train


def loss_graph(model, seed):
    graph = sh.Graph("digits")
    images = graph.input("images", ("batch", 1, digits.IMAGE_SIZE, digits.IMAGE_SIZE))
    labels = graph.input("labels", ("batch",), "int64")
    row_keys = graph.input("random_key", ("batch",), "int64")
    return digits.add_loss(graph, model, images, labels, train.Random(row_keys), seed)


def main(options):
    model = models.DiT(
        digits.IMAGE_SIZE, 1, digits.CLASSES, width=options.width, depth=options.depth, heads=4
    )

    def log(step, metrics):
        if step % options.checkpoint_every == 0:
            print(f"Step {step}, loss {metrics['loss']:.3f}", flush=True)

    # Under MPI only rank 0 returns from `connect`. The other ranks stay inside it and serve its requests.
    with mesh.connect(options.world) as ranks:
        options.output.mkdir(parents=True, exist_ok=True)
        job = mesh.Job(
            loss_graph(model, options.seed),
            train.AdamW(train.cosine_schedule(2e-3, options.steps, warmup=options.steps // 20), beta2=0.99),
            digits.training_data(digits.load_digits()),
            options.batch_size,
            options.steps,
            clip_norm=1.0,
            seed=options.seed,
            checkpoint=options.output / "checkpoint.safetensors",
            checkpoint_every=options.checkpoint_every,
        )
        report = ranks.train(job, log)

    for rank, stats in enumerate(report.ranks):
        print(
            f"Rank {rank} on {stats.name}, {stats.device}: {stats.samples} samples, "
            f"{stats.compute_seconds:.1f} s of compute, {stats.communication_seconds:.1f} s of communication"
        )
    labels = np.tile(np.arange(digits.CLASSES), digits.SHOWN_PER_CLASS)
    images = digits.sample(model, report.params, labels, options.seed, "auto")
    digits.plot_samples(images, options.output / "samples.png")
    print(f"Wrote samples.png to {options.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--world", type=int, help="how many ranks; under MPI, as many as it started")
    parser.add_argument("--output", type=Path, default=Path("build/digits-mesh"), help="folder for all files")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--checkpoint-every", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=64, help="the global batch size, over all ranks")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    try:
        main(parser.parse_args())
    except (sh.ShoalError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes from the last checkpoint.")
