"""Writes the pickles in pickles-0.1.0, with their inputs and results. It has to be run at commit 47e2257.

Copy this folder into a checkout of that commit, and at its top run

    python - < tests/formats/write_pickles.py

A node holds the name of the file that built it, and standard input has none. Never write the files again to
make a test pass: users hold pickles like them.
"""

import gzip
import inspect
import io
import json
import pickle
import sys
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np

import graphc
import graphc.tensor as T
from graphc import gradient, nn, optim
from graphc.compat.cloning import clone
from graphc.graph.op import Op
from graphc.graph.traversal import leaves
from graphc.ifelse import ifelse
from graphc.nn import ccn2
from graphc.ops.elemwise import SCALAR_OPS, Elemwise
from graphc.tensor import extra_ops, nlinalg, nnet, slinalg
from graphc.tensor.random import MRG_RandomStreams, RandomStreams
from graphc.tensor.signal import pool
from tests.formats import pickle_uses as uses

# An import would give its code an absolute file name, which the nodes that it builds would hold.
user_code = sys.modules["tests.formats.user_code"] = ModuleType("tests.formats.user_code")
exec(compile(Path("tests/formats/user_code.py").read_text(), "user_code.py", "exec"), vars(user_code))

# Only compiling makes the first three, and `grad` raises an error where it meets the last.
NEVER_PICKLED = {"Branch", "Fetch", "Fused", "Undefined"}

rng = np.random.default_rng(0)
VALUES = {
    "v": rng.uniform(0.2, 0.8, 4),
    "m": rng.normal(size=(3, 4)),
    "square": rng.normal(size=(3, 3)),
    "maps": rng.normal(size=(2, 2, 5, 5)),
    "filters": rng.normal(size=(2, 2, 3, 3)),
    "frames": rng.normal(size=(5, 2, 4)),
    "i": np.array([2, 0, 2]),
    "n": np.array(3),
    "classes": np.array([2, 0]),
    "labels": np.array([[1, 2], [3, 3]]),
    "lengths": np.array([4, 5]),
    "label_lengths": np.array([1, 2]),
    "rows": rng.normal(size=(2, 4)).astype("float32"),
    "chances": rng.uniform(0.1, 0.9, (2, 4)).astype("float32"),
    "lines": rng.normal(size=(2, 4, 5)).astype("float32"),
    "steps": rng.normal(size=(5, 2, 4)).astype("float32"),
    "images": rng.normal(size=(2, 4, 6, 6)).astype("float32"),
    "batch_last": rng.normal(size=(4, 4, 4, 2)).astype("float32"),
    "colours": rng.uniform(size=(1, 3, 4, 4)).astype("float32"),
    "volumes": rng.normal(size=(2, 4, 2, 2, 3)).astype("float32"),
}
SYMBOLS = uses.symbols(VALUES)
v, m, square, maps, filters, frames, i, n, classes, labels, lengths, *_ = SYMBOLS.values()


def pickled_graph(smooth, others):
    """The outputs in `smooth` get a gradient now, which is pickled, and another after loading."""
    smooth = uses.flattened(smooth)
    cost = sum((T.sin(x).sum() for x in smooth.values()), T.constant(0.0))
    wrt = [x for x in leaves([cost]) if x.name in SYMBOLS and x.dtype == "float64"]
    outputs = smooth | uses.flattened(others) | uses.flattened(T.grad(cost, wrt) if wrt else [], "gradient")
    inputs = [x for x in SYMBOLS.values() if x in leaves(list(outputs.values()))]
    f = graphc.function(inputs, outputs)
    return {"inputs": inputs, "outputs": outputs, "cost": cost, "wrt": wrt, "function": f}


def elementwise():
    """Each is pickled by its name."""
    special = {"arccosh": [1 + v], "switch": [v > 0.5, v, -v], "zeta": [T.constant(2.0), v], "invert": [i]}
    special |= dict.fromkeys(["and", "or", "xor"], (i, n))
    special |= {"threefry": [i.astype("uint64")] * 2, "relu_grad": [v, v > 0.5]}
    special["count_quantile"] = [v, 5 * v, v / 2]
    each = {name: op(*special.get(name, [v, v[::-1], v + 1][: op.arity])) for name, op in SCALAR_OPS.items()}
    markers = {
        "zero_grad": gradient.zero_grad(v),
        "disconnected_grad": gradient.disconnected_grad(v),
        "grad_clip": gradient.grad_clip(v, 0.1, 0.8),
        "grad_scale": gradient.grad_scale(v, 3),
        "copy": v.copy(),
        "switch and log": T.switch(v > 0.5, T.log(v), v),
        "relu of": nnet.relu(v - 0.5),
    }
    return pickled_graph(markers, each | {"cast": (9 * v).astype("int8")})


def shapes():
    smooth = {
        "reshape": m.reshape((2, -1)),
        "dimshuffle": m.dimshuffle(1, "x", 0),
        "addbroadcast": T.addbroadcast(m[:1], 0),
        "alloc": T.alloc(v, n, 4),
        "join": T.concatenate([m, square], 1),
        "slice": m[n - 2 :, ::-2],
        "gather": m[i],
        "mask": m[m > 0],
        "set a slice": T.set_subtensor(m[1], v),
        "add to a slice": T.inc_subtensor(m[:, 1:], square),
        "add at indices": T.inc_subtensor(m[i], v),
        "assert": T.Assert("n is positive")(v, n > 0),
        "specify_shape": T.specify_shape(v, (4,)),
        "sort": T.sort(m),
        "patches": nnet.neighbours.images2neibs(filters, (2, 2), (1, 1)),
    }
    others = {
        "shape": m.shape,
        "arange": T.arange(1, n + 4, 2),
        "set at indices": T.set_subtensor(v[i], m[:, 0]),
        "argsort": T.argsort(m, 0),
        "searchsorted": T.searchsorted(T.sort(v), m, "right"),
        "unique": extra_ops.unique(m[i], axis=0),
        "bincount": T.bincount(i),
        "print": graphc.printing.Print("v", global_fn=user_code.print_nothing)(v),
    }
    return pickled_graph(smooth, others)


def reductions():
    names = ["sum", "prod", "max", "min", "mean", "var", "std", "cumsum", "cumprod", "logsumexp"]
    smooth = {name: getattr(T, name)(m, 1) for name in names}
    smooth |= {"log of a sum": T.log(T.exp(m).sum(0)), "dot": T.dot(m, v), "norm": v.norm(2)}
    return pickled_graph(smooth, {"all": (m > -1).all(0), "any": (m > 1).any(1), "argmax": m.argmax(1)})


def linalg():
    """LAPACK may give a vector either sign."""
    positive = square @ square.T + T.eye(3)
    values, vectors = nlinalg.eigh(positive)
    smooth = {
        "inverse": nlinalg.matrix_inverse(positive),
        "pinv": nlinalg.pinv(m),
        "det": nlinalg.det(square),
        "solve": slinalg.solve(positive, m),
        "triangular": slinalg.solve_lower_triangular(slinalg.cholesky(positive), m),
        "eigh": [values, T.sqr(vectors)],
        "singular values": nlinalg.svd(m, compute_uv=False),
        "expm": slinalg.expm(square),
    }
    others = {
        "eig": T.sort(nlinalg.eig(positive)[0]),
        "svd": [abs(x) for x in nlinalg.svd(m, full_matrices=False)],
        "qr": [abs(x) for x in nlinalg.qr(square)],
        "lstsq": nlinalg.lstsq()(m.T, v.dimshuffle(0, "x"), -1),
    }
    return pickled_graph(smooth, others)


def convolution():
    def slope(y):
        return T.grad(T.sqr(y).sum(), maps)

    pooled, first = pool.pool_2d(maps, (2, 2), True), nn.MaxPool2d(3, 2, 1)(maps)
    convolved = nnet.conv2d(maps, filters, border_mode="half", subsample=(2, 1))
    smooth = {
        "conv": convolved,
        "groups": nnet.conv2d(maps, filters[:, :1], filter_flip=False, filter_dilation=(1, 2), num_groups=2),
        "pools": [pooled, first, pool.pool_2d(maps, (3, 3), True, (2, 2), (1, 1), "average_exc_pad")],
        "their gradients": [slope(pooled), slope(first)],
        "batch norm": nnet.bn.batch_normalization_train(m, v, 2 * v)[0],
        "batch norm at test": nnet.bn.batch_normalization_test(m, v, -v, v / 2, v),
    }
    return pickled_graph(smooth, {"deconvnet": nn.visualise.project(nnet.relu(convolved), maps, 1)})


def losses():
    p = nnet.softmax(m)
    smooth = {
        "softmax": [p, nnet.logsoftmax(m)],
        "by label": nnet.categorical_crossentropy(p, i),
        "by index": T.log(p)[T.arange(i.shape[0]), i],
        "dense": nnet.categorical_crossentropy(p, nnet.softmax(m[::-1])),
        "binary": nnet.binary_crossentropy(nnet.sigmoid(m[0]), v),
        "ctc": nnet.ctc_loss(frames, labels, lengths),
        "with lengths": nn.CTCLoss()(frames, labels, lengths, SYMBOLS["label_lengths"]),
    }
    return pickled_graph(smooth, {})


def control():
    def recurrent(x, h, w):
        return T.tanh(h @ w + x)

    def doubled(x):
        return 2 * x, graphc.until(x.sum() > 10)

    taps = {"initial": m[:2], "taps": [-2, -1]}
    smooth = {
        "scan": graphc.scan(recurrent, m.T, T.zeros_like(square[0]), square)[0],
        "truncated": graphc.scan(recurrent, m.T, square[0], square, truncate_gradient=2, go_backwards=True)[
            0
        ],
        "taps": graphc.scan(lambda a, b: a * b, outputs_info=taps, n_steps=n, name="taps")[0],
        "until": graphc.scan(doubled, outputs_info=v, n_steps=9)[0],
        "then": ifelse(n > 2, T.exp(v), T.log(v)),
        "else": ifelse(n > 3, [v * 2, m], [v * 3, -m]),
    }
    others = {
        "shapes that vary": graphc.map(lambda k: v[: k + 1].sum(), i)[0],
        "Rop": T.Rop(T.tanh(m @ v), v, v[::-1]),
    }
    return pickled_graph(smooth, others)


def user_ops():
    x = T.dvector()
    scaled = user_code.Scaled(1.5)(v)
    smooth = {
        "perform": scaled,
        "subgraph": graphc.OpFromGraph([x], [T.tanh(x)])(v),
        "own gradient": graphc.OpFromGraph([x], [T.exp(x)], grad_overrides=user_code.tripled_gradient)(v),
    }
    others = {
        "templates": [user_code.Differences()(v), user_code.DifferencesInC()(v)],
        "as_op": user_code.backwards(v),
        "Rop": T.Rop(scaled, v, v),
    }
    return pickled_graph(smooth, others)


def random():
    streams, mrg, p = RandomStreams(1), MRG_RandomStreams(2), v / v.sum()
    in_loop, updates = graphc.scan(lambda: streams.uniform((2,)), n_steps=n)
    outputs = {
        "uniform": streams.uniform((n,)),
        "normal": streams.normal((3,), dtype="float32"),
        "binomial": streams.binomial((4,), 9, v),
        "poisson": streams.poisson((4,), 3),
        "integers": streams.random_integers((4,), 1, 6),
        "permutation": streams.permutation(n=5),
        "choice": streams.choice((3,), 4, p=p),
        "multinomial": streams.multinomial(n=7, pvals=p),
        "truncated": mrg.truncated_normal((3,)),
        "without replacement": mrg.choice(2, p=p[None], replace=False),
        "in a loop": in_loop,
    }
    f = graphc.function([v, n], outputs, updates=updates)
    f(VALUES["v"], 3)
    return {"inputs": [v, n], "function": f}


def ranks():
    """As one of two ranks builds it; with one, there would be no exchange in the graph."""
    mean = graphc.distributed.World.average(SimpleNamespace(size=2), [v, m])
    return {"inputs": [v, m], "function": graphc.function([v, m], mean)}


def variables():
    v, scale, total = T.dvector("v"), T.dscalar("scale"), T.dscalar("sum")
    v.tag.test_value, v.remark = VALUES["v"], "a user's attribute"
    w, count = graphc.shared(np.arange(4.0), "w", strict=True), graphc.shared(np.int32(0), "count")
    count.default_update = count + np.int32(1)
    (evaluated := T.exp(v) * w).eval({v: VALUES["v"]})
    inputs = [v, graphc.In(scale, value=2.0), graphc.In(total, value=1.0, update=total + scale * v.sum())]
    outputs = [graphc.Out(total * w, borrow=True), count]
    f = graphc.function(inputs, outputs, updates={w: w + v}, name="total")
    f(VALUES["v"])
    norm = nn.BatchNorm1d(1, dtype="float64")
    return {
        "v": v,
        "w": w,
        "count": count,
        "row": T.frow("row"),
        "constant": T.constant([1, 2]),
        "evaluated": evaluated,
        "total": f,
        "single": graphc.function([v], v * w),
        "nothing": graphc.function([], updates={count: count * np.int32(2)}),
        "in": inputs[1],
        "out": graphc.Out(scale * w),
        "aliased": clone(w + 1, share_inputs=False),  # `theano.clone`, as Lasagne's batch norm uses it
        "noted": norm(v[:, None]) + norm(T.exp(v)[:, None]),
        "running mean": norm.running_mean,
        "streams": RandomStreams(3),
        "mrg": MRG_RandomStreams(4),
        "mode": graphc.Mode(nan_guard=True, without=["fusion"]),
        "error": graphc.ShapeError("these do not fit"),
    }


def training():
    net, images = user_code.Reader(), SYMBOLS["images"]
    # With the default `eps`, Adam would magnify the rounding in gradients that are zero in theory.
    optimiser = optim.Adam(net.parameters(), 0.01, eps=1e-3, weight_decay=0.01, clip_norm=5)
    loss = nn.CrossEntropyLoss()(net(images), classes)
    step = graphc.function([images, classes], loss, updates=optimiser.updates(loss))
    for _ in range(3):
        step(VALUES["images"], VALUES["classes"])
    return {"step": step, "model": net, "optimiser": optimiser}


def optimisers():
    settings = {
        optim.SGD: {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        optim.RMSprop: {"momentum": 0.5, "centered": True},
        optim.Adam: {"clip_value": 0.5},
        optim.AdamW: {},
    }
    made = {kind.__name__: kind([nn.Parameter(np.ones(4))], 0.05, **own) for kind, own in settings.items()}
    uses.optimisers(made, VALUES)
    return made


def model():
    return training()["model"]


def layers():
    """Each with the names of its arguments."""
    plain = "ELU GELU Hardtanh Identity LeakyReLU LogSoftmax PReLU ReLU ReLU6 SELU Sigmoid SiLU Softmax"
    on_rows = [getattr(nn, name)() for name in [*plain.split(), "Softplus", "Tanh", "Dropout"]]
    on_rows += [nn.Linear(4, 2), nn.BatchNorm1d(4), nn.LayerNorm(4), nn.Reshape(2, -1), nn.Lambda(T.tanh)]
    on_rows += [kind(nn.Tanh(), nn.Linear(4, 4)) for kind in (nn.Sequential, nn.Add, nn.Concat, nn.Branches)]
    groups = {
        ("rows",): [*on_rows, nn.models.Model(first=nn.Linear(4, 2), second=nn.Tanh())],
        (("rows", "chances"),): [nn.Parallel(nn.Tanh(), nn.Sigmoid())],
        ("i",): [nn.Embedding(3, 2, padding_idx=0)],
        ("lines",): [
            *(nn.Conv1d(4, 2, 3), nn.ConvTranspose1d(4, 2, 2, 2), nn.MaxPool1d(2), nn.AvgPool1d(2)),
            *(nn.Flatten(), nn.Permute(2, 0, 1), nn.Transpose((0, 2))),
        ],
        ("images",): [
            *(nn.Conv2d(4, 2, 3, 2, 1, groups=2), nn.LocallyConnected2d(4, 1, (6, 6), 3, 3)),
            *(nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(3), nn.GlobalAvgPool(), nn.Subsample(3)),
        ],
        ("colours",): [
            *(nn.ConvTranspose2d(3, 1, 2, 2), nn.BatchNorm2d(3), nn.Dropout2d(), nn.CrossMapMaxPool(2)),
            *(nn.ContrastNorm2d(3), nn.ResponseNorm2d(3), nn.LocalResponseNorm(3), nn.GaussianBlur(3, 3, 1)),
            *(nn.RGBToLab(), nn.RGBToYUV(), nn.Upsample(2), nn.ResizeBilinear((3, 5))),
        ],
        ("volumes",): [
            *(nn.Conv3d(4, 1, 2), nn.ConvTranspose3d(4, 1, 2), nn.BatchNorm3d(4)),
            *(nn.MaxPool3d(2), nn.AvgPool3d(2)),
        ],
        ("steps",): [nn.LSTM(4, 2, 2, dropout=0.5, bidirectional=True), nn.GRU(4, 2, batch_first=True)],
        ("batch_last",): [
            *(ccn2.SpatialConvolution(4, 2, 3), ccn2.SpatialConvolutionLocal(4, 1, 4, 3)),
            *(ccn2.SpatialAvgPooling(2), ccn2.SpatialMaxPooling(2), ccn2.SpatialCrossMaxPooling(2)),
            *(ccn2.SpatialContrastNormalization(3), ccn2.SpatialResponseNormalization(3)),
            *(ccn2.SpatialCrossResponseNormalization(2), ccn2.SpatialResizeBilinear(2)),
        ],
        ("chances", "chances"): [nn.BCELoss()],
        ("rows", "chances"): [nn.BCEWithLogitsLoss(), nn.L1Loss(), nn.MSELoss("sum"), nn.SmoothL1Loss()],
        ("rows", "classes"): [nn.NLLLoss(), nn.CrossEntropyLoss(np.arange(1, 5), label_smoothing=0.1)],
        ("steps", "labels", "lengths", "label_lengths"): [nn.CTCLoss()],
    }
    return {
        type(layer).__name__: (layer, [list(x) if isinstance(x, tuple) else x for x in arguments])
        for arguments, group in groups.items()
        for layer in group
    }


def classifiers():
    made = {name: getattr(nn.models, name)() for name in sorted(set(nn.models.__all__) - {"Model"})}
    for net in made.values():
        for x in net.state().values():
            x.set_value(np.zeros((0,) * x.ndim, x.dtype))
    return made


CFG = """[net]\nwidth=4\nheight=4\nchannels=3
[convolutional]\nfilters=3\nsize=3\npad=1\nbatch_normalize=1\nactivation=leaky
[shortcut]\nfrom=-1\n[maxpool]\nsize=2\nstride=2\n[upsample]\nstride=2\n[route]\nlayers=-1,0
[yolo]\nclasses=1\nanchors=2,2\n"""


def darknet():
    Path("net.cfg").write_text(CFG)
    load = graphc.darknet.load
    with mock.patch("os.path.abspath", str):  # each layer holds the cfg's path
        net = load("net.cfg")
    Path("net.cfg").unlink()
    net.predict(VALUES["colours"])
    return net


class Recording(pickle.Pickler):
    def __init__(self, file, seen):
        super().__init__(file, 4)
        self.seen = seen

    def reducer_override(self, item):
        self.seen.add(item.function if isinstance(item, Elemwise) else type(item))
        return NotImplemented


def with_subclasses(kind):
    return {kind}.union(*map(with_subclasses, kind.__subclasses__()))


def check_coverage(seen):
    """Every op, scalar function, public layer and optimiser must be in some pickle, itself or as a base."""
    public = [getattr(module, name) for module in (nn, ccn2, nn.models, optim) for name in module.__all__]
    kinds = {kind for kind in with_subclasses(Op) - {Elemwise} if kind.__name__ not in NEVER_PICKLED}
    kinds |= set(filter(inspect.isclass, public))
    missing = [kind for kind in kinds if not with_subclasses(kind) & seen] + [*SCALAR_OPS.keys() - seen]
    assert not missing, missing


def main():
    graphc.config.device, seen = "numpy", set()
    uses.FOLDER.mkdir(exist_ok=True)
    record = {"inputs": VALUES}
    for name in uses.USES:
        nn.manual_seed(0)
        Recording(file := io.BytesIO(), seen).dump(globals()[name]())
        for path in (Path.cwd(), sys.prefix, tempfile.gettempdir()):
            assert str(path).encode() not in file.getvalue(), f"{name} holds the path {path}"
        (uses.FOLDER / f"{name}.pkl.gz").write_bytes(gzip.compress(file.getvalue(), mtime=0))
        results = record[name] = uses.results(name, VALUES)
        assert all(np.isfinite(x).all() for x in results.values() if x.dtype.kind == "f"), name
    text = json.dumps(record, default=lambda x: [x.dtype.str, x.shape, x.ravel().tolist()])
    uses.RECORD.write_bytes(gzip.compress(text.encode(), mtime=0))
    check_coverage(seen)


if __name__ == "__main__":
    main()
