"""Loops, against the same steps written out one after another."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.execute import segment
from graphc.ifelse import ifelse
from graphc.tensor.random import RandomStreams
from tests.support import assert_matches


def written_out(steps):
    """Stands in for `scan`, on sequences of a known length."""

    def scan(step, sequences=(), outputs_info=(), go_backwards=False, **_):
        states, rows = list(outputs_info), []
        for t in range(steps):
            elements = [x[-1 - t if go_backwards else t] for x in sequences]
            rows.append(step(*elements, *(state for state in states if state is not None)))
            states = [None if old is None else new for old, new in zip(states, rows[-1], strict=False)]
        return [T.stack(list(column)) for column in zip(*rows, strict=True)], {}

    return scan


def lstm(scan, x, h, w):
    def step(x, h, c):
        z = x.dot(T.tile(w, (1, 2))) + h.dot(T.concatenate([w.T, w], 1))
        c = T.nnet.sigmoid(z[:, :3]) * c + T.tanh(z[:, 3:])
        return [T.tanh(c), c, c.dot(w)]

    hs, cs, ys = scan(step, [x], [h, T.zeros_like(h), None])[0]
    return [hs, cs[-1], ys]


def nested(scan, x, h, w):
    def outer(row, h):
        (inner,) = scan(lambda v, h: [T.sin(h.dot(w) + v.sum() * row)], [x], [h], return_list=True)[0]
        return [inner[-1], inner.sum(0)]

    return scan(outer, [x[::-1]], [h, None])[0]


def convolutional(scan, x, h, w):
    filters = T.alloc(w, 2, 2, 3, 3)
    maps = T.nnet.conv2d(T.alloc(h, 1, 2, h.shape[0], 3), filters, border_mode="half")
    step = lambda x, m: [T.tanh(T.nnet.conv2d(m, filters, border_mode="half") + x)]  # noqa: E731
    (stack,) = scan(step, [x], [maps], return_list=True)[0]
    return [T.nnet.conv2d(stack[:, 0], filters, border_mode="full")]


def loop(step, sequences=lambda x: [x], states=lambda h: [h], use=list, **options):
    def build(scan, x, h, w):
        return use(scan(lambda *a: step(w, *a), sequences(x), states(h), return_list=True, **options)[0])

    return build


# x is (steps, batch, 3), h (batch, 3) and w (3, 3).
LOOPS = {
    "lstm": lstm,
    "nested": nested,
    "convolutional": convolutional,
    "backwards": loop(lambda w, x, h: [T.tanh(w.dot((x * h).T).T)], go_backwards=True),
    "vectors": loop(lambda w, x, h: [T.tanh(w.dot(h) + x.dot(w))], lambda x: [x[:, 0]], lambda h: [h[0]]),
    "swap": loop(lambda w, x, a, b: [b, a * x], states=lambda h: [h, h + 1], use=lambda y: [y[0][-2:]]),
    "passing through": loop(lambda w, x, h: [h, x, w, x], states=lambda h: [h, None, None, None]),
    "last rows": loop(lambda w, x, h: [T.sin(h + x)], use=lambda y: [y[0][-2] * y[0].shape[0], y[0][-9:][0]]),
    "sizes": loop(lambda w, x, h: [(h.flatten() * x.flatten()).reshape(h.shape) / x.shape[0]]),
    "lookups": loop(
        lambda w, i, h: [T.tanh(w[i].dot(w) + h), T.nnet.categorical_crossentropy(T.nnet.softmax(h), i)],
        lambda x: [x.argmax(2)],
        lambda h: [h, None],
    ),
    "counter": loop(
        lambda w, x, h, t: [h * w[t % 3] + x, t + 1],
        states=lambda h: [h, T.constant(0, dtype="int64")],
        use=lambda y: y[:1],
    ),
    "sums of products": loop(
        lambda w, x, s: [s + x.T.dot(x * w[0]) + 1], states=lambda h: [h.T.dot(h)], use=lambda y: [y[0][-1]]
    ),
    "growing": loop(lambda w, t, x, h: [h * x + w[:t].sum()], lambda x: [T.arange(x.shape[0]), x]),
    "branching": loop(lambda w, x, h: [ifelse(x.sum() > 0, T.tanh(h.dot(w)), h * x)]),
}
ON_HOST = {"growing", "branching"}


def with_gradients(build, scan, device):
    inputs = [T.dtensor3("x"), T.dmatrix("h"), T.dmatrix("w")]
    outputs = build(scan, *inputs)
    slopes = T.grad(sum(T.sin(y).sum() for y in outputs), inputs, disconnected_inputs="ignore")
    return graphc.function(inputs, [*outputs, *slopes], device=device, on_unused_input="ignore")


def arguments(rng, steps, batch):
    return [rng.normal(size=shape) for shape in ((steps, batch, 3), (batch, 3), (3, 3))]


def assert_all_match(got, expected):
    for number, pair in enumerate(zip(got, expected, strict=True)):
        assert_matches(*pair, label=number, tolerance=1e-9)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_and_its_gradient_match_the_steps_written_out(name, device, rng):
    f = with_gradients(LOOPS[name], graphc.scan, device)
    for steps, batch in [(3, 2), (4, 5)][: 1 if device == "cuda" else 2]:
        values = arguments(rng, steps, batch)
        assert_all_match(f(*values), with_gradients(LOOPS[name], written_out(steps), "numpy")(*values))
    assert ("driven from the host" in graphc.debugprint(f, file="str")) == (name in ON_HOST)


@pytest.mark.parametrize("name", LOOPS)
def test_second_derivatives_match_too(name, rng):
    def second(scan):
        x, h, w = inputs = [T.dtensor3("x"), T.dmatrix("h"), T.dmatrix("w")]
        outputs = LOOPS[name](scan, x, h, w)
        slopes = T.grad(sum(T.sin(y).sum() for y in outputs), inputs, disconnected_inputs="ignore")
        curves = T.grad(sum((g**2).sum() for g in slopes), inputs, disconnected_inputs="ignore")
        return graphc.function(inputs, [*curves, *T.Rop(outputs, inputs, [T.cos(v) for v in inputs])])

    values = arguments(rng, 3, 2)
    assert_all_match(second(graphc.scan)(*values), second(written_out(3))(*values))


def loops_of(f, *shapes):
    return [step for step in f.plan(*shapes, target="cpu").steps if "Scan" in step.ops]


def test_only_the_sequential_products_stay_in_a_loop():
    loops = loops_of(with_gradients(lstm, graphc.scan, "cpu"), (5, 4, 3), (4, 3), (3, 3))
    assert [sum(step.ops.count("MatMul") for step in loop.body) for loop in loops] == [1, 1]


def test_separate_gradients_of_one_loop_share_a_backward_loop():
    inputs = [T.dtensor3("x"), T.dmatrix("h"), T.dmatrix("w")]
    cost = lstm(graphc.scan, *inputs)[0].sum()
    assert (
        len(loops_of(graphc.function(inputs, [T.grad(cost, v) for v in inputs]), (5, 4, 3), (4, 3), (3, 3)))
        == 2
    )


def test_only_the_steps_that_are_read_are_kept():
    x, n = T.dvector("x"), T.lscalar("n")
    (stack, _), _ = graphc.scan(lambda a, b: [a + 1, b * a], outputs_info=[x, x], n_steps=n)
    f = graphc.function([x, n], [stack[-1], stack[-3:], stack.shape[0]], device="cpu")
    last, latest, length = f(np.zeros(1000), 100_000)
    assert last[0] == length == 100_000 and latest[:, 0].tolist() == [99_998, 99_999, 100_000]
    assert f.latest_plan().arena_bytes < 100_000 and "mul" not in str(f.latest_plan())


def test_any_number_of_steps_costs_two_compilations(cache_dir):
    x, n = T.dvector("x"), T.lscalar("n")
    f = graphc.function([x, n], graphc.scan(lambda a: a * 2, outputs_info=x, n_steps=n)[0], device="cpu")
    assert [f([1.0], n)[-1, 0] for n in range(2, 12)] == [2.0**n for n in range(2, 12)]
    assert len(list(cache_dir.iterdir())) <= 3  # the thread pool may be the third


def test_no_steps_give_empty_outputs_and_zero_gradients(device, rng):
    f = with_gradients(loop(lambda w, x, h: [h.dot(w) + x.dot(w)]), graphc.scan, device)
    assert_all_match(
        f(*arguments(rng, 0, 2)), [np.zeros(shape) for shape in [(0, 2, 3), (0, 2, 3), (2, 3), (3, 3)]]
    )
    x = T.dvector("x")
    assert graphc.function([x], graphc.foldl(T.add, x, T.ones(()))[0], device=device)([]) == 1
    with pytest.raises(IndexError, match="index -1 is out of range"):
        graphc.function([x], graphc.foldl(T.exp, x, None)[0], device=device)([])


def test_a_recurrent_layer_keeps_its_state_through_no_steps(device):
    x, h, layer = T.ftensor3(), T.ftensor3(), graphc.nn.GRU(2, 3, bidirectional=True)
    y, last = layer(x, h)
    f = graphc.function([x, h], [y, last, *T.grad(last.sum(), [h, layer.weight_hh_l0])], device=device)
    ones = np.ones((2, 4, 3), "float32")
    assert_all_match(
        f(np.zeros((0, 4, 2), "float32"), ones), [np.zeros((0, 4, 6)), ones, ones, np.zeros((9, 3))]
    )


def test_no_steps_use_no_index(device):
    x, h, i = T.dmatrix("x"), T.dvector("h"), T.lscalar("i")
    times, outputs = T.arange(x.shape[0]), []
    for step in [
        lambda t, h: h * x[0] + x[-2],
        lambda t, h: h * x[t],
        lambda t, h: h * x[i] + h[i],
        lambda t, h: h - x.max(0) + x.argmin(0),
        lambda t, h: h * T.Assert()(x.sum(0), i < 2),
        lambda t, h: graphc.scan(lambda g: g * x[t] + x[1], outputs_info=h, n_steps=2)[0][-1],
        lambda t, h: h * x[: t + 1].sum(0),
    ]:
        rows = graphc.scan(step, times, h)[0]
        outputs += [rows, *T.grad(rows.sum(), [x, h])]
    written = graphc.scan(lambda t, y: T.set_subtensor(y[t], h), times, x)[0]
    f = graphc.function([x, h, i], [written, *outputs], device=device)
    expected = [np.zeros((0, 0, 3)), *[np.zeros((0, 3)), np.zeros((0, 3)), np.zeros(3)] * 7]
    assert_all_match(f(np.zeros((0, 3)), np.ones(3), 7), expected)
    with pytest.raises(IndexError, match="index -2 is out of range"):
        f(np.zeros((1, 3)), np.ones(3), 0)


def test_products_leave_a_loop_only_if_all_its_steps_fit_in_memory():
    queries, keys, flag = T.ftensor3(), T.fmatrix(), T.bscalar()
    nearest = graphc.map(lambda chunk: chunk.dot(keys.T).argmax(1), queries)[0]
    gram = graphc.foldl(
        lambda q, total: total + (y := T.exp(q.dot(keys.T))).dot(y.T), queries, keys[:250].dot(keys[:250].T)
    )[0]
    for y in (nearest, gram, graphc.ifelse.ifelse(flag, nearest, -nearest) + nearest):
        f = graphc.function([queries, keys, flag], y, on_unused_input="ignore")
        assert (
            f.plan((400, 250, 16), (100_000, 16), (), target="cpu").arena_bytes < 2**29
        )  # a step needs 95 MiB
        small = f.plan((4, 250, 16), (1000, 16), (), target="cpu")
        assert any("MatMul" in step.ops for step in small.steps if not step.body)


def test_a_loop_whose_products_stay_inside_gives_the_same(native, rng, monkeypatch):
    monkeypatch.setattr(segment, "_MOST_BATCHED", 4000)
    queries, keys = T.dtensor3(), T.dmatrix()
    nearest = graphc.map(lambda chunk: chunk.dot(keys.T).max(1), queries)[0]
    f = graphc.function([queries, keys], [nearest[nearest > 0].sum(), nearest], device=native)
    for count, stays in [(2, False), (20, True), (2, False)]:
        q, k = rng.normal(size=(count, 4, 3)), rng.normal(size=(50, 3))
        assert_all_match(f(q, k), [(q @ k.T).max(2).sum(), (q @ k.T).max(2)])
        assert any("MatMul" in inner.ops for step in f.latest_plan().steps for inner in step.body) == stays


def test_until_stops_natively_and_has_a_gradient(device):
    x, rate, count = T.dscalar("x"), T.dscalar("rate"), graphc.shared(0)

    def step(v):
        return v * rate, {count: count + 1}, graphc.until(v * rate > 10)

    stack, updates = graphc.scan(step, outputs_info=x, n_steps=6)
    f = graphc.function([x, rate], [stack, *T.grad(stack[-1], [x, rate])], updates=updates, device=device)
    assert_all_match(f(1, 2), [[2, 4, 8, 16], 16, 32])
    assert_all_match(f(4, 3), [[12], 3, 4])
    assert_all_match(f(1, 1), [[1] * 6, 1, 6])
    assert count.get_value() == 11 and "driven from the host" not in str(f.latest_plan())
    endless = graphc.scan(step, outputs_info=x, n_steps=10**15)[0][-1]
    assert graphc.function([x, rate], endless, device=device)(1, 2) == 16


def test_a_size_from_outside_keeps_the_loop_native(device):
    x, n = T.dmatrix("x"), T.iscalar("n")
    f = graphc.function([x, n], graphc.map(lambda row: row[1:n].sum(), x)[0], device=device)
    for n in (3, -1, 0, 2):
        assert_matches(f(values := np.arange(12.0).reshape(3, 4), n), values[:, 1:n].sum(1))
    assert "host" not in str(f.latest_plan())


def test_the_gradient_sees_the_draws_of_the_forward_loop(device):
    x, streams = T.dmatrix("x"), RandomStreams(1)
    y, updates = graphc.map(lambda row: row * streams.uniform(row.shape), x)
    drawn, slope = graphc.function([x], [y, T.grad(y.sum(), x)], updates=updates, device=device)(
        np.ones((3, 4))
    )
    assert len(np.unique(drawn)) == 12
    assert_matches(slope, drawn)


def test_an_error_in_a_step_names_the_line_in_the_step(device):
    x, table, at, total = T.dmatrix("x"), T.dvector("table"), T.lvector("at"), graphc.shared(0.0)

    def step(row, i):
        return row * table + table[i]

    y = graphc.scan(step, [x, at], name="mine")[0]
    f = graphc.function([x, table, at], y, updates={total: y.sum()}, device=device)
    where = r".*in the body of Scan\{mine\}.*return row \* table \+ table\[i\]"
    with pytest.raises(graphc.ShapeError, match=r"(?s)length 2 in `x\[t\]`, but 3 in `table`" + where):
        f(np.ones((2, 2)), np.ones(3), [0, 1])
    with pytest.raises(graphc.IndexRangeError, match=r"(?s)index 7 is out of range" + where):
        f(np.ones((2, 3)), np.ones(3), [0, 7])
    assert total.get_value() == 0


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda x: graphc.scan(T.exp, x, n_steps=3), "has 2 elements, too few for 3 steps"),
        (lambda x: graphc.scan(T.exp, outputs_info=x, n_steps=-x.shape[0]), "cannot be negative"),
        (lambda x: graphc.scan(lambda h: h[1:], outputs_info=x, n_steps=1), r"starts with shape \(2,\)"),
        (lambda x: graphc.map(lambda t: x[:t], T.arange(2)), r"shape \(0,\) at one step, but \(1,\)"),
        (lambda x: graphc.scan(lambda v: [v, v], x, [None]), "returns 2 outputs, but outputs_info has 1"),
        (
            lambda x: graphc.scan(T.add, outputs_info={"initial": x, "taps": [-3, -1]}, n_steps=1),
            "cannot fill",
        ),
    ],
)
def test_a_loop_that_makes_no_sense_says_why(build, complaint):
    x = T.dvector("x")
    with pytest.raises(ValueError, match=complaint):
        graphc.function([x], build(x)[0])([1, 2])


def test_a_native_loop_keeps_its_sizes_inside_a_branch_and_inside_a_loop_on_the_host(device):
    x = T.dmatrix("x")
    squares = graphc.map(lambda row: row.reshape((x.shape[1], 1)) ** 2, x)[0]
    doubled = graphc.map(
        lambda t: graphc.scan(lambda v: v * 2, outputs_info=x[:t].sum(), n_steps=2)[0][-1], T.arange(2)
    )[0]
    f = graphc.function([x], [T.grad(ifelse(x[0, 0], squares.sum(), x.sum()), x), doubled], device=device)
    assert_all_match(f([[1, 2]]), [[[2, 4]], [0, 12]])


def test_clipping_inside_a_step_clips_each_steps_gradient():
    x, w = T.dvector("x"), T.dscalar("w")
    y = graphc.map(lambda v: v * graphc.gradient.grad_clip(w, -1, 1), x)[0]
    assert T.grad(y.sum(), w).eval({x: [9, 9, 0.5], w: 1}) == 2.5


def test_a_variable_from_outside_keeps_its_identity_in_a_later_loop():
    x, w = T.dvector("x"), T.dscalar("w")
    total = graphc.map(T.mul, x, w)[0].sum()
    assert T.grad(graphc.map(lambda v: v * total, x)[0].sum(), total).eval({x: [1, 2], w: 5}) == 3
