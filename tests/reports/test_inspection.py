"""debugprint and plans, and that generated source is fit for every target."""

import io
import re
import subprocess

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from examples.own_op_and_rule import smooth
from graphc.backends import devices
from graphc.backends.cpu import device as cpu_device
from graphc.backends.cuda.generator import CudaGenerator
from graphc.ops.elemwise import SCALAR_OPS
from graphc.tensor.signal.pool import pool_2d
from graphc.toolchain.c_compiler import find_compiler
from graphc.toolchain.cuda_compiler import OPTIONS, find_nvcc
from graphc.toolchain.host import Host
from tests.models import reader, reader_batch
from tests.support import assert_matches, run_python


def test_a_variable_prints_with_symbolic_shapes():
    x, w = T.ftensor4("x"), graphc.shared(np.ones((8, 3, 3, 3), "float32"), "w")
    h = pool_2d(T.nnet.conv2d(x, w, border_mode="half"), (2, 1), True)
    assert graphc.debugprint(h + h, file="str").splitlines() == [
        "input x: float32(x[0], x[1], x[2], x[3])",
        "shared w: float32(8, 3, 3, 3)",
        "t1 = Conv2d{padding=half}(x, w): float32(x[0], 8, x[2], x[3])",
        "t2 = MaxPool{2x1}(t1): float32(x[0], 8, floor(x[2]/2), x[3])",
        "out0 = add(t2, t2): float32(x[0], 8, floor(x[2]/2), x[3])",
    ]


def test_a_function_prints_its_rewritten_graph_and_then_its_latest_plan(device, capsys):
    x = T.dmatrix("x")
    f = graphc.function([x], T.log(T.nnet.softmax(x * 1)), device=device)
    graphc.debugprint(f)
    assert capsys.readouterr().out.splitlines()[1:] == ["out0 = LogSoftmax{axis=1}(x): float64(x[0], x[1])"]
    f(np.ones((2, 3)))
    graphc.debugprint(f, file=(stream := io.StringIO()))
    assert stream.getvalue().startswith(f"Plan for {f.device}: 1 step")
    assert re.search(r"LogSoftmax.*test_inspection.py:\d+]\n +x -> out0 float64\(2, 3\)", stream.getvalue())


def test_a_gpu_plan_needs_no_gpu_driver_compiler_or_pycuda(tmp_path):
    script = """
import sys
sys.modules["pycuda"] = None
from tests.models import reader
plan = reader("cuda")[0].plan((3, 2, 6, 12), (3, 2), target="sm_90")
print(plan, plan.source)
"""
    printed = run_python("-c", script, flags=f"cache_dir={tmp_path}", environment={"PATH": ""}).stdout
    assert "Plan for sm_90" in printed and "__global__" in printed and "__shared__" in printed
    assert not list(tmp_path.iterdir())


def test_plan_says_when_it_needs_a_value():
    x, n = T.dvector("x"), T.lscalar("n")
    f = graphc.function([x, n], x[:n])
    assert "float64(2)" in str(f.plan((5,), 2, target="cpu"))
    with pytest.raises(graphc.GraphError, match="depends on the value of `n`"):
        f.plan((5,), ())
    with pytest.raises(TypeError, match=r"argument 0 \(`x`\).*expected 1 dimensions"):
        f.plan((5, 5), 2)
    with pytest.raises(ValueError, match="target must be"):
        f.plan((5,), 2, target="gpu")


def every_kind_of_kernel(dtype):
    """A function with every template and every scalar function, and shapes for it."""
    x, w, labels = T.tensor4("x", dtype), T.tensor4("w", dtype), T.imatrix("labels")
    maps = pool_2d(T.nnet.conv2d(x, w, border_mode="half", subsample=(2, 1)), (5, 5), True, (1, 1), (2, 2))
    logits = maps.sum(2).dimshuffle(2, 0, 1)
    cost = T.nnet.ctc_loss(logits, labels).sum() + T.nnet.softmax(x.flatten(2))[labels].var()
    outputs = [
        smooth(x[0, 0]),
        T.nnet.conv2d(x, w).mean((0, 2, 3)),
        cost,
        *T.grad(cost, [x, w]),
        logits.argmax(2),
        logits.cumsum(1).argsort(),
        x.flatten().cumsum(),
        T.inc_subtensor(w.flatten()[T.cast(x, "int32").flatten()], x.flatten()),
        labels.dot(labels.T),
        (x > 0).any(0),
        labels.astype("int8").max(),
        graphc.scan(lambda row, h: T.tanh(h.dot(w[:3, 0, 0]) + row), x[:4, :, 0, :3], x[0, :, 0, :3])[0],
        T.nnet.softmax(x @ x.swapaxes(2, 3), axis=3) @ x,
        *((x.astype(half) * 3).astype("float32") for half in ("float16", "bfloat16")),
    ]
    for op in SCALAR_OPS.values():
        for source in (x, labels, labels.astype("uint8"), labels > 0):
            try:
                outputs.append(op(*[source, source[::-1], source[:, ::-1]][: op.arity]))
            except TypeError:
                continue  # not defined for that dtype
    return graphc.function([x, w, labels], outputs, device="numpy", precision="tf32"), [
        (40, 3, 16, 40),
        (20, 3, 3, 3),
        (40, 2),
    ]


@pytest.mark.sweep
@pytest.mark.needs_nvcc
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_every_kernel_compiles(architecture, tmp_path):
    templates = {path.name.split(".")[0] for path in CudaGenerator.templates.glob("*.cu.j2")} - {
        "entry",
        "module",
        "row_fold",
        "tallies",
        "vectors",
    }
    used = set()
    for dtype, batch in [("float32", 40), ("float64", 2**22)]:  # the second needs 64-bit indices
        f, shapes = every_kind_of_kernel(dtype)
        source = f.plan((batch, *shapes[0][1:]), shapes[1], (batch, 2), target=architecture).source
        used.update(re.findall(r"\) (\w+)_\d+\(", source))
        assert "tally0" in source
        assert ("typedef i64 idx" in source) == (batch > 40)
        (tmp_path / "module.cu").write_text(source)
        command = [find_nvcc(), "--cubin", f"-arch={architecture}", *OPTIONS, "module.cu"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert used == templates - ({"attention"} if architecture == "sm_75" else set())


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 16), (16, 32), (32, 16), (64, 32)])
def test_tiles_for_other_processors_give_the_same_results(rng, monkeypatch, vector_bytes, registers):
    monkeypatch.setattr(cpu_device, "host", lambda: Host("other", vector_bytes, registers))
    monkeypatch.setattr(devices, "_choose", devices._choose.__wrapped__)
    batch = reader_batch(rng, 4, 40)
    for got, expected in zip(reader("cpu")[0](*batch), reader("numpy")[0](*batch), strict=True):
        assert_matches(got, expected)


def test_c_source_stands_alone(tmp_path):
    f, shapes = every_kind_of_kernel("float32")
    (tmp_path / "module.c").write_text(f.plan(*shapes, target="cpu").source)
    command = [*find_compiler(), "-fsyntax-only", "-Werror=implicit-function-declaration", "module.c"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0
