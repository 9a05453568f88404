"""Classify a photo with timm's pretrained ResNet-18, and draw what its feature maps see there.

    python examples/pretrained_resnet.py
    python examples/pretrained_resnet.py mine.jpg --layers layer2 layer3.0
    python examples/pretrained_resnet.py --model my/folder

The weights are timm/resnet18.a1_in1k (Wightman, Touvron and Jégou; Apache 2.0), and come from huggingface.co
unless a folder is named. The default photo is the US Navy's of Grace Hopper, which Matplotlib ships.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from contact_sheet import centred, draw
from PIL import Image, ImageOps

import graphc
import graphc.tensor as T
from graphc import nn

MODEL, NAMES = "timm/resnet18.a1_in1k", "microsoft/resnet-50"  # the first has no names for its classes
SIDE, CROP, MEAN, DEVIATION = 224, 0.95, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # as in its config.json
COLUMNS = 4


def files(folder: Path | None) -> tuple[Path, Path]:
    """The weights, and a config.json that may have `id2label`."""
    if folder:
        return folder / "model.safetensors", folder / "config.json"
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(MODEL, "model.safetensors")), Path(hf_hub_download(NAMES, "config.json"))


def photo(path: str | None) -> np.ndarray:
    """The middle square, as (rows, columns, colours) from 0 to 1."""
    if not path:
        from matplotlib.cbook import get_sample_data

        path = get_sample_data("grace_hopper.jpg", asfileobj=False)
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    shorter = int(SIDE / CROP)
    image = image.resize([shorter * n // min(image.size) for n in image.size], Image.Resampling.BICUBIC)
    left, top = (round((n - SIDE) / 2) for n in image.size)
    return np.asarray(image.crop((left, top, left + SIDE, top + SIDE)), "float32") / 255


def features(layer: graphc.Variable, images: graphc.Variable, batch: np.ndarray, device: str | None) -> list:
    """The most active maps, each with its strongest cell taken back to the pixels."""
    feature_map = T.iscalar("feature_map")
    peaks = graphc.function([images], layer.max((0, 2, 3)), device=device)(batch)
    pixels = nn.visualise.project(layer, images, feature_map, "guided")[0].transpose(1, 2, 0)
    project = graphc.function([images, feature_map], pixels, device=device)
    return [(index, project(batch, index)) for index in np.argsort(-peaks)[:COLUMNS].tolist()]


def main() -> None:
    model, images = nn.models.ResNet18().eval(), T.ftensor4("images")
    layers = nn.visualise.layer_outputs(model, images)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photo", nargs="?", help="an image file")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help="one that holds model.safetensors")
    maps = [name for name, layer in layers.items() if layer.ndim == 4]
    parser.add_argument("--layers", nargs="*", choices=maps, default=["layer2", "layer4"], metavar="NAME")
    parser.add_argument("--picture", type=Path, default=Path("features.png"), help="(default: %(default)s)")
    parser.add_argument(
        "--logits", type=Path, metavar="FILE", help="save the network's input and logits as .npz"
    )
    parser.add_argument("--device", help="auto, cuda, opencl, cpu or numpy (default: GRAPHC_FLAGS, or auto)")
    args = parser.parse_args()
    try:
        image, (weights, config) = photo(args.photo), files(args.model)
        graphc.load(model, weights)
    except (OSError, graphc.CheckpointError) as error:
        parser.error(str(error))
    names = json.loads(config.read_bytes()).get("id2label", {}) if config.exists() else {}

    batch = ((image - MEAN) / DEVIATION).astype("float32").transpose(2, 0, 1)[None]
    logits, chances = graphc.function([images], [layers[""], T.nnet.softmax(layers[""])], device=args.device)(
        batch
    )
    for index in np.argsort(-chances[0])[:5]:
        print(f"{chances[0, index]:6.1%}  {names.get(str(index), f'class {index}')}")
    if args.logits:
        np.savez(args.logits, images=batch, logits=logits)

    rows = [[("photo", image)] for _ in args.layers]
    for row, name in zip(rows, args.layers, strict=True):
        found = features(layers[name], images, batch, args.device)
        row += [(f"{name}, map {index}", centred(pixels)) for index, pixels in found]
    if rows:
        draw(rows, args.picture)
        print(f"The strongest features, by guided backpropagation, are in {args.picture}.")


if __name__ == "__main__":
    main()
