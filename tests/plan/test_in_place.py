"""On the CPU an update may be written over the old value. Nobody may be able to tell."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests.support import assert_matches, run_python


def address(variable):
    return variable.storage.host().ctypes.data


def test_a_step_of_training_allocates_no_weights(rng):
    start, x = rng.normal(size=(5, 3)), T.dmatrix("x")
    w = graphc.shared(start)
    f = graphc.function([x], updates={w: w - 0.1 * T.grad(T.sqr(x.dot(w)).sum(), w)}, device="cpu")
    before, batch = address(w), rng.normal(size=(4, 5))
    f(batch)
    assert address(w) == before
    assert_matches(w.get_value(), start - 0.2 * batch.T @ batch @ start)


UPDATES = {
    "swapped": lambda a, b: (b, a),
    "crossed": lambda a, b: (a + b, a - b),
    "transposed": lambda a, b: (a + a.T, b.T),
    "reversed": lambda a, b: (a[::-1] + a, b[:, ::-1]),
    "multiplied": lambda a, b: (a.dot(b) / 300, b + b.dot(b) / 300),
    "centred": lambda a, b: (a - a.mean(0), b - b[0]),
    "read late": lambda a, b: (a + 1, a.dot(a + 1) / 300),
    "shrunk": lambda a, b: (a[1:] * 2, b[:1]),
    "the same": lambda a, b: (a * b,) * 2,
}


@pytest.mark.parametrize("name", UPDATES)
def test_every_update_sees_the_old_values(rng, name):
    values = rng.normal(size=(2, 300, 300))
    a, b = map(graphc.shared, values)
    f = graphc.function([], a, updates=list(zip((a, b), UPDATES[name](a, b), strict=True)), device="cpu")
    for _ in range(2):
        assert_matches(f(), values[0])
        values = UPDATES[name](*values)
        assert_matches(a.get_value(), values[0])
        assert_matches(b.get_value(), values[1])


def test_arrays_that_the_user_holds_are_never_written():
    given = np.zeros(4)
    w, x = graphc.shared(given, borrow=True), T.dvector("x")
    f = graphc.function([x], w + 1, updates={w: w + x[::-1]}, device="cpu")
    first = f(np.ones(4))
    borrowed = w.get_value(borrow=True)
    f(borrowed)
    f(borrowed)
    assert [a.tolist() for a in (given, first, borrowed, w.get_value())] == [[n] * 4 for n in (0, 1, 1, 3)]


def test_a_call_that_fails_late_changes_nothing(rng):
    w, count, i = graphc.shared(rng.normal(size=(4, 4))), graphc.shared(0), T.ivector("i")
    f = graphc.function([i], w.dot(w).dot(w)[i], updates={count: count + 1, w: w * 2}, device="cpu")
    before = w.get_value()
    f([1])
    with pytest.raises(IndexError):
        f([4])
    assert count.get_value() == 1
    np.testing.assert_array_equal(w.get_value(), 2 * before)


def test_a_reader_in_another_thread_never_sees_half_an_update():
    w = graphc.shared(np.zeros(2**19))
    step = graphc.function([], updates={w: w + 1}, device="cpu")
    spread = graphc.function([], w.max() - w.min(), device="cpu")
    jobs = [step, spread, lambda: np.ptp(w.get_value())]
    with ThreadPoolExecutor(3) as pool:
        _, *seen = pool.map(lambda job: [job() for _ in range(200)], jobs)
    assert not np.any(seen) and (w.get_value() == 200).all()


INTERRUPTED = """
import signal, numpy as np, graphc
a, b, m = (graphc.shared(np.zeros(shape)) for shape in (5, 5, (700, 700)))
# The first update is written in place. The second is not, since it reads its old value backwards.
f = graphc.function([], m.dot(m).sum(), updates={a: a + 1, b: b[::-1] + 1}, device="cpu")
f()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(3):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.004)
        while True:
            f()
    except KeyboardInterrupt:
        print(a.get_value()[0] - b.get_value()[0])
"""

FORKED = """
import os, signal, threading, numpy as np, graphc
w, m = graphc.shared(np.zeros((400, 400))), graphc.shared(np.zeros((400, 400)))
step, running = graphc.function([], updates={w: w + m.dot(m) + 1}, device="cpu"), True
step()
def train():
    while running:
        step()
threading.Thread(target=train).start()
for _ in range(5):
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(int(np.ptp(w.get_value())))
    print(os.waitpid(child, 0)[1])
running = False
"""


def test_an_interrupt_leaves_every_update_or_none():
    assert run_python("-c", INTERRUPTED).stdout.split() == ["0.0"] * 3


def test_a_child_forked_during_training_sees_whole_updates():
    assert run_python("-c", FORKED).stdout.split() == ["0"] * 5


def test_a_state_that_a_loop_of_no_steps_hands_on_is_not_overwritten_while_it_is_read():
    w, n = graphc.shared(np.arange(40.0)), T.iscalar("n")
    _, updates = graphc.scan(lambda: {w: graphc.printing.Print("w")(w) + 1}, n_steps=n)
    graphc.function([n], updates={w: w + updates[w][::-1]}, device="cpu")(0)
    assert list(w.get_value()) == [39] * 40
