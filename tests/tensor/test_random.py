"""Random streams: the generator against its published answers, and the draws against SciPy's laws."""

import pickle

import numpy as np
import pytest
import scipy.stats

import graphc
import graphc.tensor as T
from graphc.ops.random import count_quantile, threefry
from graphc.tensor.random import MRG_RandomStreams, RandomStreams, sampling
from tests.support import Batch, assert_matches

both_kinds = pytest.mark.parametrize("kind", [RandomStreams, MRG_RandomStreams])
N, UNLIKELY = 20000, 1e-4
CHANCES = np.array([0.1, 0.0, 0.6, 0.3])


def test_threefry_gives_the_known_answers_of_random123(device):
    batch = Batch()
    key = batch.input(np.array([0, 2**64 - 1, 0x03707344_13198A2E], "uint64"))
    counter = batch.input(np.array([0, 2**64 - 1, 0x85A308D3_243F6A88], "uint64"))
    answers = np.array([0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C], "uint64")
    batch.expect(threefry(key, counter), answers)
    batch.run(device)


def test_counts_are_the_quantiles_of_their_laws(device, rng):
    batch, u = Batch(), np.concatenate([rng.uniform(size=30), [1e-12, 1 - 1e-9]])
    x = batch.input(u)
    for n, p in [(0, 0.3), (5, 0.0), (2, 0.5), (10, 0.3), (1000, 0.01), (10**5, 0.4), (10**7, 0.1)]:
        batch.expect(count_quantile(x, n * p, p), scipy.stats.binom.ppf(u, n, p), (n, p))
    for mean in [1e-3, 1, 4.5, 800, 6e4, 1e6]:
        batch.expect(count_quantile(x, mean, 0), scipy.stats.poisson.ppf(u, mean), mean)
    batch.expect(count_quantile(x, 3.0, 3e-15), scipy.stats.poisson.ppf(u, 3), "1e15 trials")
    batch.expect(count_quantile(0.5, batch.input([0, -1, np.nan, np.inf]), 0), [0] + [np.nan] * 3)
    batch.run(device)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_most_extreme_bits_stay_inside_the_bounds(device, dtype):
    bits, (low, high) = T.vector(dtype="uint64"), (T.constant(x, dtype=dtype) for x in (100, 101))
    outputs = [sampling.unit(bits, dtype), sampling.uniform(bits, low, high, dtype)]
    outputs += [sampling.normal(bits, dtype, truncate) for truncate in (False, True)]
    unit, uniform, normal, cut = graphc.function([bits], outputs, device=device)(np.uint64([0, 2**64 - 1]))
    assert 0 < unit[0] < 1e-9 and 1 - 1e-7 < unit[1] < 1 and np.all((uniform >= 100) & (uniform < 101))
    assert -9 < normal[0] < -5 and 5 < normal[1] < 9 and -2 <= cut[0] < -1.999 and 1.999 < cut[1] <= 2


def continuous_draws(n):
    plain, mrg, cut = RandomStreams(1), MRG_RandomStreams(2), scipy.stats.truncnorm
    return [
        (plain.uniform((n,), -1, 3), scipy.stats.uniform(-1, 4)),
        (mrg.uniform((n // 10, 10), dtype="float32"), scipy.stats.uniform()),
        (plain.normal((n,), 2, 0.5), scipy.stats.norm(2, 0.5)),
        (mrg.normal((n,), dtype="float32"), scipy.stats.norm()),
        (mrg.normal((n,), 1, 3, truncate=True), cut(-2, 2, 1, 3)),
        (mrg.truncated_normal((n,), std=3), cut(-2, 2, 0, 3 / cut(-2, 2).std())),
    ]


def discrete_draws(n):
    plain, mrg, rows = RandomStreams(3), MRG_RandomStreams(4), np.tile(CHANCES, (n, 1))
    second = [sum(q * p / (1 - q) for j, q in enumerate(CHANCES) if j != i) for i, p in enumerate(CHANCES)]
    return [
        (mrg.binomial((n,), p=0.2, dtype="float32"), [0.8, 0.2]),
        (plain.binomial((n,), 6, 0.7), scipy.stats.binom.pmf(range(7), 6, 0.7)),
        (plain.binomial((n,), 2, 1.0), [0, 0, 1]),
        (T.minimum(plain.poisson((n,), 2.0), 6), np.diff([*scipy.stats.poisson.cdf(range(-1, 6), 2), 1])),
        (plain.random_integers((n,), -1, 1) + 1, [1 / 3] * 3),
        (plain.choice((n,), 5), [0.2] * 5),
        (plain.choice((n // 10, 10), [3, 2, 1, 0], p=CHANCES), CHANCES[::-1]),
        (plain.permutation((n,), 3)[:, 1], [1 / 3] * 3),
        (plain.shuffle_row_elements(np.tile([2, 2, 0], (n, 1)))[:, 0], [1 / 3, 0, 2 / 3]),
        (plain.multinomial((n,), 4, CHANCES)[:, 3], scipy.stats.binom.pmf(range(5), 4, 0.3)),
        (mrg.multinomial(pvals=rows * 2).argmax(1), CHANCES),
        (mrg.choice(2, replace=False, p=rows)[:, 0], CHANCES),
        (mrg.multinomial_wo_replacement(n=2, pvals=rows)[:, 1], second),
    ]


def test_continuous_draws_follow_their_laws_and_are_independent():
    draws, laws = zip(*continuous_draws(N), strict=True)
    f = graphc.function([], list(draws))
    first, second = ([x.ravel() for x in f()] for _ in range(2))
    for values, law in zip(first, laws, strict=True):
        assert scipy.stats.kstest(values, law.cdf).pvalue > UNLIKELY
    correlations = np.corrcoef([*first, *second, *(np.roll(x, 1) for x in first)])
    assert abs(correlations - np.eye(len(correlations))).max() < 4.5 / np.sqrt(N)


def test_discrete_draws_follow_their_laws():
    draws, laws = zip(*discrete_draws(N), strict=True)
    for values, law in zip(graphc.function([], list(draws))(), map(np.array, laws), strict=True):
        counts = np.bincount(values.ravel().astype(int), minlength=len(law))
        assert len(counts) == len(law) and counts[law > 0].sum() == N
        assert 1 in law or scipy.stats.chisquare(counts[law > 0], N * law[law > 0]).pvalue > UNLIKELY


def test_one_seed_gives_the_same_draws_on_every_device(native):
    def two_calls(device):
        f = graphc.function([], [x for x, _ in continuous_draws(70) + discrete_draws(70)], device=device)
        return f() + f()

    for got, expected in zip(two_calls(native), two_calls("numpy"), strict=True):
        assert_matches(got, expected)


def test_counts_and_choices_add_up():
    rng, n = RandomStreams(5), T.lvector()
    outputs = [rng.multinomial(n=n, pvals=[0.2, 0.3, 0.1]), rng.choice((2, 3), 6, False)]
    counts, chosen, weighted = graphc.function([n], [*outputs, rng.choice((3,), 4, False, CHANCES)])(
        [0, 7, 90]
    )
    assert counts.sum(1).tolist() == [0, 7, 90] and counts[2, 2] > 30  # the last chance is what is left
    assert sorted(chosen.ravel()) == list(range(6)) and sorted(weighted) == [0, 2, 3]
    with pytest.raises(ValueError):
        rng.choice((7,), 6, replace=False).eval()
    with pytest.raises(ValueError, match="lam must lie between"):
        rng.poisson(lam=n).eval({n: [1, -1]})
    with pytest.raises(ValueError):
        rng.choice((7,), 6, p=CHANCES).eval()


def test_no_bits_pick_an_item_of_chance_zero(device, rng):
    batch, chances = Batch(), rng.uniform(size=3001) * (rng.uniform(size=3001) < 0.5)
    chances[:2] = chances[-2000:] = 0
    bits, one = batch.input(np.uint64([0, 2**64 - 1])), T.constant(1)
    for total, normalise in [(7, True), (1, False), (0.999, False)]:
        weights = batch.input((chances * total / chances.sum()).astype("float32"))
        counts = sampling.multinomial(bits[:, None], one, weights, normalise)
        batch.expect(counts.argmax(1), np.flatnonzero(chances)[[0, -1]], total)
    batch.expect(sampling.multinomial(bits, one, batch.input([0.2, 0.3, 0]), False), [1, 0, 1], "the rest")
    tiny = batch.input([0, 1e-310, -0.0, 1])
    batch.expect(sampling.without_replacement(bits[[1, 0, 1, 0]], tiny, [T.constant(2)], 1), [3, 1])
    batch.run(device)


@pytest.mark.parametrize(
    ("draw", "too_few"),
    [
        (lambda p: RandomStreams(1).choice((3,), 4, False, p[1]), [0, 0.7, 0.3, 0]),
        (lambda p: RandomStreams(1).choice((3,), 4, True, p[1]), [0, 0, 0, 0]),
        (lambda p: MRG_RandomStreams().multinomial_wo_replacement(n=3, pvals=p), [0, 0.7, 0.3, 0]),
        (lambda p: MRG_RandomStreams().choice(3, replace=False, p=p), [np.nan, 0.7, 0.3, 0]),
        (lambda p: MRG_RandomStreams().multinomial(pvals=p).argmax(1), [0, 0, 0, 0]),
    ],
)
def test_too_few_possible_items_are_an_error(device, draw, too_few):
    p = T.dmatrix("p")
    f = graphc.function([p], draw(p), device=device)
    assert 1 not in f([CHANCES, CHANCES])
    with pytest.raises(graphc.DomainError, match="chance"):
        f([CHANCES, too_few])


@both_kinds
def test_state_can_be_seeded_copied_frozen_and_pickled(kind):
    rng, other = kind(6), kind(7)
    draws = [rng.uniform((4,)), rng.normal((4,))]
    f, g = graphc.function([], draws), graphc.function([], [other.uniform((4,)), other.normal((4,))])
    first = f()
    assert not np.array_equal(f(), first) and not np.array_equal(g(), first)
    rng.seed()
    other.seed(6)
    assert np.array_equal(f(), first) and np.array_equal(g(), first)
    f()
    for (ours, _), (theirs, _) in zip(rng.updates(), other.state_updates, strict=True):
        theirs.set_value(ours.get_value())
    assert np.array_equal(f(), g())
    frozen = graphc.function([], draws[0], no_default_updates=[draws[0].rng])
    stepped = graphc.function([], draws[0], updates=[draws[0].update], no_default_updates=True)
    upcoming = pickle.loads(pickle.dumps(draws[0])).eval()
    assert np.array_equal([frozen(), frozen(), stepped()], [upcoming] * 3)
    assert not np.array_equal(stepped(), upcoming)


def test_types_are_theanos():
    plain, mrg, row, size = RandomStreams(), MRG_RandomStreams(), T.frow(), T.ivector()
    for draw, expected in [
        (plain.uniform(), "float64()"),
        (plain.uniform((1, 3), dtype="float32"), "float32(1, ?)"),
        (plain.normal(avg=row), "float64(1, ?)"),
        (plain.normal(row.shape), "float64(?, ?)"),
        (plain.uniform((2, -1), high=row), "float64(?, ?)"),
        (plain.binomial((1, 3)), "int64(?, ?)"),
        (plain.random_integers(size, ndim=3, dtype="int8"), "int8(?, ?, ?)"),
        (plain.choice(), "int64()"),
        (plain.permutation((1,), 1), "int64(1, ?)"),
        (plain.multinomial(pvals=row), "int64(1, ?)"),
        (mrg.uniform(row.shape), "float64(1, ?)"),
        (mrg.binomial((1, 3), dtype="float32"), "float32(1, ?)"),
        (mrg.multinomial(pvals=row, dtype="auto"), "float32(1, ?)"),
        (mrg.normal(3), "float64(?)"),
        (mrg.multinomial(pvals=row), "int64(1, ?)"),
    ]:
        assert str(draw.type) == expected
    assert plain.uniform((2, -1), high=row).eval({row: [[1, 2, 3]]}).shape == (2, 3)
    assert mrg.normal(size, ndim=2).eval({size: [0, 5]}).shape == (0, 5)


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda: RandomStreams().uniform(T.ivector()), ValueError),
        (lambda: RandomStreams().uniform((2, 3), ndim=1), ValueError),
        (lambda: RandomStreams().uniform((-1,)), ValueError),
        (lambda: RandomStreams().uniform((2.5,)), TypeError),
        (lambda: RandomStreams().normal((3,), avg=T.matrix()), ValueError),
        (lambda: RandomStreams().binomial((3,), p=1.5), ValueError),
        (lambda: RandomStreams().poisson((3,), -1), ValueError),
        (lambda: RandomStreams().random_integers((3,), 2, 1).eval(), ValueError),
        (lambda: MRG_RandomStreams(0), ValueError),
        (lambda: MRG_RandomStreams(1.5), TypeError),
        (lambda: MRG_RandomStreams().multinomial(), TypeError),
        (lambda: MRG_RandomStreams().multinomial((2,), pvals=T.matrix()), ValueError),
        (lambda: MRG_RandomStreams().multinomial(pvals=T.vector()), NotImplementedError),
    ],
)
def test_bad_arguments(build, error):
    with pytest.raises(error):
        build()


@both_kinds
def test_gradients_pass_through_location_and_scale_only(kind):
    rng, (a, b) = kind(8), T.dvectors("ab")
    normal, uniform, coin = (
        rng.normal((2,), a, b),
        rng.uniform((2,), a, b),
        rng.binomial((2,), 1, a, None, "floatX"),
    )
    gradients = [*T.grad(normal.sum(), [a, b]), T.grad(uniform.sum(), b), T.grad(coin.sum(), a)]
    z, u, by_mean, by_std, by_high, by_chance = graphc.function([a, b], [normal, uniform, *gradients])(
        [0.5] * 2, [2.5] * 2
    )
    assert_matches(
        np.array([by_mean, by_std, by_high, by_chance]), [[1, 1], (z - 0.5) / 2.5, (u - 0.5) / 2, [0, 0]]
    )


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("training", [False, True])
def test_dropout_has_no_kernel_of_its_own(target, training):
    rng, (x, w, v) = MRG_RandomStreams(), T.fmatrices("xwv")

    def dropout(h):
        return h * rng.binomial(h.shape, p=0.5, dtype="float32") / 0.5

    cost = T.sqr(dropout(T.tanh(dropout(x).dot(w))).dot(v)).sum()
    f = graphc.function([x, w, v], [cost, *(T.grad(cost, [x, w, v]) if training else [])])
    plan = f.plan((64, 32), (32, 48), (48, 8), target=target)
    on_input, on_hidden = [step for step in plan.steps if "Arange" in step.ops]
    assert "threefry" in on_input.ops and any(read.startswith("x") for read in on_input.reads)
    assert {"MatMul", "tanh", "threefry"} <= set(on_hidden.ops) and on_hidden.kernels == 1


def test_a_mask_in_a_store_hook_is_the_one_that_the_gradient_sees(native, rng):
    shapes = [(2, 3, 6, 5), (4, 3, 3, 3)]
    values, (x, w) = [rng.normal(size=shape) for shape in shapes], T.dtensor4s("xw")

    def run(device):
        streams, maps = MRG_RandomStreams(9), T.nnet.conv2d(x, w)
        rows = (maps * streams.binomial(maps.shape)).flatten(2).T
        y = rows * streams.normal(rows.shape) * streams.uniform((1, rows.shape[1]))
        return graphc.function([x, w], [y, *T.grad(T.sqr(y).sum(), [x, w])], device=device)(*values)

    for got, expected in zip(run(native), run("numpy"), strict=True):
        assert_matches(got, expected)
