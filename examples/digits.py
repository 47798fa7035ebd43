"""Train a diffusion transformer on scikit-learn's handwritten digits, and generate some.

    pip install ".[plot]" scikit-learn
    python examples/digits.py

The model learns a rectified flow: at a point on the line from an image to noise, it predicts the line's
direction. The run can be stopped at any time, and the same command resumes from the last checkpoint.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import shoal as sh
from shoal import models, ops, train

try:
    from matplotlib.figure import Figure
    from sklearn.datasets import load_digits
    from sklearn.svm import SVC
except ImportError as error:
    sys.exit(f'{error}. This example needs: pip install ".[plot]" scikit-learn')

IMAGE_SIZE, CLASSES, MAX_PIXEL = 8, 10, 16
NO_CLASS = CLASSES
LABEL_DROPOUT = 0.1
SAMPLING_STEPS, GUIDANCE = 16, 2.0
SHOWN_PER_CLASS = 8


def loss_graph(model, batch_size, seed):
    graph = sh.Graph("digits")
    images = graph.input("images", (batch_size, 1, IMAGE_SIZE, IMAGE_SIZE))
    labels = graph.input("labels", (batch_size,), "int64")
    return add_loss(graph, model, images, labels, train.Random(graph), seed)


def add_loss(graph, model, images, labels, random, seed):
    params = {name: graph.param(name, x.shape, value=x) for name, x in model.init(seed).items()}
    batch_size = images.shape[0]
    noise, times = random.normal(images.shape), ops.sigmoid(random.normal(batch_size))
    labels = ops.where(random.uniform(batch_size) < LABEL_DROPOUT, NO_CLASS, labels)
    noisy = images + times[:, None, None, None] * (noise - images)
    graph.set_outputs(loss=ops.square(model(params, noisy, times, labels) - (noise - images)).mean())
    return graph


def sample(model, params, labels, seed, device):
    """Generate an image for each label by Euler steps from noise, with classifier-free guidance."""

    def denoise(params, images, now):
        both = ops.concatenate([images, images])
        classes = images.graph.constant(np.concatenate([labels, np.full_like(labels, NO_CLASS)]))
        guided, unguided = ops.split(model(params, both, ops.broadcast_to(now, classes.shape), classes), 2)
        return images - (unguided + GUIDANCE * (guided - unguided)) / SAMPLING_STEPS

    denoise = sh.jit(denoise, device=device)
    images = np.random.default_rng(seed).standard_normal((len(labels), 1, IMAGE_SIZE, IMAGE_SIZE), np.float32)
    for step in range(SAMPLING_STEPS):
        images = denoise(params, images, 1 - step / SAMPLING_STEPS)
    return np.clip((images[:, 0] + 1) * MAX_PIXEL / 2, 0, MAX_PIXEL)


def plot_samples(images, path):
    """Save generated images as a grid, with a column for each digit."""
    framed = np.pad(images[: SHOWN_PER_CLASS * CLASSES], [(0, 0), (1, 1), (1, 1)])
    grid = np.block([list(row) for row in framed.reshape(-1, CLASSES, IMAGE_SIZE + 2, IMAGE_SIZE + 2)])
    figure = Figure(figsize=(grid.shape[1] / 16, grid.shape[0] / 16), dpi=96)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(grid, cmap="gray_r", vmin=0, vmax=MAX_PIXEL, interpolation="nearest")
    axes.set_axis_off()
    figure.savefig(path)


def plot_losses(losses, path):
    window = max(len(losses) // 50, 1)
    figure = Figure(figsize=(6, 3.5), dpi=96, layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss", yscale="log")
    axes.plot(range(1, len(losses) + 1), losses, color="lightsteelblue", linewidth=0.5)
    axes.plot(range(window, len(losses) + 1), np.convolve(losses, np.ones(window) / window, "valid"))
    figure.savefig(path)


def training_data(digits):
    return {
        "images": (digits.images[:, None] * 2 / MAX_PIXEL - 1).astype(np.float32),
        "labels": digits.target,
    }


def main(options):
    digits = load_digits()
    data = training_data(digits)
    model = models.DiT(IMAGE_SIZE, 1, CLASSES, patch=2, width=options.width, depth=options.depth, heads=4)
    rate = train.cosine_schedule(2e-3, options.steps, warmup=options.steps // 20)
    trainer = train.Trainer(
        loss_graph(model, options.batch_size, options.seed),
        train.AdamW(rate, beta2=0.99),
        clip_norm=1.0,
        seed=options.seed,
        session=sh.Session(options.device),
    )

    options.output.mkdir(parents=True, exist_ok=True)
    started = time.perf_counter()
    batches = train.Batches(data, options.batch_size, options.seed)
    checkpoint = options.output / "checkpoint.safetensors"
    losses = train.fit(trainer, batches, options.steps, checkpoint=checkpoint)["loss"]
    seconds = time.perf_counter() - started
    print(f"Step {trainer.steps} after {seconds:.0f} s, loss {np.mean(losses[-100:]):.3f}")

    labels = np.tile(np.arange(CLASSES), options.samples)
    images = sample(model, trainer.params, labels, options.seed, options.device)
    plot_samples(images, options.output / "samples.png")
    plot_losses(losses, options.output / "loss.png")
    predicted = SVC(gamma=0.001).fit(digits.data, digits.target).predict(images.reshape(len(labels), -1))
    print(
        f"A classifier agrees with the label asked for on {np.mean(predicted == labels):.1%} of {len(labels)}"
    )
    print(f"Wrote samples.png and loss.png to {options.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("build/digits"), help="folder for all files")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument(
        "--samples", type=int, default=20, help="how many of each digit to generate and classify"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    if (options := parser.parse_args()).samples < 1:
        parser.error("--samples must be at least 1")
    try:
        main(options)
    except (sh.ShoalError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes from the last checkpoint.")
