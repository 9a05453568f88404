"""Classify handwritten digits, in the manner of Torch: modules, an optimiser, and train and eval modes.

    python examples/mnist_classifier.py
    python examples/mnist_classifier.py --device cpu --epochs 2 --images 500

It learns from 4,000 MNIST digits, and is tested on another 1,000. read_digits.py says where they are from.
"""

import argparse
import math

import numpy as np
from read_digits import load_digits, positive

import graphc
import graphc.tensor as T
from graphc import nn, optim

BATCH, RATE = 50, 0.05


def network() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 5, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    return nn.Sequential(
        block(1, 32),
        block(32, 64),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, 200),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(200, 10),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", help="auto, cuda, opencl, cpu or numpy (default: GRAPHC_FLAGS, or auto)")
    parser.add_argument("--epochs", type=positive, default=10, help="(default: %(default)s)")
    parser.add_argument("--images", type=positive, help="use at most this many to train, and to test")
    args = parser.parse_args()
    (train_x, train_y), (test_x, test_y) = (
        (x[: args.images, None], y[: args.images]) for x, y in load_digits()
    )

    nn.manual_seed(0)
    model = network()
    print(nn.summary(model, (BATCH, 1, 28, 28)), end="\n\n")

    # The mode counts when the model is called, so the two functions keep theirs. They share the weights.
    images, digits = T.ftensor4("images"), T.ivector("digits")
    loss = nn.CrossEntropyLoss()(model.train()(images), digits)
    optimiser = optim.SGD(model.parameters(), RATE, momentum=0.9, weight_decay=5e-4)
    train = graphc.function([images, digits], loss, updates=optimiser.updates(loss), device=args.device)
    classify = graphc.function([images], model.eval()(images).argmax(1), device=args.device)

    rng = np.random.default_rng(0)
    for epoch in range(args.epochs):
        optimiser.lr = RATE * (1 + math.cos(math.pi * epoch / args.epochs)) / 2  # nothing is compiled again
        batches = np.split(rng.permutation(len(train_x)), range(BATCH, len(train_x), BATCH))
        mean_loss = np.mean([train(train_x[batch], train_y[batch]) for batch in batches])
        accuracy = np.mean(classify(test_x) == test_y)
        print(f"epoch {epoch + 1}: rate {optimiser.lr:.4f}, loss {mean_loss:.4f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
