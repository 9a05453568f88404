"""The text views, the exports, and f.maker.fgraph."""

import xml.etree.ElementTree as ElementTree

import networkx
import numpy as np
import pytest
import sympy

import graphc
import graphc.tensor as T
from graphc.inspect import explain, pydotprint, rewrites, to_dot, to_latex, to_networkx, to_sympy
from graphc.ops.elemwise import SCALAR_OPS
from tests.models import reader
from tests.support import line_of

HOSTILE = [
    '"]; a -> b [label="x',
    "<b>bold</b> &amp; \\N",
    "*/ #error x\n//\\",
    "</script><img src=x onerror=alert(1)>",
]


def test_debugprint_takes_theanos_arguments():
    x = T.dvector("x")
    h = T.tanh(-x)
    h.name = "h"
    y = T.exp(h) * h
    assert graphc.debugprint(y, 1, True, "str", ids="id").splitlines() == [
        "... t1: float64(x[0])",
        "... h: float64(x[0])",
        "out0 = mul(t1, h): float64(x[0])",
    ]
    named = graphc.debugprint(y.owner, stop_on_name=True, file="str")
    assert "exp(h)" in named and "tanh" not in named and graphc.debugprint(y, file="str").count("tanh") == 1
    with pytest.raises(TypeError, match="debugprint needs variables or a function, got 3"):
        graphc.debugprint([y, 3])


def test_the_log_says_which_rule_fired_where():
    def build():
        x = T.dmatrix("x")
        y = T.log(T.nnet.softmax(x)) + T.nnet.softmax(x)
        return graphc.function([x], graphc.scan(lambda row: (row + row) ** 2, y)[0])

    log = rewrites(build(), file="str")
    assert "\n  log_of_softmax: log(Softmax{axis=1}(x)) -> LogSoftmax{axis=1}(x)    [" in log
    assert f"(x)    [tests/reports/{line_of(build, 'T.log')}]\n" in log
    assert log.startswith("merge (") and "in the body of Scan" in log
    assert "      small_power: pow(_a, 2) -> sqr(_a)" in log
    x = T.dvector()
    assert rewrites(graphc.function([x], -x), file="str") == "Nothing was rewritten.\n"


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x: x.dot(x).dot(x), "step 1, which makes t1: each needs kernels of its own"),
        (lambda x: T.exp(x).dot(x), "each element is read many times"),
        (lambda x: T.tanh(x.dot(x)).sum(), "costs less in the store of the product"),
        (lambda x: x - x.sum(0), "needs other elements than the one just computed"),
        (lambda x: [(y := T.exp(x)).sum(0), y.max(1)], "several readers"),
        (lambda x: [y := T.exp(x), y.sum()], "stored anyway"),
        (lambda x: -graphc.scan(lambda row: row * 2, x)[0], "take no further work"),
        (lambda x: x.dot(x) + x.T.dot(x), "fused with another of its inputs"),
        (lambda x: T.nlinalg.det(x), "graphc has no kernel for it"),
        (lambda x: graphc.printing.Print()(x), "Python does the printing"),
        (
            lambda x: graphc.scan(lambda t: x[:t].sum(), T.arange(3))[0],
            "in its body, Slice [tests/reports/test_views.py:",
        ),
    ],
)
def test_explain_says_why(build, reason):
    x = T.dmatrix("x")
    f = graphc.function([x], build(x))
    assert reason in explain(f, [(3, 3)], "cpu", "str") and reason not in str(f.plan((3, 3), target="cpu"))


def test_every_edge_between_steps_has_its_reason():
    steps = reader("numpy")[0].plan((3, 2, 6, 12), (3, 2), target="cpu").steps
    made = {text.split(" float")[0].split(" int")[0] for step in steps for text in step.writes}
    assert [len(step.reasons) for step in steps] == [len(made.intersection(step.reads)) for step in steps]
    assert sum(len(step.reasons) for step in steps) > 5


def test_the_fgraph_has_a_node_for_each_step_and_theanos_classes(native):
    x, w = T.fmatrix("x"), graphc.shared(np.ones((2, 2), "float32"), "w")
    graph = graphc.function([x], T.exp(x * 2).dot(w) + 1, device=native).maker.fgraph
    first, second = graph.toposort()
    prefix = "Gpu" * (native != "cpu")
    assert [type(node.op).__name__ for node in (first, second)] == [f"{prefix}Elemwise", f"{prefix}Gemm"]
    assert (
        isinstance(first.op, T.Elemwise) == (native == "cpu")
        and str(first.op) == f"{prefix}Elemwise{{mul + exp}}"
    )
    assert graph.inputs == [x, w] and x in first.inputs and first.outputs[0] in second.inputs
    assert graph.outputs == list(second.outputs) and graph.apply_nodes == {first, second}
    assert f"{prefix}Gemm{{MatMul + add}}(t1, w" in graphc.debugprint(graph, file="str")


def test_networkx_gets_a_graph_with_the_same_paths():
    x, w = T.fmatrix("x"), graphc.shared(np.ones((4, 2), "float32"), "w")
    y = T.tanh(x.dot(w)).sum()
    written, run = to_networkx(y), to_networkx(graphc.function([x], y, device="cpu"))
    assert [written.nodes[n]["label"] for n in networkx.dag_longest_path(written)][1:3] == ["MatMul", "tanh"]
    assert [kind for _, kind in run.nodes(data="kind")] == ["input", "shared", "step", "step"]
    assert run.nodes[2]["ops"] == "MatMul tanh" and run.edges[2, 3, 0]["type"] == "float32(x[0], 2)"
    assert "".join(networkx.generate_graphml(run)).count("<edge ") == 3


def with_hostile_names(device):
    inputs = [T.dvector(name) for name in HOSTILE]
    return graphc.function(inputs, T.exp(sum(inputs[1:], inputs[0])), device=device, name=HOSTILE[2])


def test_names_never_reach_generated_source(native):
    f = with_hostile_names(native)
    assert f(*[[0.0]] * 4) == 1
    assert not any(word in f.latest_plan().source for word in ("label", "bold", "#error", "alert"))


def test_names_stay_text_in_pictures():
    f = with_hostile_names("cpu")
    picture = ElementTree.fromstring(pydotprint(f, format="svg", return_image=True))
    texts = {"".join(text.itertext()) for text in picture.findall(".//{*}text")}
    assert {name.replace("\n", "\\n") for name in HOSTILE} <= texts
    assert len(picture.findall(".//{*}g[@class='node']")) == 5


def test_pydotprint_writes_the_file_that_is_asked_for(tmp_path, capsys):
    y = T.exp(T.dvector("x"))
    graphc.printing.pydotprint(y, outfile=str(tmp_path / "a"), var_with_name_simple=True)
    pydotprint(y, tmp_path / "b.dot", print_output_file=False)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG") and (
        tmp_path / "b.dot"
    ).read_text() == to_dot(y)
    assert capsys.readouterr().out == f"The picture is in {tmp_path / 'a.png'}\n"
    with pytest.raises(graphc.GraphError, match="cannot draw this as 'doc'"):
        pydotprint(y, tmp_path / "c.doc")


def test_each_scalar_function_has_its_value_in_sympy():
    variables, opaque = T.dscalars("a", "b", "c"), set()
    for op in SCALAR_OPS.values():
        arguments = [x > 1 if op.name in ("and", "or", "xor", "invert") else x for x in variables[: op.arity]]
        if op.name in ("threefry", "count_quantile") or (formula := to_sympy(y := op(*arguments))).atoms(
            sympy.core.function.AppliedUndef
        ):
            opaque.add(op.name)
            continue
        f, compared = graphc.function(variables, y, on_unused_input="ignore"), 0
        for values in ([0.3, 0.7, 0.9], [2.5, 1.25, 2], [-1.5, 2, 3]):
            if np.isfinite(expected := f(*values)):
                got = formula.subs(
                    {sympy.Symbol(n, real=True): v for n, v in zip("abc", values, strict=True)}
                )
                assert float(bool(got) if expected.dtype == bool else got) == pytest.approx(
                    float(expected), 1e-9
                ), op
                compared += 1
        assert compared, op
    assert opaque == {"threefry", "count_quantile", "ordinal", "round_half_to_even", "isnan", "isinf"}


def test_a_gradient_is_sympys_derivative_and_latex_keeps_names_as_text():
    x, alpha, odd = T.dscalar("x"), T.fscalar("alpha"), T.dvector(r"50% \input{a}")
    y = T.nnet.sigmoid(x) * x**2 + T.log(x) * np.float32(0.5)
    assert sympy.simplify(to_sympy(graphc.grad(y, x)) - to_sympy(y).diff(sympy.Symbol("x", real=True))) == 0
    assert to_latex(T.sqrt(alpha) / (x + np.float32(0.1))) == r"\frac{\sqrt{\alpha}}{x + 0.1}"
    assert (
        to_latex(T.sqr(odd.max() * 2))
        == r"4 \text{Max\{axes=(0,)\}}\left(\text{50\% \textbackslash{}input\{a\}}\right)^{2}"
    )
    assert to_sympy(odd[:, None] - odd[None, :]) != 0 and to_sympy(odd - odd[None, :]) == 0
    with pytest.raises(TypeError, match="needs a symbolic variable"):
        to_sympy([x])
