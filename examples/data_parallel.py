"""Train the digit classifier on several processes, and go on from a checkpoint if there is one.

    mpiexec -n 2 python examples/data_parallel.py
    mpiexec -n 2 python examples/data_parallel.py --epochs 6 --checkpoint digits.safetensors

Each rank takes an equal share of every batch, so the result is that of one process, up to rounding.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from read_digits import load_digits, positive

import graphc
import graphc.tensor as T
from graphc import nn, optim

BATCH = 160


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=positive, default=3, help="(default: %(default)s)")
    parser.add_argument("--checkpoint", type=Path, metavar="FILE", help="written after each epoch")
    parser.add_argument("--device", help="auto, cuda, opencl, cpu or numpy (default: GRAPHC_FLAGS, or auto)")
    args = parser.parse_args()
    world = graphc.distributed.init()
    (x, y), _ = load_digits()

    nn.manual_seed(0)
    model = nn.models.LeNet()
    optimiser = optim.SGD(model.parameters(), 0.02, momentum=0.9)
    state = {"model": model, "optimiser": optimiser, "epochs": graphc.shared(0)}
    if world.rank == 0 and args.checkpoint and args.checkpoint.exists():
        graphc.load(state, args.checkpoint)
    world.broadcast(state)

    images, digits = T.ftensor4("images"), T.ivector("digits")
    loss = nn.CrossEntropyLoss()(model(images), digits)
    loss, *gradients = world.average([loss, *T.grad(loss, model.parameters())])
    step = graphc.function([images, digits], loss, updates=optimiser.updates(gradients), device=args.device)

    for epoch in range(int(state["epochs"].get_value()), args.epochs):
        started, batches = (
            time.perf_counter(),
            np.random.default_rng(epoch).permutation(len(x)).reshape(-1, BATCH),
        )
        losses = [step(x[rows, None], y[rows]) for rows in map(world.share, batches)]
        state["epochs"].set_value(epoch + 1)
        if world.rank == 0:
            rate = len(x) / (time.perf_counter() - started)
            print(f"epoch {epoch + 1}: loss {np.mean(losses):.5f}, {rate:.0f} images a second", flush=True)
            if args.checkpoint:
                graphc.save(state, args.checkpoint)


if __name__ == "__main__":
    main()
