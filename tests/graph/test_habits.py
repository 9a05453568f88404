"""What people write out of habit from NumPy and PyTorch: `==`, numbers beside float32, and method names."""

import pickle
import warnings

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn, optim
from graphc.graph import comparison
from tests.support import Batch, line_of

COMPARISONS = {
    "a mask": lambda v, y, z, lib: v * (y != 0),
    "an accuracy": lambda v, y, z, lib: lib.mean(z == y),
    "methods": lambda v, y, z, lib: (y == z).astype("float64").sum() + (y == 0).mean(),
    "numbers first": lambda v, y, z, lib: 1 - (0 == y) * 2.5,  # noqa: SIM300
    "arrays": lambda v, y, z, lib: np.arange(4.0) * (np.array([0, 1, 1, 1]) == y) + (y != [0, 1, 2, 3]),
    "logic": lambda v, y, z, lib: ((y == 0) | (y == z)) & ~(z == 3) & (v > 5),
    "an index": lambda v, y, z, lib: v[y != 0],
    "a choice": lambda v, y, z, lib: lib.where(y == 0, v, -v),
    "a stack": lambda v, y, z, lib: lib.stack([y == 0, y == 1]),
    "an output": lambda v, y, z, lib: y == z,
    "itself": lambda v, y, z, lib: y == y,
    "twice": lambda v, y, z, lib: (y == 0) == (z == 0),
    "a size": lambda v, y, z, lib: v * (y.shape[0] == 4),
}


def test_comparisons_by_operator_are_elementwise_as_tensors(monkeypatch):
    monkeypatch.setattr(comparison, "as_in_theano", False)  # another test may have imported theano
    batch = Batch()
    variables = [batch.input(x) for x in ([5.0, 6, 7, 8], [0, 1, 0, 3], [0, 2, 1, 3])]
    for name, build in COMPARISONS.items():
        batch.expect(build(*variables, T), build(*batch.values, np), name)
    f = batch.run("numpy")
    assert pickle.loads(pickle.dumps(f))(*batch.values)[0].tolist() == [0, 6, 0, 8]


def test_under_theano_two_variables_give_a_bool_that_warns_as_a_tensor(monkeypatch, recwarn):
    monkeypatch.setattr(comparison, "as_in_theano", True)
    y, z = T.lvectors(2)
    assert (y == z) is False and y not in [z] and T.switch(True, y, z) and not recwarn
    assert T.sum(y != 0).eval({y: [1, 0, 2]}) == 2
    hits = y == z
    with pytest.warns(UserWarning, match="use T.eq") as caught:
        T.mean(hits)
    here = test_under_theano_two_variables_give_a_bool_that_warns_as_a_tensor
    assert f"test_habits.py:{caught[0].lineno}" == line_of(here, "hits = y == z")


def test_two_shared_variables_compare_by_identity_even_as_a_factor():
    weights, bias = graphc.shared(np.array([1.0, 2])), graphc.shared(np.array([1.0, 0]))
    with pytest.warns(UserWarning, match="use T.eq"):
        assert [(p * (p != bias)).eval().tolist() for p in (weights, bias)] == [[1, 2], [0, 0]]


@pytest.mark.parametrize("as_in_theano", [False, True])
def test_to_python_variables_compare_by_identity(monkeypatch, as_in_theano):
    monkeypatch.setattr(comparison, "as_in_theano", as_in_theano)
    a, b = T.dvector(), T.dmatrix()
    assert a in [b, None, "a", 3, np.ones(2), (None, 1), a] and a not in [b, np.float32(1), {}]
    assert [b, a].index(a) == 1 and [a, b, a].count(a) == 2 and {a: 1, b: 2}[a] == 1 and [a, b] == [a, b]
    assert a == a and a != b and not a == b and not a != a and (a == None) is False  # noqa: E711, SIM201, SIM202
    assert sum(x == a for x in [a, b, a]) == 2 and (a == b) | (a == a) and not (a == b) & (a == a)
    assert ["no", "yes"][a == a] == "yes" and f"{a == b}" == "False" and int(a != b) == 1
    assert np.arange(2)[np.array([x == b for x in (a, b)])].tolist() == [1]


def warnings_of(x, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            graphc.function([x], y)
    return caught


def promoting_models(x):
    layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    w = layers[0].weight
    yield "1e-5", layers(T.tanh(x + 1e-5))
    yield "x.shape", layers(x / x.shape[0])
    yield "np.ones", (x - np.ones(4)) * layers[0].bias
    yield "w * 0.1", x.dot(w * 0.1)
    yield "0.3", graphc.map(lambda row: (row * 0.3).dot(w), x)[0]
    yield "0.2", (x + 0.2).dot(T.concatenate([w * 2, w], 1))
    yield "np.eye", T.dot(np.eye(4), w) + x
    yield "0.7", nn.Conv1d(1, 1, 1)((x * 0.7).dimshuffle(0, "x", 1))


def test_promoting_float32_weights_warns_once_with_the_line_that_did_it():
    x = T.fmatrix("x")
    for text, y in promoting_models(x):
        (warning,) = warnings_of(x, y)
        line = line_of(promoting_models, f'yield "{text}"')
        assert "float64" in str(warning.message) and line in str(warning.message)
        assert f"{warning.filename}:{warning.lineno}".endswith(line)
    double = T.dmatrix("double")
    (warning,) = warnings_of(double, nn.Linear(4, 4)(double))
    assert "`double` is float64" in str(warning.message)


def test_a_model_that_is_meant_as_it_is_does_not_warn():
    x, model = T.fmatrix("x"), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.GELU())
    cost = model(x * 0.5 + np.float32(1e-5)).mean() * 0.1 + T.prod(model[0].bias)
    assert not warnings_of(x, [new for _, new in dict(optim.Adam(model.parameters()).updates(cost)).items()])
    assert not warnings_of(x, T.log(model[0](x) + 1e-7) + model[0].bias.sum(dtype="float64"))
    assert not warnings_of(x, model[0](x.astype("float64") + 1e-5))
    assert not warnings_of(x, nn.Linear(4, 4, dtype="float64")(x + 1e-5))


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int16"])
def test_weak_literals_follow_numpy_2(monkeypatch, dtype):
    monkeypatch.setattr(graphc.config, "literals", "weak")
    batch = Batch()
    x = batch.input(np.array([1, 200], dtype))
    for build in [
        lambda x, lib: x + 100,
        lambda x, lib: 1e-5 * x,
        lambda x, lib: x * np.float64(0.1),
        lambda x, lib: lib.maximum(x, 1.1),
        lambda x, lib: lib.where(x > 1, x, 0.1),
        lambda x, lib: lib.clip(x, 0.1, 7),
    ]:
        expected = build(batch.values[0], np)
        assert build(x, T).dtype == expected.dtype
        batch.expect(build(x, T), expected)
    batch.run("numpy")
    assert (T.fvector() + 10**6).dtype == T.nnet.relu(T.fvector(), 0.1).dtype == "float32"


@pytest.mark.filterwarnings("error")
def test_statistics_of_float32_weights_are_no_promotion():
    w = nn.Parameter([[1, 3]], "float32")
    y = w * w.mean() / w.std() + nn.LayerNorm(2, eps=0)(w)
    assert graphc.function([], y)().tolist() == [[1, 7]]


def unpack(pairs):
    return [name for name, _ in pairs]


@pytest.mark.parametrize(
    ("habit", "error", "spelling"),
    [
        (lambda x, m: x.reshape(2, -1), ValueError, "x.reshape((2, -1))"),
        (lambda x, m: x.reshape(2, 3, 4), TypeError, "x.reshape((2, 3, 4))"),
        (lambda x, m: x.reshape(x.shape[0], x.shape[1]), ValueError, "as one argument"),
        (lambda x, m: x.reshape((2, 3), 3), ValueError, "2 entries, but ndim is 3"),
        (lambda x, m: x.transpose(1, 2), ValueError, "x.swapaxes(1, 2)"),
        (lambda x, m: x.view(-1), AttributeError, "x.reshape("),
        (lambda x, m: x.permute(0, 2, 1), AttributeError, "x.transpose("),
        (lambda x, m: x.unsqueeze(1), AttributeError, "x[:, None]"),
        (lambda x, m: (x == 0).float(), AttributeError, "x.astype("),
        (lambda x, m: x.size(0), TypeError, "x.shape[0]"),
        (lambda x, m: x.sum(dim=1, keepdim=True), TypeError, "use axis=; for keepdim= use keepdims="),
        (lambda x, m: x.flatten(start_dim=1), TypeError, "x.flatten(start_dim + 1)"),
        (lambda x, m: x.sum().backward(), AttributeError, "optimiser.updates(loss)"),
        (lambda x, m: optim.SGD(m.parameters()).zero_grad(), AttributeError, "optimiser.updates(loss)"),
        (lambda x, m: optim.AdamW(m.parameters()).step(), TypeError, "optimiser.updates(loss)"),
        (lambda x, m: m.to("cuda"), AttributeError, "device="),
        (lambda x, m: m[0].register_buffer("a", x), AttributeError, "graphc.shared"),
        (lambda x, m: unpack(m.named_parameters()), ValueError, ".items()"),
        (lambda x, m: unpack(m.named_modules()), ValueError, ".items()"),
        (lambda x, m: nn.init.xavier_uniform_, AttributeError, "use xavier_uniform"),
    ],
)
def test_a_habit_from_pytorch_is_answered_with_graphcs_spelling(habit, error, spelling):
    with pytest.raises(error) as caught:
        habit(T.ftensor3(), nn.Sequential(nn.Linear(2, 2)))
    assert spelling in str(caught.value)


def test_those_answers_leave_alone_what_works():
    x, model = T.constant(np.arange(6).reshape(1, 2, 3)), nn.Sequential({"to": nn.Linear(2, 2)})
    assert x.transpose(2, 1).eval().shape == (3, 2) and x.reshape(6, 1).eval().shape == (6,)
    assert not hasattr(x, "view") and not callable(x) and pickle.loads(pickle.dumps(x.size * 2)).eval() == 12
    x.view = "mine"
    assert x.view == "mine" and isinstance(model.to, nn.Linear)
    names = model.named_parameters()
    assert [list(name) for name in names] == [list("to.weight"), list("to.bias")]
    assert type(copy := pickle.loads(pickle.dumps(names))) is dict and {*map(type, copy)} == {str}
