"""Transcribes speech with wav2vec 2.0, and fine-tunes it on clips of any length.

    python examples/transcribe.py speech.wav
    python examples/transcribe.py clips/*.wav --epochs 3 --save tuned.safetensors
    python examples/transcribe.py speech.wav --weights tuned.safetensors

To fine-tune, each clip needs its words in a .txt file of the same name. The weights are
facebook/wav2vec2-base-960h (Baevski, Zhou, Mohamed and Auli; Apache 2.0), and come from huggingface.co.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import graphc
import graphc.tensor as T
from graphc import nn

MODEL = "facebook/wav2vec2-base-960h"
RATE = 16000
SHORTEST = 400  # samples, which make one frame
WIDTH, HEADS = 768, 12
gelu = nn.GELU()


class Parts(nn.Module):
    """Modules under the names that the published weights have."""

    def __init__(self, **parts):
        vars(self).update(parts)


class Layer(nn.Module):
    def __init__(self):
        self.attention = Parts(**{f"{name}_proj": nn.Linear(WIDTH, WIDTH) for name in ("q", "k", "v", "out")})
        self.feed_forward = Parts(
            intermediate_dense=nn.Linear(WIDTH, 4 * WIDTH), output_dense=nn.Linear(4 * WIDTH, WIDTH)
        )
        self.layer_norm, self.final_layer_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        attention, dense = self.attention, self.feed_forward
        q, k, v = (
            project(x).reshape((x.shape[0], x.shape[1], HEADS, WIDTH // HEADS)).swapaxes(1, 2)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        attended = nn.functional.scaled_dot_product_attention(q, k, v).swapaxes(1, 2).reshape(x.shape)
        x = self.layer_norm(x + attention.out_proj(attended))
        return self.final_layer_norm(x + dense.output_dense(gelu(dense.intermediate_dense(x))))


class Positions(nn.Module):
    """A wide convolution along time, whose weights are a direction and a length for each tap."""

    def __init__(self):
        self.weight_v = nn.Parameter(np.ones((WIDTH, WIDTH // 16, 128)), "float32")
        self.weight_g = nn.Parameter(np.ones((1, 1, 128)), "float32")
        self.bias = nn.Parameter(np.zeros(WIDTH), "float32")

    def forward(self, x):
        weight = self.weight_v * (self.weight_g[0, 0] / T.norm(self.weight_v, 2, (0, 1)))
        y = nn.functional.conv1d(x.swapaxes(1, 2), weight, self.bias, padding=64, groups=16)
        return gelu(y[:, :, :-1]).swapaxes(1, 2)


class Wav2Vec2(nn.Module):
    """From (batch, samples) to (frames, batch, symbols) logits. A frame is 20 ms."""

    def __init__(self, symbols):
        first = Parts(conv=nn.Conv1d(1, 512, 10, 5, bias=False), layer_norm=nn.GroupNorm(512, 512))
        later = [Parts(conv=nn.Conv1d(512, 512, size, 2, bias=False)) for size in (3, 3, 3, 3, 2, 2)]
        self.wav2vec2 = Parts(
            feature_extractor=Parts(conv_layers=[first, *later]),
            feature_projection=Parts(layer_norm=nn.LayerNorm(512), projection=nn.Linear(512, WIDTH)),
            encoder=Parts(
                pos_conv_embed=Parts(conv=Positions()),
                layer_norm=nn.LayerNorm(WIDTH),
                layers=nn.Sequential(*(Layer() for _ in range(12))),
            ),
        )
        self.lm_head = nn.Linear(WIDTH, symbols)

    def forward(self, samples):
        first, *later = self.wav2vec2.feature_extractor.conv_layers
        projection, encoder = self.wav2vec2.feature_projection, self.wav2vec2.encoder
        x = gelu(first.layer_norm(first.conv(samples[:, None, :])))
        for layer in later:
            x = gelu(layer.conv(x))
        x = projection.projection(projection.layer_norm(x.swapaxes(1, 2)))
        x = encoder.layers(encoder.layer_norm(x + encoder.pos_conv_embed.conv(x)))
        return self.lm_head(x).swapaxes(0, 1)


def pretrained(weights=None):
    """The model, and its symbols. The first is CTC's blank, and "|" is a space."""
    from huggingface_hub import hf_hub_download

    numbers = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_bytes())
    model = Wav2Vec2(len(numbers))
    graphc.load(model, weights or hf_hub_download(MODEL, "model.safetensors"))
    return model, sorted(numbers, key=numbers.get)


def read_clip(path):
    """(1, samples): in mono at 16 kHz, with a mean of 0 and a variance of 1."""
    import soundfile
    from scipy.signal import resample_poly

    with path.open("rb") as file:
        try:
            channels, rate = soundfile.read(file, always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{path} cannot be read as sound: {error.error_string}") from None
    if len(channels) * RATE < SHORTEST * rate:
        raise ValueError(f"{path} is shorter than {1000 * SHORTEST // RATE} ms")
    samples = resample_poly(channels.mean(1), RATE, rate)
    return ((samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)).astype("float32")[None]


def read_labels(path, symbols):
    """Punctuation is dropped, since the model has no symbols for it."""
    try:
        words = path.read_text("utf-8-sig").upper().replace("\u2019", "'").split()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it in that encoding") from None
    if lacking := sorted({c for word in words for c in word if c.isalnum() and c not in symbols}):
        raise ValueError(f"{path} has {' '.join(lacking)}, but the model knows only the letters A to Z")
    spelt = "|".join(filter(None, ("".join(c for c in word if c in symbols) for word in words)))
    return np.array([[symbols.index(c) for c in spelt]], "int64")


def fine_tune(model, clips, labels, epochs, rate):
    """One clip a step. All lengths share the same kernels."""
    samples, wanted = T.fmatrix("samples"), T.lmatrix("labels")
    model.wav2vec2.feature_extractor.requires_grad_(False)
    loss = nn.CTCLoss()(model(samples), wanted)
    updates = graphc.optim.AdamW(model.parameters(), rate, clip_norm=1).updates(loss)
    step = graphc.function([samples, wanted], loss, updates=updates, dynamic_axes={samples: [1], wanted: [1]})
    for epoch in range(1, epochs + 1):
        losses = [step(*example) for example in zip(clips, labels, strict=True)]
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}")


def transcribe(model, symbols, clips):
    samples = T.fmatrix("samples")
    logits = graphc.function([samples], model(samples), dynamic_axes={samples: [1]})
    for clip in clips:
        ((best,),) = nn.ctc_beam_search(logits(clip))
        yield " ".join("".join(symbols[n] for n in best.label).replace("|", " ").split())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clips", type=Path, nargs="+", help="WAV or FLAC files, at any rate")
    parser.add_argument("--epochs", type=int, default=0, help="fine-tune on the clips first")
    parser.add_argument("--rate", type=float, default=1e-5, help="the learning rate")
    parser.add_argument("--weights", type=Path, help="start from these, and not from the published ones")
    parser.add_argument("--save", type=Path, help="write the weights there after fine-tuning")
    options = parser.parse_args()
    try:
        clips = list(map(read_clip, options.clips))
        model, symbols = pretrained(options.weights)
        if options.epochs:
            labels = [read_labels(path.with_suffix(".txt"), symbols) for path in options.clips]
            for path, clip, own in zip(options.clips, clips, labels, strict=True):
                frames = (clip.size - SHORTEST) // 320 + 1
                if frames < own.size + (np.diff(own) == 0).sum():  # a blank must part a doubled letter
                    raise ValueError(f"{path} is too short for its words")
            fine_tune(model, clips, labels, options.epochs, options.rate)
        if options.save:
            graphc.save(model, options.save)
    except (OSError, ValueError) as error:
        sys.exit(f"transcribe.py: {error}")
    for path, text in zip(options.clips, transcribe(model, symbols, clips), strict=True):
        print(f"{path}: {text}")


if __name__ == "__main__":
    main()
