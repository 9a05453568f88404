"""Run a Darknet network on a picture. Print and draw a detector's boxes, or print a classifier's best five.

    python examples/darknet_inference.py yolov3.cfg yolov3.weights dog.jpg --names coco.names

With no files, it makes a picture of coloured squares and a tiny detector for them.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import graphc
from graphc import darknet

SQUARES = {"red": (32, 48), "green": (128, 16), "blue": (192, 80)}
SQUARES_CFG = """
[net]
width=128
height=128
channels=3

[convolutional]
filters=8
size=16
stride=16
activation=linear

[yolo]
classes=3
anchors=16,16
"""


def make_squares(folder):
    """The paths of a cfg, its weights and a picture."""
    cfg, weights, picture = (Path(folder, name) for name in ("squares.cfg", "squares.weights", "squares.png"))
    image = Image.new("RGB", (256, 160))
    for channel, (left, top) in enumerate(SQUARES.values()):
        image.paste(tuple(255 * (c == channel) for c in range(3)), (left, top, left + 32, top + 32))
    image.save(picture)

    # Each cell proposes its own square. Its class is the colour that outweighs the other two there.
    cfg.write_text(SQUARES_CFG)
    net, filters = darknet.load(cfg), np.zeros((8, 3, 16, 16))
    filters[5:] = 10 * (2 * np.eye(3) - 1)[:, :, None, None] / 16**2
    net.load_state_dict({"0.linear.weight": filters, "0.linear.bias": [0, 0, 0, 0, 9, -6, -6, -6]})
    net.save_weights(weights)
    return cfg, weights, picture


def letterbox(image, shape):
    """The picture, scaled to fit and centred on grey, as a batch of one. Then the scale and the offset."""
    channels, height, width = shape
    if channels not in (1, 3):
        raise ValueError(f"the network takes {channels} channels, which no picture has")
    ratio = min(width / image.width, height / image.height)
    w, h = (max(1, round(side * ratio)) for side in image.size)
    left, top = (width - w) // 2, (height - h) // 2
    scaled = image.convert("L" if channels == 1 else "RGB").resize((w, h), Image.Resampling.BILINEAR)
    x = np.full((1, *shape), 0.5, "float32")
    x[0, :, top : top + h, left : left + w] = np.atleast_3d(scaled).transpose(2, 0, 1) / 255
    return x, (w / image.width, h / image.height), (left, top)


def run(cfg, weights, picture, names, args):
    def name(index):
        return names[index] if index < len(names) else f"class {index}"

    net = darknet.load(cfg, weights, batch_norm=args.batch_norm, dialect=args.dialect)
    image = ImageOps.exif_transpose(Image.open(picture)).convert("RGB")
    x, scale, offset = letterbox(image, net.input_shape)
    if not net.detects:
        scores = net.predict(x, args.device)[0][0]
        for index in np.argsort(-scores)[:5]:
            print(f"{name(index):<20} {scores[index]:4.0%}")
        return

    (found,) = net.detect(x, args.threshold, args.overlap, args.device)
    boxes = ((found.boxes.reshape(-1, 2, 2) - offset) / scale).clip(0, image.size).reshape(-1, 4)
    draw = ImageDraw.Draw(image)
    print(f"{'':<20}score  left   top right bottom")
    for box, score, index in zip(
        boxes.round().astype(int).tolist(), found.scores, found.classes, strict=True
    ):
        print(f"{name(index):<20} {score:4.0%}", *(f"{side:5}" for side in box))
        colour = f"hsv({(50 + index * 137) % 360}, 60%, 100%)"
        draw.rectangle(box, outline=colour, width=max(2, image.height // 250))
        draw.text((box[0], max(0, box[1] - 12)), name(index), colour, stroke_width=1, stroke_fill="black")
    image.save(args.out)
    print(f"Wrote {args.out}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", help="a .cfg, its .weights and a picture")
    parser.add_argument("--names", type=Path, help="a file with the name of a class on each line")
    parser.add_argument("--threshold", type=float, default=0.5, help="the score that a box must exceed")
    parser.add_argument(
        "--overlap", type=float, default=0.45, help="the most that two boxes of a class may share"
    )
    parser.add_argument(
        "--batch-norm", choices=["cpu", "gpu"], default="cpu", help="the build of pjreddie's to match"
    )
    parser.add_argument("--dialect", choices=["pjreddie", "alexeyab"], help="by default, what the cfg needs")
    parser.add_argument("--device", help="cpu, cuda, opencl or numpy")
    parser.add_argument("--out", default="detections.png")
    args = parser.parse_args()
    if len(args.files) not in (0, 3):
        parser.error("give a .cfg, its .weights and a picture, or no files")
    try:
        if args.files:
            run(*args.files, args.names.read_text("utf-8-sig").splitlines() if args.names else [], args)
        else:
            with tempfile.TemporaryDirectory() as folder:
                run(*make_squares(folder), list(SQUARES), args)
    except (graphc.GraphError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
