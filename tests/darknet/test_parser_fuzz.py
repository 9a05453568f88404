"""Seeded mutations of what graphc parses. Each is accepted, or refused in graphc's own words, within caps.

`python -m tests.darknet.test_parser_fuzz TARGET FIRST COUNT` runs some cases again,
and prints each kind of fault.
"""

import collections
import os
import random
import re
import resource
import signal
import struct
import sys
import tempfile
import traceback
import types
import warnings
from pathlib import Path

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import darknet, settings
from graphc.compat import config as theano_config
from graphc.toolchain import cache
from tests.darknet.darknet_support import REFERENCE
from tests.support import ROOT, run_python

SECONDS = 20  # of processor time for a case: a cap against hangs
MEMORY = 2**28  # beyond what the process has at the start
LONGEST_MESSAGE = 1000

SPELLED = """0 -0 1 -1 2 -2 3 7 64 -99 4096 4097 65536 1000000 300000000 2147483647 2147483648 -2147483648
    1e9 1e-40 1e38 1e999 1e-999 nan NaN inf -inf 0.5 .5 1. 1,5 1_0 0x10 +3 --1 1e
    \u0663 \uff13 \xb2 \xbd \u22121"""
NUMBERS = [*SPELLED.split(), "", "9" * 20, "9" * 5000, "0." + "0" * 400 + "1"]
PIECES = [
    *"[]=,:;#%$~'\"\\/.-\0\t\r\n \x0c\x1a\x85\xa0\u2028\ufeff\u202e\U0001f600\udcff",
    *["//", "${", "$HOME", "%(user)s", "%(path)s", "~nobody-at-all/", "../", "[]", "[net]", "cuda:", "gpu"],
]
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "shift_jis", "utf-7"]
LAYERS = {
    "conv deconv local": "filters size stride pad padding groups batch_normalize binary xnor flipped",
    "connected rnn gru lstm": "output batch_normalize shortcut tanh dontload dontloadscales",
    "maxpool upsample reorg": "size stride padding scale reverse flatten extra",
    "route shortcut": "layers from alpha beta",
    "crop": "crop_height crop_width flip noadjust angle",
    "dropout softmax normalization": "probability groups temperature size alpha beta kappa",
    "yolo region detection": "classes num mask anchors coords side softmax sqrt",
    "avgpool batchnorm l2norm logistic activation cost": "stopbackward dontload activation",
    "conv maxpool local_avgpool reorg3d": "size stride_x stride_y dilation antialiasing share_index reverse",
    "maxpool dropout implicit empty": "maxpool_depth out_channels dropblock dropblock_size_abs filters atoms",
    "route shortcut sam scale_channels": "layers from groups group_id scale_wh",
    "crnn conv_lstm history": "output hidden size pad groups peephole state_constrain history_size",
}
CASES = sorted(REFERENCE.glob("*/"))
CFGS = [(case / "net.cfg").read_text() for case in [*CASES, *sorted(ROOT.glob("tests/darknet/fork/*/"))]]
OWN = "device=cuda:0,floatX=float32,cache_dir=~/a b,cache_limit_mb=64,tune_seconds=1.5,without=a:b,mode=debug"
THEANO = "device=gpu0,floatX=float32,compiledir='/a,b',lib.cnmem=0.8,traceback.limit=8,allow_gc=False"
RC = """[global]\ndevice = gpu1\nfloatX = float32 # note\nbase_compiledir = ~/%(user)s\nforce_device = False
on_unused_input = warn\n[blas]\nldflags = -L/lib\n  -lblas\n[lib]\ncnmem: 0.8\n[traceback]\nlimit = 8\n"""


def mutated(rng, text, separator):
    for _ in range(rng.choice([0, 1, 1, 1, 2, 4])):
        kind, at = rng.randrange(9), rng.randrange(len(text) + 1)
        if kind < 4 and (found := list(re.finditer(r"-?[0-9.]+" if kind else r"\w+", text[:9999]))):
            old = rng.choice(found)
            new = rng.choice(NUMBERS) if kind else rng.choice(found)[0]
            text = text[: old.start()] + new + text[old.end() :]
        elif kind < 6:
            run = rng.choice([*PIECES, "1", "a"]) * rng.choice([1] * 12 + [3, 5000, 100_000])
            text = text[:at] + run + text[at + rng.randrange(3) :]
        else:
            parts = text.split(separator)
            i, j = (rng.randrange(len(parts)) for _ in "ij")
            copies = rng.choice([0, 1, 2] * 9 + [30_000]) if len(parts[i]) < 200 else 1
            parts[j : j + rng.randrange(2)] = [parts[i]] * copies
            text = separator.join(parts)
    return text


def damaged(rng, data):
    at = rng.randrange(len(data) + 1)
    return data[:at] + rng.randbytes(rng.randrange(5)) + data[at + rng.choice([0, 1, 4, len(data)]) :]


def saved(rng, text):
    data = text.encode(rng.choice(ENCODINGS) if rng.random() < 0.15 else "utf-8", "replace")
    return damaged(rng, data) if rng.random() < 0.15 else data


def invented(rng):
    """A few layers, mostly with numbers small enough to be accepted."""

    def number():
        return rng.choice(NUMBERS) if rng.random() < 0.1 else str(rng.choice([1, 1, 1, 2, 2, 3, 4, 6, 12]))

    keys = rng.choice([["channels", "height", "width"]] * 3 + [["inputs"]])
    lines = ["[net]", *(f"{key}={number()}" for key in keys)]
    for index in range(rng.randint(1, 4)):
        kinds, keys = rng.choice(list(LAYERS.items()))
        kind = rng.choice(kinds.split())
        if kind in ("yolo", "region") and rng.random() < 0.7:
            classes, count = rng.choice([1, 3, 10**4, 10**8]), rng.choice([1, 2, 10**4, 10**8])
            size = min(count * (classes + 5), 2**31 - 1)
            lines += ["[avg]", "[conv]", "[reorg]", f"extra={size - 1}", f"[{kind}]"]
            lines += [f"classes={classes}", f"num={count}"]
            continue
        lines.append(f"[{kind}]")
        for key in keys.split():
            if key in ("layers", "from"):
                targets = (rng.randint(-index - 1, index + 1) for _ in range(rng.choice([1, 1, 2])))
                lines.append(f"{key}={','.join(map(str, targets))}")
            elif rng.random() < 0.3:
                lines.append(f"{key}={number()}")
    return "\n".join(lines)


def cfg(rng, folder):
    text = invented(rng) if rng.random() < 0.6 else mutated(rng, rng.choice(CFGS), rng.choice("\n\n[,"))
    (folder / "net.cfg").write_bytes(saved(rng, text))
    net = darknet.load(folder / "net.cfg")
    x = T.TensorType("float32", (False,) * len(net._axes()))()
    shapes = net.shapes()
    assert len(shapes) == len(net) and net.train(rng.random() < 0.3)(x)
    if len(text) < 300 and not re.search(r"\d{3}|\de", text) and max(shape.size for shape in shapes) < 2000:
        image = net.input_shape[:1] if net._flat else net.input_shape
        with np.errstate(all="ignore"):
            outputs = net.predict(np.ones((*[2] * len(net._leading), *image)), "numpy")
        assert [y.shape[-1] for y in outputs] == [shapes[index].size for index in net.outputs]


def weights(rng, folder):
    data = ((case := rng.choice(CASES)) / "net.weights").read_bytes()
    if rng.random() < 0.5:
        version = (rng.choice([0, 0, 1, 2, -1, 999, 1000, 1001, 2**31 - 1, -(2**31)]) for _ in range(3))
        data = struct.pack("<3i", *version) + rng.randbytes(rng.choice([4, 8])) + data[20:]
    data = data[: rng.randrange(24)] if rng.random() < 0.1 else data
    (path := folder / "net.weights").write_bytes(data := damaged(rng, data) if rng.random() < 0.6 else data)
    if rng.random() < 0.03:
        os.truncate(path, 2**33)  # a hole, which takes no room
    net = darknet.load(case / "net.cfg", path, partial=rng.random() < 0.5)
    net.save_weights(folder / "again")
    assert (folder / "again").read_bytes().startswith(data)


def use(config):
    """What later reads the settings must not fail on them."""
    graphc.config.cache_dir = config.cache_dir
    cache.distrust()
    assert float(config.tune_seconds) >= 0 and int(config.cache_limit_mb) > 0
    assert 0 <= int(config.device.partition(":")[2] or 0) < 2**31


def graphc_flags(rng, folder):
    use(settings.Config(mutated(rng, OWN, ",")))


def theano_flags(rng, folder):
    read_flags(mutated(rng, THEANO, ",").replace("\0", ""), "")


def theanorc(rng, folder):
    (path := folder / "rc").write_bytes(saved(rng, mutated(rng, RC, "\n")))
    if rng.random() < 0.01:
        os.truncate(path, 2**33)
    read_flags("", rng.choice([str(path)] * 20 + [str(folder), "~nobody-at-all/rc", "a" * 5000]))


def read_flags(flags, files):
    os.environ.update(GRAPHC_FLAGS="", THEANO_FLAGS=flags, THEANORC=files)
    theano_config._values.clear()
    theano_config.read_flags()
    use(graphc.config)


# How each one's refusals begin.
TARGETS = {
    cfg: (darknet.FormatError, r"\S+net\.cfg"),
    weights: (darknet.FormatError, r"\S+net\.weights"),
    graphc_flags: (ValueError, "GRAPHC_FLAGS: "),
    theano_flags: (ValueError, "THEANO_FLAGS: "),
    theanorc: (ValueError, r"\S+/rc\b"),
}


class Hang(BaseException):
    pass


def hang(*_):
    raise Hang


def is_ours(error, target):
    """Neither another library's error nor, under a prefix of ours, its words."""
    kind, start = TARGETS[target]
    first = error.__context__ if type(error) is ValueError and error.__context__ else error
    frame = traceback.extract_tb(first.__traceback__)[-1]
    raised = frame.filename.startswith(str(ROOT / "graphc")) and frame.line.startswith("raise")
    return isinstance(error, kind) and raised and re.match(start, str(error)) and is_short(error)


def is_short(message):
    return len(str(message)) < LONGEST_MESSAGE


def outcome(target, seed, folder):
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            target(random.Random(seed), folder)
        assert all(w.category is UserWarning and is_short(w.message) for w in caught), "a bad warning"
        return "accepted"
    except (Exception, Hang) as error:
        if is_ours(error, target):
            return "refused"
        frame = traceback.extract_tb(error.__traceback__)[-1 - isinstance(error, Hang)]
        return f"FAULT {type(error).__name__} at {frame.filename}:{frame.lineno}\t{str(error)[:150]!a}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main(name, first, count):
    np.ones((300, 300), "float32") @ np.ones((300, 300), "float32")  # BLAS reserves its memory at first use
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY, mapped + MEMORY))
    signal.signal(signal.SIGPROF, hang)
    theano_config.devices = types.SimpleNamespace(choose=lambda name: None)  # no GPU is opened
    os.fsync = lambda descriptor: None
    for target in (target for target in TARGETS if name in ("all", target.__name__)):
        counts = collections.Counter()
        with tempfile.TemporaryDirectory() as folder:
            for seed in range(int(first), int(first) + int(count)):
                kind, _, detail = outcome(target, seed, Path(folder)).partition("\t")
                if detail and not counts[kind]:
                    print(target.__name__, seed, kind, detail, flush=True)
                counts[kind] += 1
        print(target.__name__, "accepted", counts["accepted"], "refused", counts["refused"], flush=True)


def fuzz(name, first, count):
    printed = run_python("-m", "tests.darknet.test_parser_fuzz", name, first, count).stdout
    tallies = [(int(a), int(r)) for a, r in re.findall(r"accepted (\d+) refused (\d+)", printed)]
    assert len(tallies) == (len(TARGETS) if name == "all" else 1), printed
    assert all(sum(tally) == count and min(tally) > count / 10 for tally in tallies), printed


def test_a_sample():
    fuzz("all", 0, 100)


@pytest.mark.sweep
@pytest.mark.parametrize("first", [100, 5100, 10100])
@pytest.mark.parametrize("name", [target.__name__ for target in TARGETS])
def test_a_long_run(name, first):
    fuzz(name, first, 5000)


if __name__ == "__main__":
    main(*sys.argv[1:])
