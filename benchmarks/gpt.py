"""A small GPT that decodes a token at a time, with a key and value cache that grows by concatenation.

Both libraries are fed the same tokens, so that a near tie cannot part their ways. The status is 1 if any
token's logits disagree with PyTorch's.
"""

import argparse
import sys
import time

import numpy as np

import graphc
import graphc.tensor as T
from benchmarks import fresh, summary
from benchmarks.agreement import TOLERANCES
from graphc import nn

WARM_UP = 5
SIZES = {"layers": 6, "width": 384, "heads": 6, "vocabulary": 4096, "context": 256}
CONTENDERS = {"graphc": "graphc", "torch": "PyTorch"}


class _Block(nn.Module):
    def __init__(self, width, heads):
        self.heads, self.depth = heads, width // heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x, keys, values):
        qkv = self.qkv(self.norm1(x)).reshape((3, 1, self.heads, 1, self.depth))
        keys, values = T.concatenate([keys, qkv[1]], 2), T.concatenate([values, qkv[2]], 2)
        scores = T.matmul(qkv[0], keys.swapaxes(2, 3)) * np.float32(self.depth**-0.5)
        attended = T.matmul(T.nnet.softmax(scores, axis=-1), values)
        x = x + self.projection(attended.reshape((1, self.heads * self.depth)))
        return x + self.mlp(self.norm2(x)), keys, values


class Gpt(nn.Module):
    """For one sequence. The cache is each layer's keys and values, all (1, heads, tokens so far, depth)."""

    def __init__(self, layers, width, heads, vocabulary, context):
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(layers)))
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, token, position, *cache):
        x, grown = self.tokens(token) + self.positions(position), []
        for block, keys, values in zip(self.blocks, cache[::2], cache[1::2], strict=True):
            x, keys, values = block(x, keys, values)
            grown += [keys, values]
        return [self.output(self.norm(x)), *grown]


def _in_graphc(model, sizes):
    inputs = [T.lvector("token"), T.lvector("position"), *(T.ftensor4() for _ in range(2 * sizes["layers"]))]
    return graphc.function(inputs, model(*inputs), device="cpu")


def _in_torch(model, sizes):
    from benchmarks import torch_models  # graphc's process is to have none of PyTorch's threads

    return torch_models.gpt_step(torch_models.load(torch_models.Gpt(**sizes), model.state_dict()))


def measure(contender, tokens, sizes=SIZES):
    """The seconds of each warm-up token and of each later one, and all their logits."""
    nn.manual_seed(0)
    step = (_in_torch if contender == "torch" else _in_graphc)(Gpt(**sizes), sizes)
    text = np.random.default_rng(1).integers(sizes["vocabulary"], size=(WARM_UP + tokens, 1))
    empty = np.zeros((1, sizes["heads"], 0, sizes["width"] // sizes["heads"]), "float32")
    cache, seconds, logits = [empty] * 2 * sizes["layers"], [], []
    for position, token in enumerate(text):
        started = time.perf_counter()
        scores, *cache = step(token, np.array([position]), *cache)
        seconds.append(time.perf_counter() - started)
        logits.append(np.asarray(scores)[0])
    return {"warm-up": seconds[:WARM_UP], "seconds": seconds[WARM_UP:], "logits": np.array(logits)}


def faults(ours, theirs):
    errors = np.linalg.norm(ours["logits"] - theirs["logits"], axis=1) / np.linalg.norm(
        theirs["logits"], axis=1
    )
    if errors.max() <= TOLERANCES["float32"][0]:
        return []
    return [f"the logits of token {errors.argmax()} are off by {errors.max():.1e} of their size"]


def _cells(result, peer):
    seconds = result["seconds"]
    return [
        *(f"{1000 * statistic(seconds):.2f}" for statistic in (np.mean, np.median, np.max)),
        f"{sum(peer['seconds']) / sum(seconds):.2f}",
        f"{sum(result['warm-up']):.2f}",
    ]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpt", description=__doc__)
    parser.add_argument("--short", action="store_true", help="5 tokens in place of 200")
    tokens = 5 if parser.parse_args().short else 200
    results = {name: fresh.call("benchmarks.gpt.measure", name, tokens) for name in CONTENDERS}
    summary.print_table(
        f"A GPT of {SIZES['layers']} layers, {SIZES['width']} wide: {tokens} tokens after {WARM_UP}.",
        ["Library", "Mean ms a token", "Median", "Worst", "PyTorch / this", "Warm-up from an empty cache s"],
        [[CONTENDERS[name], *_cells(result, results["torch"])] for name, result in results.items()],
    )
    return summary.verdict(faults(results["graphc"], results["torch"]))


if __name__ == "__main__":
    sys.exit(main())
