"""The GPU's running sums, its scatter by sorting and CTC's two sweeps: results, and who does the work."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.backends.cuda import block_scan
from graphc.backends.cuda.generator import CudaGenerator
from graphc.backends.gpu import lattice
from graphc.plan.loops import cut
from tests import gpusim
from tests.backends.cuda.test_gpu_quality import machine_code
from tests.support import Batch, assert_matches

TILE = 2048  # terms of a block scan, and keys of a radix sort
PROCESSORS = 132  # of an H100


@pytest.fixture
def grids(monkeypatch):
    """The blocks of each launch that is planned, by its template."""
    found, emit = {}, CudaGenerator.emit

    def noting(self, template, kernel, tasks, *arguments, **context):
        found.setdefault(template, []).append(tasks)
        return emit(self, template, kernel, tasks, *arguments, **context)

    monkeypatch.setattr(CudaGenerator, "emit", noting)
    return found


def profiled(f, *values):
    with gpusim.profile() as kernels:
        results = f(*values)
    return results, kernels


def total(kernels, field, prefix=""):
    return sum(getattr(k, field) for name, k in kernels.items() if name.startswith(prefix))


def added(table, places, rows):
    """In 64 bits, and rounded once."""
    result = table.astype("float64" if table.dtype.kind == "f" else table.dtype)
    np.add.at(result, places, rows)
    return result.astype(table.dtype)


def overwritten(table, places, rows):
    result = table.copy()
    for place, row in zip(places, rows, strict=True):
        result[place] = row
    return result


# Running sums and products


@pytest.mark.cuda
@pytest.mark.sanitize
def test_running_sums_below_at_and_past_a_threads_a_warps_and_a_blocks_share(rng):
    x = T.lmatrix("x")
    f = graphc.function([x], x.cumsum(1) - x, device="cuda", dynamic_axes={x: (0, 1)})
    lengths = 7, 8, 9, 255, 256, 257, TILE - 1, TILE, TILE + 1, 3 * TILE + 9
    for shape in [(32, 65), (32, 64), *((3, length) for length in lengths)]:
        value = rng.integers(-(2**63), 2**63, shape)
        assert_matches(f(value), value.cumsum(1) - value, shape)


@pytest.mark.cuda
def test_running_totals_of_every_kind_in_every_direction(rng):
    batch = Batch()
    for dtype in ("int8", "uint64", "bool"):
        value = (rng.integers(0, 2**62, TILE + 70) | 1).astype(dtype)
        value[-50] = 0
        batch.expect(batch.input(value).cumsum(), value.cumsum(dtype=dtype), dtype)
        batch.expect(batch.input(value).cumprod(), value.cumprod(dtype=dtype), dtype)
    for shape, axis in [((TILE + 1, 3), 0), ((2, 300, 5), 1), ((300, 40), 0), ((3, 2, 70), 2)]:
        x = batch.input(value := rng.normal(1, 0.01, shape).astype("float32"))
        batch.expect(x.cumsum(axis), value.cumsum(axis, "float64"), shape, 1e-7)
        batch.expect(x[::-1].cumprod(axis), value[::-1].cumprod(axis, "float64"), shape, 1e-7)
    batch.run("cuda")


@pytest.mark.cuda
def test_zeros_infinities_and_nans_carry_along_a_line_as_in_numpy():
    value = np.ones((8, 2 * TILE + 5))
    value[0, 1], value[0, 2:] = 0, 1e10  # any 31 of these overflow, but no product from the start does
    value[1, 100], value[1, 101:] = -np.inf, -1e-10
    value[2, [9, TILE]] = 0, np.inf
    value[3, TILE - 1] = np.nan
    value[4, [300, TILE + 1]] = np.inf, -np.inf
    value[5, TILE - 1 : TILE + 3] = 1e-300, 1e300, 1e300, 1e-300
    value[6], value[7] = 0.5, -2
    x, columns = T.dmatrix("x"), T.dmatrix("columns")
    f = graphc.function([x, columns], [x.cumsum(1), x.cumprod(1), columns.cumprod(0)], device="cuda")
    strided = np.tile(value[:, :400].T, 5)
    with np.errstate(all="ignore"):
        expected = value.cumsum(1), value.cumprod(1), strided.cumprod(0)
    for got, exact in zip(f(value, strided), expected, strict=True):
        np.testing.assert_allclose(got, exact, rtol=1e-12)


@pytest.mark.cuda
def test_parts_of_several_tiles_and_more_parts_than_threads(rng, monkeypatch):
    """With blocks of one warp and at most 40 parts, so that short lines get there."""
    monkeypatch.setattr(block_scan, "_THREADS", 32)
    monkeypatch.setattr(block_scan, "_TILE", 256)
    monkeypatch.setattr(block_scan, "cut", lambda tiles, lines, _, grain: cut(tiles, lines, 40, grain))
    batch, count = Batch(), 100 * 256 + 1
    terms, places = rng.integers(-9, 9, (count, 8)), rng.integers(3, size=count)
    for value in (terms[:, 0], terms[:1800].T):
        batch.expect(batch.input(value).cumsum(-1), value.cumsum(-1), value.shape)
    for rows in (terms[:, 0], terms):
        got = T.inc_subtensor(batch.input(rows[:3])[batch.input(places)], batch.input(rows))
        batch.expect(got, added(rows[:3], places, rows), rows.shape)
    batch.run("cuda")


@pytest.mark.cuda
def test_the_bits_do_not_depend_on_which_sizes_are_compiled_in(rng):
    x, y, i = T.dmatrix("x"), T.dmatrix("y"), T.lvector("i")
    outputs = [y.cumsum(0), y.flatten().cumsum(), T.inc_subtensor(x[i], y)]
    fixed, varying = (
        graphc.function([x, y, i], outputs, device="cuda", dynamic_axes=axes)
        for axes in ({}, {x: (0, 1), y: (0, 1), i: 0})
    )
    varying(np.ones((9, 5)), np.ones((700, 5)), np.zeros(700, int))
    values = rng.normal(size=(7, 9)), rng.normal(size=(TILE + 3, 9)), rng.integers(7, size=TILE + 3)
    for a, b in zip(fixed(*values), varying(*values), strict=True):
        assert a.tobytes() == b.tobytes()


@pytest.mark.simulated
def test_a_running_sum_is_linear_coalesced_and_free_of_bank_conflicts(rng):
    x = T.fvector("x")
    f, work = graphc.function([x], x.cumsum(), device="cuda", dynamic_axes={x: 0}), []
    for tiles in (16, 64):
        _, kernels = profiled(f, value := rng.normal(size=tiles * TILE).astype("float32"))
        assert total(kernels, "runs") == 2 and total(kernels, "bank_conflicts") == 0
        assert total(kernels, "load_bytes_fetched") < 2.1 * value.nbytes
        assert total(kernels, "store_bytes_fetched") < 1.01 * value.nbytes
        work.append(total(kernels, "instructions") / tiles)
    assert work[1] < 1.05 * work[0]


# Scatter


def index_patterns(rng, count, targets):
    yield rng.integers(-targets, targets, count)
    yield np.full(count, targets - 1)
    yield rng.choice(rng.integers(targets, size=10), count)
    yield np.arange(count) // 32 % targets  # each segment is one thread's part of a wide sum
    yield (np.arange(count) + 1) // 64 % targets


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("columns", "counts"),
    [
        pytest.param(1, [TILE + 1], marks=pytest.mark.sanitize),
        pytest.param(8, [1025], marks=pytest.mark.sanitize),
        (1, [1025, 1024, TILE - 1, TILE, 3 * TILE + 1]),
        *(pytest.param(n, [1055, 1056, 1057, TILE + 1], marks=pytest.mark.sweep) for n in (7, 9, 33)),
    ],
    ids=str,
)
def test_scatter_adds_every_entry_and_sets_the_last_however_they_are_spread(rng, columns, counts):
    x, y, i = T.lmatrix("x"), T.lmatrix("y"), T.lvector("i")
    outputs = [T.inc_subtensor(x[i], y), T.set_subtensor(x[i], y)]
    f = graphc.function([x, y, i], outputs, device="cuda", dynamic_axes={y: 0, i: 0})
    for count in counts:
        table, rows = (rng.integers(-(2**63), 2**63, (n, columns)) for n in (300, count))
        for number, places in enumerate(index_patterns(rng, count, len(table))):
            for got, oracle in zip(f(table, rows, places), (added, overwritten), strict=True):
                assert_matches(got, oracle(table, places, rows), (count, number))


@pytest.mark.cuda
def test_scatter_with_no_sorting_pass_and_with_one_to_three(rng):
    batch, count = Batch(), 1100
    for targets in (1, 256, 257, 2**16 + 1):
        places = np.r_[rng.integers(targets, size=count - 2), -1, 0]
        table, terms = rng.normal(size=targets), rng.normal(size=count)
        x, i, y = map(batch.input, (table, places, terms))
        batch.expect(T.inc_subtensor(x[i], y), added(table, places, terms), targets)
    batch.run("cuda")


@pytest.mark.cuda
def test_scatter_of_other_dtypes_by_several_indices_and_for_gradients_and_counts(rng):
    batch = Batch()
    rows, columns = rng.integers(-5, 5, (40, 1)), rng.integers(6, size=(1, 30), dtype="uint8")
    i, j = batch.input(rows), batch.input(columns)
    for dtype in ("int8", "bool"):
        table, terms = ((rng.integers(99, size=s) // 97 * 99).astype(dtype) for s in [(5, 6, 2), (40, 30, 2)])
        got = T.inc_subtensor(batch.input(table)[i, j], batch.input(terms))
        batch.expect(got, added(table, (rows, columns), terms), dtype)
    halves, new = (rng.normal(size=shape).astype("float16") for shape in (9, 1100))
    places = rng.integers(8, size=len(new))
    got = T.set_subtensor(batch.input(halves)[batch.input(places)], batch.input(new))
    batch.expect(got.astype("float32"), overwritten(halves, places, new))
    ids, slopes = rng.integers(50, size=(11, 100)), rng.normal(size=(11, 100, 3, 4)).astype("float32")
    slopes[0, :2, 0, 0], slopes[-1, -1, 0, 0], ids[0, :2], ids[-1, -1] = (2**30, np.pi), -(2**30), 7, 7
    slopes[5, 5, 1] = np.nan, np.inf, -np.inf, 0  # which must stay within their own row
    table, i = batch.input(zeros := np.zeros((60, 3, 4), "float32")), batch.input(ids)
    gradient = T.grad(None, table, known_grads={table[i]: batch.input(slopes)})
    batch.expect(gradient, added(zeros, ids, slopes), "an embedding", 1e-6)
    batch.expect(T.bincount(i.flatten()), np.bincount(ids.ravel()))
    batch.run("cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("columns", [1, 8])
def test_a_sorted_edit_with_a_bad_index_changes_nothing(rng, columns):
    exact = rng.integers(99, size=(2, 300, columns))
    (a, b), i = (graphc.shared(table) for table in exact), T.lvector("i")
    updates = {a: T.inc_subtensor(a[i], a[i] + 1), b: T.set_subtensor(b[i], i[:, None])}
    f = graphc.function([i], updates=updates, device="cuda", dynamic_axes={i: 0})
    for count in (TILE + 5, 1500):
        places = rng.integers(300, size=count)
        with pytest.raises(graphc.IndexRangeError):
            f(np.r_[places, 300])
        f(places)
        exact = added(exact[0], places, exact[0][places] + 1), overwritten(exact[1], places, places)
        assert_matches(a.get_value(), exact[0])
        assert_matches(b.get_value(), exact[1])


@pytest.mark.simulated
def test_an_edits_work_is_linear_in_its_entries_whatever_their_skew_and_the_tables_size(rng):
    table, i, y = graphc.shared(np.zeros(2**16, "float32")), T.lvector("i"), T.fvector("y")
    updates = {table: T.inc_subtensor(table[i], y)}
    f = graphc.function([i, y], updates=updates, device="cuda", dynamic_axes={i: 0, y: 0})

    def work(rows, targets, tiles):
        table.set_value(np.zeros(rows, "float32"))
        places = rng.integers(targets, size=tiles * TILE)
        f(places[:TILE], np.zeros(TILE, "float32"))  # the table is now on the GPU, and ours alone
        _, kernels = profiled(f, places, np.ones(len(places), "float32"))
        assert_matches(table.get_value(), np.bincount(places, minlength=rows))
        assert total(kernels, "runs") <= 10
        return total(kernels, "instructions") / tiles, total(kernels, "store_bytes_used") / tiles

    base = work(2**16, 2**16, 8)
    for other in (work(2**16, 2**16, 33), work(2**16, 1, 8), work(2**16, 10, 8)):
        assert other[0] < 1.05 * base[0] and other[1] < 1.05 * base[1]
    assert base[1] * 8 < 24 * 8 * TILE  # two passes over keys and entries, and the sums: no copy of the table


@pytest.mark.simulated
def test_an_embeddings_gradient_reads_each_row_once_and_coalesced(rng):
    x, y, i = T.fmatrix("x"), T.fmatrix("y"), T.lvector("i")
    f = graphc.function([x, y, i], T.inc_subtensor(x[i], y), device="cuda")
    table, rows = np.zeros((20, 64), "float32"), rng.normal(size=(TILE, 64)).astype("float32")
    got, kernels = profiled(f, table, rows, places := rng.integers(20, size=TILE))
    assert_matches(got, added(table, places, rows), tolerance=1e-6)
    assert rows.nbytes <= total(kernels, "load_bytes_used", "running") < 1.2 * rows.nbytes
    assert total(kernels, "load_bytes_fetched") < 3 * rows.nbytes


# CTC


def ctc(device, dtype="float32"):
    x, labels, lengths = T.tensor3("x", dtype), T.imatrix("labels"), T.ivector("lengths")
    costs = T.nnet.ctc_loss(x, labels, lengths)
    return graphc.function([x, labels, lengths], [costs, T.grad(costs.sum(), x)], device=device)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "symbols", "places"),
    [
        pytest.param("float32", 300, 48 * 1024 // lattice.STATE_BYTES, marks=pytest.mark.sanitize),
        ("float64", 3, 260),
    ],
)
def test_ctc_with_states_around_a_warp_and_a_block(rng, dtype, symbols, places):
    """The first case has too many places for shared memory."""
    sizes = np.array([15, 16, 32, 33, 0] if symbols > 3 else [255, 256, 3])
    labels = np.where(np.arange(places) < sizes[:, None], rng.integers(1, 3, (len(sizes), places)), -1)
    lengths = np.minimum(2 * sizes + 1, 430).astype("int32")
    values = (
        rng.normal(size=(max(lengths), len(sizes), symbols)).astype(dtype),
        labels.astype("int32"),
        lengths,
    )
    for got, expected in zip(ctc("cuda", dtype)(*values), ctc("numpy", dtype)(*values), strict=True):
        assert np.isfinite(expected).all()
        assert_matches(got, expected, tolerance=1e-9 if dtype == "float64" else None)


@pytest.mark.simulated
def test_a_block_of_ctc_does_no_more_for_a_gradient_than_for_the_cost_alone(rng, grids):
    x, labels = T.ftensor3("x"), T.imatrix("labels")
    cost, per_block = T.nnet.ctc_loss(x, labels).sum(), []
    values = rng.normal(size=(60, 3, 9)).astype("float32"), rng.integers(1, 9, (3, 12), "int32")
    for outputs in ([cost], [cost, T.grad(cost, x)]):
        _, kernels = profiled(graphc.function([x, labels], outputs, device="cuda"), *values)
        per_block.append(total(kernels, "instructions", "ctc_lattice") / grids["ctc_lattice"][-1])
    assert grids["ctc_lattice"] == [3, 6] and per_block[1] < 1.25 * per_block[0]


# At full size


@pytest.mark.needs_nvcc
@pytest.mark.parametrize("architecture", ["sm_90", pytest.param("sm_80", marks=pytest.mark.sweep)])
def test_a_million_scalars_fill_the_card_with_no_spills_and_no_float_atomics(tmp_path, grids, architecture):
    x, y, i, table, rows = T.fvector("x"), T.fvector("y"), T.lvector("i"), T.fmatrix("t"), T.fmatrix("rows")
    outputs = [y.cumsum(), y.cumprod(), T.inc_subtensor(x[i], y), T.inc_subtensor(table[i], rows)]
    f, million = graphc.function([x, y, i, table, rows], outputs), (10**6,)
    plan = f.plan(million, million, million, (10, 64), (10**6, 64), target=architecture)
    assert "scatter" not in grids
    for template in ("block_scan", "radix_count", "radix_move", "running"):
        assert min(grids[template]) >= PROCESSORS, template
    for name, (spills, code) in machine_code(plan.source, architecture, tmp_path).items():
        assert spills == 0, name
        assert name.startswith("radix_count") or not ("ATOM" in code or "RED." in code), name
