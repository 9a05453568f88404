"""Products on the GPU's tile core, against float64 sums of factors rounded as the precision says."""

import pickle

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.backends.cuda import product
from graphc.backends.cuda.tiles import WARPGROUP_TILES, tiles
from graphc.backends.gpu import recurrence
from graphc.graph.types import numpy_dtype
from graphc.tensor.signal.pool import pool_2d
from tests.gpu_support import (
    PRECISIONS,
    all_tiles,
    assert_exact_sums,
    by_numpy,
    convolution,
    force,
    in_effect,
    methods,
    need,
    need_warpgroups,
    normal,
    rounded,
    three_passes,
    variables,
)
from tests.support import assert_matches

pytestmark = pytest.mark.cuda


def sampled(cases, keep):
    return [pytest.param(*case, marks=() if keep(*case) else pytest.mark.sweep) for case in cases]


@pytest.fixture(autouse=True)
def small_products_too(monkeypatch):
    monkeypatch.setattr(product, "_LEAST_WORK", 0)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("precision", "number"),
    sampled(
        [(precision, number) for precision in PRECISIONS for number in range(len(all_tiles(precision)))],
        lambda precision, number: (
            (precision, number)
            in (("float32", 0), ("tf32", 7), ("bfloat16", 1), ("tf32", 11), ("bfloat16", 9))
        ),
    ),
)
def test_every_tile_below_at_and_past_its_edges(rng, monkeypatch, precision, number):
    need(precision)
    force(monkeypatch, tile := all_tiles(precision)[number])
    if tile.warpgroups:
        need_warpgroups()
    stage = tile.depth(in_effect(precision))
    sizes = [
        (tile.rows - 1, tile.columns - 3, stage - 1),
        (tile.rows, tile.columns, stage * tile.stages),
        (tile.rows + 1, 2 * tile.columns + 4, stage * (tile.stages + 2) + 1),
    ]
    values, pairs, outputs = [], [], []
    for rows, columns, depth in sizes:
        a, b = normal(rng, (rows, depth), (depth, columns))
        values += [a, a.T.copy(), b, b.T.copy()]
        pairs += [(a, b)] * 4
    inputs = variables(values)
    for a, turned_a, b, turned_b in zip(*[iter(inputs)] * 4, strict=True):
        outputs += [left.dot(right) for left in (a, turned_a.T) for right in (b, turned_b.T)]
    f = graphc.function(inputs, outputs, device="cuda", precision=precision)
    for case, (got, (a, b)) in enumerate(zip(f(*values), pairs, strict=True)):
        assert_exact_sums(got, rounded(a, precision) @ rounded(b, precision), case)
    assert methods(f.latest_plan()) == [f"{in_effect(precision)} {tile.name(in_effect(precision))}"] * 12


# images, filters, settings
LAYERS = {
    "plain": ((2, 32, 9, 11), (40, 32, 3, 3), {"padding": 1}),
    "first": ((3, 3, 23, 19), (20, 3, 7, 5), {"stride": 3, "padding": 2, "flip": True}),
    "odd groups": ((2, 15, 8, 9), (21, 5, 3, 2), {"groups": 3, "dilation": 2, "padding": 1}),
    "pointwise, with gaps": ((3, 24, 9, 8), (70, 24, 1, 1), {"stride": 2}),
    "long sums": ((5, 6, 18, 17), (10, 6, 3, 3), {"padding": 1}),
    "deep": ((1, 130, 4, 4), (120, 130, 3, 3), {"padding": 1, "flip": True}),
    "volumes": ((2, 5, 5, 6, 7), (9, 5, 2, 3, 3), {"stride": 2, "padding": 1}),
    "one pixel": ((4, 16, 3, 3), (8, 16, 3, 3), {}),
}


@pytest.mark.parametrize(
    ("name", "precision"),
    sampled(
        [(name, precision) for name in LAYERS for precision in PRECISIONS],
        lambda name, precision: list(LAYERS).index(name) % 4 == PRECISIONS.index(precision),
    ),
)
def test_all_three_passes_of_a_convolution(rng, name, precision):
    images, filters, settings = LAYERS[name]
    inputs, outputs, values, oracle = three_passes(rng, images, filters, **settings)
    f = graphc.function(inputs, outputs, device="cuda", precision=precision)
    for number, (got, expected) in enumerate(zip(f(*values), oracle(precision), strict=True)):
        assert_exact_sums(got, expected, number)
    assert [method.split()[0] for method in methods(f.latest_plan())] == [in_effect(precision)] * 3


@pytest.mark.parametrize(
    ("name", "precision", "number"),
    sampled(
        [(name, p, (n + k) % 5) for n, name in enumerate(LAYERS) for k, p in enumerate(PRECISIONS[1:])],
        lambda name, precision, _: (name, precision) in (("odd groups", "tf32"), ("first", "mixed_float16")),
    ),
)
def test_all_three_passes_by_wgmma(rng, monkeypatch, name, precision, number):
    need_warpgroups()
    force(monkeypatch, WARPGROUP_TILES[number])
    images, filters, settings = LAYERS[name]
    inputs, outputs, values, oracle = three_passes(rng, images, filters, **settings)
    f = graphc.function(inputs, outputs, device="cuda", precision=precision)
    for case, (got, expected) in enumerate(zip(f(*values), oracle(precision), strict=True)):
        assert_exact_sums(got, expected, case)
    assert sum("wgmma" in method for method in methods(f.latest_plan())) == 3 - (precision == "tf32")


@pytest.mark.parametrize("warpgroups", [False, True])
def test_epilogues_that_round_pool_and_sum(rng, monkeypatch, warpgroups):
    """Small integers, so every sum is exact and the only rounding is that of the stored maps."""
    need("bfloat16")
    if warpgroups:
        need_warpgroups()
        force(monkeypatch, WARPGROUP_TILES[3])
    shapes = (3, 16, 10, 10), (72, 16, 3, 3), (8, 72, 1, 1)
    x, w, v = inputs = variables(
        values := [rng.integers(-9, 10, shape).astype("float32") for shape in shapes]
    )
    maps = T.nnet.conv2d(x, w, filter_flip=False)
    pooled = pool_2d(T.nnet.conv2d(x, w, filter_dilation=(2, 2), filter_flip=False), (2, 2), True)
    outputs = [T.nnet.conv2d(maps, v), maps.sum((0, 2, 3)), pooled]
    f = graphc.function(inputs, outputs, device="cuda", precision="mixed_bfloat16")
    x, w, v = values
    maps, wide = (
        by_numpy(
            conv := convolution("forward", (10, 10), (3, 3), (16, 72), 3, dilation=(gap, gap)),
            x,
            w,
            np.zeros(conv.maps),
        )[0]
        for gap in (1, 2)
    )
    maps = rounded(maps.astype("float32"), "bfloat16")
    expected = [
        np.einsum("nchw,fc->nfhw", maps, v[:, :, 0, 0]),
        maps.sum((0, 2, 3)),
        wide.reshape(3, 72, 3, 2, 3, 2).max((3, 5)),
    ]
    for got, wanted in zip(f(*values), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
    assert ["wgmma" in method for method in methods(f.latest_plan())] == [warpgroups] * 3


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_halves_go_to_the_tensor_cores_as_they_lie(rng, half):
    need("bfloat16")
    a, b = inputs = variables(
        values := [x.astype(numpy_dtype(half)) for x in normal(rng, (40, 72), (24, 72))]
    )
    f = graphc.function(inputs, a.astype("float32").dot(b.T.astype("float32")), device="cuda")
    assert_exact_sums(f(*values), values[0].astype("float64") @ values[1].astype("float64").T)
    assert f.latest_plan().launches == 1 and methods(f.latest_plan())[0].startswith(half)


def test_neither_the_tile_nor_a_varying_size_changes_the_bits(rng, monkeypatch):
    a, b = variables(values := normal(rng, (70, 1203), (1203, 45)))
    results = []
    for tile in (tiles(in_effect("tf32"))[1], tiles("tf32")[-1]):
        force(monkeypatch, tile)
        f = graphc.function([a, b], a.dot(b), device="cuda", precision="tf32")
        if results:
            small = normal(rng, (5, 8), (8, 12))
            assert_exact_sums(f(*small), rounded(small[0], "tf32") @ rounded(small[1], "tf32"))
        results.append(f(*values))
    np.testing.assert_array_equal(*results)


def test_padding_hides_no_nan_and_makes_none(rng):
    a, b = normal(rng, (9, 13), (13, 10))
    a[2, 12], a[4, 0], b[12, 9] = np.nan, np.inf, -np.inf
    x, w = variables([a, b])
    got = graphc.function([x, w], x.dot(w), device="cuda", precision="bfloat16")(a, b)
    with np.errstate(invalid="ignore"):
        assert_matches(got, rounded(a, "bfloat16") @ rounded(b, "bfloat16"))


def test_weight_gradients_by_atomics(rng, monkeypatch):
    images, filters, settings = LAYERS["long sums"]
    inputs, outputs, values, oracle = three_passes(rng, images, filters, **settings)
    f = graphc.function(inputs, outputs, device="cuda")
    assert "atomicAdd" not in f.plan(*values).source
    monkeypatch.setattr(graphc.config, "atomics", "on")
    f = f.copy()
    for _ in range(2):  # the sums start from zero each time
        assert_exact_sums(f(*values)[2], oracle("float32")[2])
    assert ["atomicAdd" in step.source for step in f.latest_plan().steps] == [False, False, True]


def test_a_loop_stages_its_weights_once_and_reads_rows_that_are_not_aligned(rng, monkeypatch):
    monkeypatch.setattr(recurrence, "_MOST_WORK", 0)
    xs, h0, w = inputs = variables(values := normal(rng, (4, 3, 11), (3, 11), (11, 11)))
    h, _ = graphc.scan(lambda x, h: T.maximum(x, h.dot(w)), sequences=xs, outputs_info=h0)
    f = graphc.function(inputs, h, device="cuda", precision="bfloat16")
    got = f(*values)
    for x, before, after in zip(values[0], [values[1], *got], got, strict=False):
        assert_matches(after, np.maximum(x, rounded(before, "bfloat16") @ rounded(values[2], "bfloat16")))
    assert pickle.loads(pickle.dumps(f)).precision == f.copy().precision == "bfloat16"


def test_batched_products_and_views_of_operands(rng):
    a, b, c = inputs = variables(values := normal(rng, (3, 20, 36), (3, 36, 17), (40, 50)))
    outputs = [T.batched_dot(a, b), c[1:, 4:40].dot(c[:36, ::-1]), a[1].dot(c[:36, :16]).T + 1]
    a, b, c = (rounded(value, "tf32") for value in values)
    expected = [a @ b, c[1:, 4:40] @ c[:36, ::-1], (a[1] @ c[:36, :16]).T + 1]
    f = graphc.function(inputs, outputs, device="cuda", precision="tf32")
    for got, wanted in zip(f(*values), expected, strict=True):
        assert_exact_sums(got, wanted)


def test_precision_touches_only_float32_on_a_gpu_that_has_the_tensor_cores(rng):
    (values,), x, d = normal(rng, (16, 16)), T.fmatrix("x"), T.dmatrix("d")
    on_cpu = graphc.function([x], x.dot(x), device="cpu", precision="bfloat16")
    assert_exact_sums(on_cpu(values), values.astype("float64") @ values)
    assert methods(on_cpu.plan(values, target="sm_80"))[0].startswith("bfloat16")
    assert methods(on_cpu.plan(values, target="sm_75"))[0].startswith("float32")
    assert methods(graphc.function([d], d.dot(d), precision="tf32").plan((64, 64), target="sm_90")) == []
    with pytest.raises(
        ValueError,
        match="precision must be float32, tf32, bfloat16, mixed_bfloat16 or mixed_float16, got 'half'",
    ):
        graphc.function([x], x, precision="half")
