"""At every small size, a library gives what NumPy gives, or refuses what graphc refuses."""

import itertools
import operator

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.exporting.gaps import Gaps, Varies
from graphc.graph import sizes, tape
from graphc.graph.tape import Instruction
from graphc.tensor.signal.pool import pool_2d
from tests.exporting.support import BAD_SIZE, Failure, built
from tests.support import assert_matches


def weight(*shape):
    return graphc.shared(np.random.default_rng(0).normal(size=shape).astype("float32"))


def product(x, y):
    return [T.nnet.softmax(x @ y.T), (x @ y.T).sum(0)]


def joins(x, y):
    both = T.concatenate([x, y])
    return [both[1:-1:2].cumsum(0), x[2:] + y, both.shape[0] * 2]


def folding(x, y):
    return [x.reshape((-1, 2)).max(0), T.sort(y, 0)[::-1]]


def convolution(x, y):
    images = (x[:, None, :] * y[None, :, :]).dimshuffle("x", 2, 0, 1)
    maps = T.nnet.conv2d(images, weight(4, 3, 3, 2), subsample=(2, 1))
    return [pool_2d(maps, (2, 2), ignore_border=False), graphc.grad((maps**2).sum(), x)]


def loop(x, y):
    w = weight(3, 3)
    states, _ = graphc.scan(lambda row, h: T.tanh(h @ w + row), x, y)
    return [states, graphc.grad(states.sum(), w)]


def attention(x, y):
    return [T.nnet.softmax(x @ y.T / np.float32(2)) @ y, nn.LayerNorm(3)(x).mean(0)]


def assert_serves_what_graphc_does(build, device, folder, rng, most):
    x, y = T.fmatrix("x"), T.fmatrix("y")
    f = graphc.function([x, y], build(x, y), dynamic_axes={x: 0, y: 0})
    library = built(f, folder, [(6, 3), (4, 3)], device, ranges={x: {0: (0, 300)}, y: {0: (0, 300)}})
    assert "x_1" not in library.header
    for lengths in [*itertools.product(range(most), repeat=2), *[(70, 68), (300, 298)] * (device == "cpu")]:
        arguments = [rng.normal(size=(n, 3)).astype("float32") / 4 for n in lengths]
        try:
            expected = f(*arguments)
        except graphc.ShapeError as error:
            with pytest.raises(Failure) as caught:
                library(*arguments)
            assert caught.value.status == BAD_SIZE and error.cause in str(caught.value)
            assert "test_sizes.py:" in str(caught.value)
            continue
        for got, wanted in zip(library(*arguments), expected, strict=True):
            assert_matches(got, wanted, str(lengths))


@pytest.mark.parametrize(
    "build",
    [
        joins,
        loop,
        *(pytest.param(b, marks=pytest.mark.sweep) for b in (product, folding, convolution, attention)),
    ],
)
def test_every_small_size_on_the_cpu(build, tmp_path, rng):
    assert_serves_what_graphc_does(build, "cpu", tmp_path, rng, 10)


@pytest.mark.cuda
@pytest.mark.sweep
@pytest.mark.parametrize("build", [joins, loop, product, folding, convolution, attention])
def test_every_small_size_on_a_gpu(build, tmp_path, rng):
    assert_serves_what_graphc_does(build, "cuda", tmp_path, rng, 7)


def test_a_method_that_wins_far_from_the_example_is_exported(tmp_path, rng):
    x = T.ftensor4("x")
    f = graphc.function([x], T.nnet.conv2d(x, weight(64, 64, 3, 3), border_mode="half"), device="cpu")
    library = built(f, tmp_path, [(2, 64, 8, 2)], ranges={x: {0: (2, 64), 3: (2, 512)}})
    small, large = (rng.normal(size=(n, 64, 8, width)).astype("float32") for n, width in [(2, 2), (16, 200)])
    assert "Winograd" in str(f.plan(large)) and "Winograd" not in str(f.plan(small))
    for images in (small, large):
        np.testing.assert_array_equal(library(images)[0], f(images))


def test_gaps_are_just_the_sizes_that_random_code_refuses(rng):
    formulas = [operator.add, operator.mul] * 3 + [operator.floordiv, min, max, sizes.below, sizes.below]
    formulas += [sizes.math.gcd, sizes.divisor_up_to]
    points, mixed = list(itertools.product(range(14), repeat=2)), 0
    for _ in range(250):
        code = [Instruction(None, (n,)) for n in (0, -1, 2, 5)]
        for count in range(6, 16):
            formula = formulas[rng.integers(len(formulas))]
            operands = int(rng.integers(max(0, count - 3), count)), int(rng.integers(count))
            if formula is sizes.math.gcd:  # natively it refuses negative operands
                operands = 0, int(rng.choice([1, 4, 5]))
            code.append(Instruction(formula, operands))
        code.append(Instruction(rng.choice([operator.eq, operator.ne, operator.lt, operator.ge]), (15, 2)))
        (gaps := Gaps([(0, 13)] * 2)).remove(code, [Varies(0), Varies(1)])
        refused = [point for point in points if not tape.run(code, [*point])]
        assert [point for point in points if point in gaps] == refused, code
        mixed += 0 < len(refused) < len(points)
    assert mixed > 30
