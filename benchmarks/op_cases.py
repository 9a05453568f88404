"""The ops that the sweep times. A case is one function of a library, which is `T`, NumPy or PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

MATRIX, MAPS = (1000, 1000), (8, 64, 56, 56)


@dataclass(frozen=True)
class Case:
    """An argument is a shape, for uniform floats in `within`, or a function of a generator and a dtype."""

    graphc: Callable
    numpy: Callable | None
    torch: Callable
    arguments: tuple = (MATRIX,)
    within: tuple[float, float] = (-4, 4)

    def values(self, dtype):
        rng = np.random.default_rng(0)
        return [
            a(rng, dtype) if callable(a) else rng.uniform(*self.within, a).astype(dtype)
            for a in self.arguments
        ]


def everywhere(function, *arguments, **options):
    return Case(function, function, function, *arguments, **options)


def named(ours, numpy=None, torch=None, count=1, within=(-4, 4)):
    """A function that all have, perhaps under other names. NumPy's is None if that is "-"."""

    def call(name, library, *x):
        for part in name.split("."):
            library = getattr(library, part)
        return library(*x)

    numpy = None if numpy == "-" else partial(call, numpy or ours)
    return Case(partial(call, ours), numpy, partial(call, torch or ours), (MATRIX,) * count, within)


def indices(below, *shape):
    return lambda rng, dtype: rng.integers(below, size=shape)


def _conv(images, filters, groups=1, stride=1):
    """Each pass."""
    pad = filters[2] // 2
    maps = (images[0], filters[0], *((n - 1) // stride + 1 for n in images[2:]))

    def ours(T, x, w):
        options = {"border_mode": pad, "subsample": (stride,) * 2, "filter_flip": False, "num_groups": groups}
        return T.nnet.conv2d(x, w, **options)

    def theirs(number, torch, x, w, g):
        mask = [n == number for n in range(3)]
        settings = [stride] * 2, [pad] * 2, [1, 1], False, [0, 0], groups, mask
        return torch.ops.aten.convolution_backward(g, x, w, None, *settings)[number]

    def gradient(number, T, x, w, g):
        return T.grad(None, (x, w)[number], known_grads={ours(T, x, w): g})

    forward = Case(
        ours, None, lambda t, x, w: t.conv2d(x, w, None, stride, pad, 1, groups), (images, filters)
    )
    return {"": forward} | {
        f", {name}' gradient": Case(partial(gradient, n), None, partial(theirs, n), (images, filters, maps))
        for n, name in enumerate(("images", "filters"))
    }


def _pool(mode, size, stride):
    """The forward pass, and both passes."""
    maps = (*MAPS[:2], *((n - size) // stride + 1 for n in MAPS[2:]))

    def ours(T, x):
        return T.signal.pool.pool_2d(x, (size, size), True, (stride, stride), mode=mode)

    def theirs(torch, x):
        return getattr(torch.nn.functional, "max_pool2d" if mode == "max" else "avg_pool2d")(x, size, stride)

    def distinct(rng, dtype):  # the libraries differ at a tie
        return rng.permutation(np.prod(MAPS)).reshape(MAPS).astype(dtype)

    return {"": Case(ours, None, theirs, (distinct,)), ", gradient": _backward(ours, theirs, distinct, maps)}


def _backward(ours, theirs, argument, result):
    def by_torch(torch, x, g):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(theirs(torch, x), x, g)[0]

    return Case(
        lambda T, x, g: T.grad(None, x, known_grads={ours(T, x): g}), None, by_torch, (argument, result)
    )


def _layer(name, *settings, shape=MATRIX):
    def ours(T, x):
        from graphc import nn

        return getattr(nn, name)(*settings, **({"dtype": x.dtype} if "Norm" in name else {}))(x)

    def theirs(torch, x):
        return getattr(torch.nn, name)(*settings).to(x.dtype).requires_grad_(False)(x)

    return {"": Case(ours, None, theirs, (shape,)), ", gradient": _backward(ours, theirs, shape, shape)}


def _reduction(name, torch_name, axis, within=(-4, 4)):
    def ours(library, x):
        return getattr(library, name)(x, axis)

    def theirs(torch, x):
        options = {"correction": 0} if name == "var" else {}
        return getattr(torch, torch_name)(x, *([] if axis is None else [axis]), **options)

    return Case(ours, None if name == "logsumexp" else ours, theirs, within=within)


def _added_rows(library, x, rows, y):
    library.add.at(x := x.copy(), rows, y)
    return x


def _each(name, passes):
    return {name + suffix: case for suffix, case in passes.items()}


_PLAIN = "exp exp2 expm1 sin cos tan sinh cosh tanh arctan arcsinh floor ceil trunc square isnan"
_POSITIVE, _UNIT = (0.1, 8), (-0.99, 0.99)

CASES = {name: named(name) for name in _PLAIN.split()}
CASES |= {name: named(name, within=_POSITIVE) for name in ("sqrt", "log", "log2", "log10", "log1p")}
CASES |= {name: named(name, within=_UNIT) for name in ("arcsin", "arccos", "arctanh")}
CASES |= {name: named(name, "-", f"special.{name}") for name in ("erf", "erfc", "erfcx", "i0", "i1")}
CASES |= {name: named(name, "-", f"special.{name}", within=_POSITIVE) for name in ("gammaln", "psi")}
CASES |= {name: named(name, "-", f"special.bessel_{name}", within=(0, 2)) for name in ("j0", "j1")}
CASES |= {name: named(name, count=2) for name in ("add", "maximum", "arctan2")}
CASES |= {
    "arccosh": named("arccosh", within=(1, 8)),
    "erfinv": named("erfinv", "-", within=_UNIT),
    "gammainc": named("gammainc", "-", "special.gammainc", 2, _POSITIVE),
    "abs": named("abs_", "abs", "abs"),
    "sgn": named("sgn", "sign"),
    "round": named("round_half_to_even", "rint", "round"),
    "sigmoid": named("nnet.sigmoid", "-", "sigmoid"),
    "softplus": named("nnet.softplus", "-", "nn.functional.softplus"),
    "elu": named("nnet.elu", "-", "nn.functional.elu"),
    "x / y": everywhere(lambda _, x, y: x / y, (MATRIX, MATRIX)),
    "x // y": everywhere(lambda _, x, y: x // y, (MATRIX, MATRIX), _POSITIVE),
    "x % y": everywhere(lambda _, x, y: x % y, (MATRIX, MATRIX), _POSITIVE),
    "x ** y": everywhere(lambda _, x, y: x**y, (MATRIX, MATRIX), _POSITIVE),
    "x ** -0.5": everywhere(lambda _, x: x**-0.5, within=_POSITIVE),
    "x ** 0.75": everywhere(lambda _, x: x**0.75, within=_POSITIVE),
    "x < y": everywhere(lambda _, x, y: x < y, (MATRIX, MATRIX)),
    "x + row": everywhere(lambda _, x, y: x + y, (MATRIX, MATRIX[1:])),
    "x + x.T": everywhere(lambda _, x: x + x.T),
    "where": everywhere(lambda library, x, y: library.where(x > 0, x, y), (MATRIX, MATRIX)),
    "clip": everywhere(lambda library, x: library.clip(x, -1, 1)),
    "cast": Case(*[lambda _, x: x.astype("int32")] * 2, lambda _, x: x.int()),
    "concatenate": everywhere(lambda library, x, y: library.concatenate([x, y], 1), (MATRIX, MATRIX)),
    "roll": everywhere(lambda library, x: library.roll(x, 3, 1)),
    "tile": everywhere(lambda library, x: library.tile(x, (2, 2))),
    "tril": everywhere(lambda library, x: library.tril(x)),
    "repeat": Case(*[lambda _, x: x.repeat(3, 1)] * 2, lambda _, x: x.repeat_interleave(3, 1)),
    "rows": everywhere(lambda _, x, i: x[i], ((50_000, 128), indices(50_000, 4096))),
    "rows of a strided table": everywhere(
        lambda _, x, i: x[i],
        (lambda rng, dtype: rng.random((50_000, 256), dtype)[:, :128], indices(50_000, 4096)),
    ),
    "columns": everywhere(lambda _, x, i: x[:, i], (MATRIX, indices(1000, 500))),
    "elements": everywhere(lambda _, x, i: x[i], ((10**6,), indices(10**6, 10**6))),
    "mask": everywhere(lambda _, x: x[x > 0]),
    "add to rows": Case(
        lambda T, x, i, y: T.inc_subtensor(x[i], y),
        _added_rows,
        lambda _, x, i, y: x.index_add(0, i, y),
        (MATRIX, indices(1000, 1000), MATRIX),
    ),
    "bincount": Case(
        *[lambda library, i, w: library.bincount(i, w)] * 3, (indices(1000, 10**6), (10**6,)), _POSITIVE
    ),
    "searchsorted": everywhere(
        lambda library, x, y: library.searchsorted(x, y),
        (lambda rng, dtype: np.linspace(-4, 4, 1000, dtype=dtype), MATRIX),
    ),
    "sort": Case(*[lambda library, x: library.sort(x)] * 2, lambda _, x: x.sort()[0], ((10**6,),)),
    "sort rows": Case(*[lambda library, x: library.sort(x)] * 2, lambda _, x: x.sort()[0]),
    "argsort": Case(
        *[lambda library, x: library.argsort(x, kind="stable")] * 2, lambda _, x: x.argsort(stable=True)
    ),
    "unique": Case(
        lambda T, x: T.extra_ops.unique(x),
        *[lambda library, x: library.unique(x)] * 2,
        (lambda rng, dtype: rng.integers(10**5, size=10**6).astype(dtype),),
    ),
    "topk": Case(lambda T, x: T.topk(x, 5), None, lambda _, x: x.topk(5)[0], ((16, 50_000),)),
    "topk, 100": Case(lambda T, x: T.topk(x, 100), None, lambda _, x: x.topk(100)[0]),
    "dot": everywhere(lambda _, x, y: x @ y, (MATRIX, MATRIX)),
    "dot, a vector": everywhere(lambda _, x, y: x @ y, (MATRIX, MATRIX[1:])),
    "dot, a batch": everywhere(lambda _, x, y: x @ y, ((64, 128, 64), (64, 64, 128))),
    "outer": everywhere(lambda library, x, y: library.outer(x, y), ((1000,), (1000,))),
}
for _axis, _way in ((None, ""), (0, " of columns"), (1, " of rows")):
    CASES |= {name + _way: _reduction(name, name, _axis) for name in ("sum", "mean", "var", "argmax")}
    CASES["max" + _way] = _reduction("max", "amax", _axis)
    CASES["prod" + _way] = _reduction("prod", "prod", _axis, (0.999, 1.001))
    if _way:
        CASES |= {name + _way: _reduction(name, name, _axis) for name in ("cumsum", "logsumexp")}
        CASES |= _each("softmax" + _way, _layer("Softmax", _axis))
CASES |= _each("log-softmax", _layer("LogSoftmax", 1))
CASES |= _each("GELU", _layer("GELU")) | _each("SiLU", _layer("SiLU"))
CASES |= _each("layer norm", _layer("LayerNorm", 1000)) | _each(
    "batch norm", _layer("BatchNorm2d", 64, shape=MAPS)
)
CASES |= _each("conv 3 x 3", _conv(MAPS, (64, 64, 3, 3))) | _each("conv 1 x 1", _conv(MAPS, (128, 64, 1, 1)))
CASES |= _each("conv of 3 channels", _conv((8, 3, 112, 112), (32, 3, 3, 3), stride=2))
CASES |= _each("conv in 16 groups", _conv((8, 128, 28, 28), (128, 8, 3, 3), 16))
CASES |= _each("conv in 32 groups", _conv((8, 128, 28, 28), (128, 4, 3, 3), 32))
CASES |= _each("depthwise 3 x 3", _conv(MAPS, (64, 1, 3, 3), 64))
CASES |= _each("depthwise 7 x 7", _conv(MAPS, (64, 1, 7, 7), 64))
for _mode, _name in (("max", "max"), ("average_inc_pad", "mean")):
    for _size, _stride in ((2, 2), (3, 2), (8, 8), (13, 1)):
        CASES |= _each(f"{_name} pool {_size} by {_stride}", _pool(_mode, _size, _stride))
