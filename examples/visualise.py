"""Show what a network's feature maps respond to, by a deconvnet and by guided backpropagation.

    python examples/visualise.py                              # on four digits that it has not seen
    python examples/visualise.py --image mine.png --layer conv3

It first trains a small network on MNIST digits, light on dark and about 40 pixels high. Then it takes one
grey 144 x 144 image through it, and projects the strongest cell of the most active maps back to the pixels.
No convolution is padded, and two of the pooling layers get an odd size.
"""

import argparse
from pathlib import Path

import numpy as np
from contact_sheet import centred, draw
from PIL import Image
from read_digits import Array, load_digits, positive

import graphc
import graphc.tensor as T
from graphc import nn, optim

SIDE, BATCH, COLUMNS, METHODS = 144, 32, 4, ("deconvnet", "guided")


def network() -> nn.Sequential:
    """The last layer has a map for each digit."""
    return nn.Sequential(
        {
            "conv1": nn.Sequential(nn.Conv2d(1, 16, 5), nn.ReLU()),  # 140 x 140
            "pool1": nn.MaxPool2d(2),
            "conv2": nn.Sequential(nn.Conv2d(16, 32, 4), nn.ReLU()),  # 67 x 67
            "pool2": nn.MaxPool2d(2),
            "conv3": nn.Sequential(nn.Conv2d(32, 48, 3), nn.ReLU()),  # 31 x 31
            "pool3": nn.MaxPool2d(2),
            "conv4": nn.Sequential(nn.Conv2d(48, 64, 3), nn.ReLU()),  # 13 x 13
            "digits": nn.Conv2d(64, 10, 1),
        }
    )


def doubled(images: Array) -> Array:
    return images.repeat(2, -1).repeat(2, -2)


def train(model: nn.Module, data: tuple[Array, Array], steps: int, device: str | None) -> None:
    """A digit's score is the largest cell of its map, so the network serves images of any size."""
    images, digits = T.ftensor4("images"), T.ivector("digits")
    loss = nn.CrossEntropyLoss()(model(images).max((2, 3)), digits)
    updates = optim.Adam(model.parameters(), 2e-3).updates(loss)
    step = graphc.function([images, digits], loss, updates=updates, device=device)
    batches = np.random.default_rng(0).integers(len(data[0]), size=(steps, BATCH))
    losses = [step(doubled(data[0][batch, None]), data[1][batch]) for batch in batches]
    print(f"Training took the loss from {losses[0]:.2f} to {np.mean(losses[-20:]):.2f}.")


def four_digits(images: Array, digits: Array) -> Array:
    margin = (SIDE // 2 - 56) // 2
    a, b, c, d = (np.pad(doubled(images[digits == digit][0]), margin) for digit in (2, 3, 5, 8))
    return np.block([[a, b], [c, d]])


def grey_file(path: str) -> Array:
    try:
        with Image.open(path) as image:
            return np.asarray(image.convert("L").resize((SIDE, SIDE)), "float32") / 255
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main() -> None:
    nn.manual_seed(0)
    model = network()
    images, feature_map = T.ftensor4("images"), T.iscalar("feature_map")
    layers = nn.visualise.layer_outputs(model, images)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--image", type=grey_file, help="a file, which is made grey and 144 x 144")
    parser.add_argument("--layer", choices=[name for name in layers if name.isalnum()], default="digits")
    parser.add_argument("--steps", type=positive, default=400, help="training batches (default: %(default)s)")
    parser.add_argument("--device", help="auto, cuda, opencl, cpu or numpy (default: GRAPHC_FLAGS, or auto)")
    parser.add_argument("--picture", type=Path, default=Path("features.png"), help="(default: %(default)s)")
    args = parser.parse_args()

    train_data, test_data = load_digits()
    train(model, train_data, args.steps, args.device)
    image = four_digits(*test_data) if args.image is None else args.image

    layer, batch = layers[args.layer], image[None, None]
    peaks = graphc.function([images], layer.max((0, 2, 3)), device=args.device)(batch)
    projections = [nn.visualise.project(layer, images, feature_map, method) for method in METHODS]
    project = graphc.function([images, feature_map], projections, device=args.device)

    rows, chosen = [[("image", image)] for _ in METHODS], np.argsort(-peaks)[:COLUMNS].tolist()
    for index in chosen:
        for row, method, pixels in zip(rows, METHODS, project(batch, index), strict=True):
            row.append((f"{method}: {args.layer}, map {index}", centred(pixels[0, 0])))
    draw(rows, args.picture, zoom=2)
    print(f"The most active maps of {args.layer} are {chosen}. They are in {args.picture}.")


if __name__ == "__main__":
    main()
