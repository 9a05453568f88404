"""The benchmark's harness. Nothing here depends on a time."""

import json
import os
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks import cuda_call, fresh, gpt, reader, report, with_graphc, with_torch
from benchmarks.agreement import TOLERANCES, disagreements, evidence, sketch
from benchmarks.measure import CONTENDERS, first_step, measure
from benchmarks.rows import CPU_BATCHES, GPU_BATCHES, ROWS, Row, Work, fed
from graphc import nn
from tests import gpusim
from tests.hardware.runs import FIRST_ROWS
from tests.support import ROOT, run_python


@pytest.fixture
def by_pytorch():
    """The evidence of a GPU's contender, from the same code on the CPU. Its global settings are undone."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    settings = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32

    def run(row, name="torch", precision="float32"):
        make = partial(with_torch.Contender, precision=precision, **CONTENDERS["cuda"][name][2])
        return first_step(make, ROWS[row].work(2), precision)[2]

    yield run
    cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = settings


@pytest.mark.sweep
def test_a_row_runs_and_agrees_with_pytorch(tmp_path):
    saved, options = tmp_path / "results.json", ["--only", "graphc,torch", "--batch", 2, "--seconds", 0]
    table = run_python("-m", "benchmarks", "logistic", *options, "--json", saved, cwd=ROOT).stdout
    assert "| yes |" in table and "others: " in table
    row = json.loads(saved.read_text())["rows"]["logistic"]
    assert row["by"]["graphc"]["flops"] == 2 * (2 * 2 * 20 * 3)  # the product, and the weights' gradient
    row["by"]["torch"]["evidence"]["change of weight"][0][0] += 1
    assert "against torch, change of weight is off" in report.faults(row)[0]


def test_a_slow_contender_is_stopped():
    assert measure("logistic", "graphc", 1, seconds=60, limit=0.1) == {"failure": "over 0.1 s"}


@pytest.mark.cuda
def test_a_row_runs_on_the_gpu_and_the_simulator_gives_no_figure(tmp_path, by_pytorch):
    saved, options = (
        tmp_path / "results.json",
        ["--precision=tf32", "--only=graphc", "--batch=2", "--seconds=0", "--steps"],
    )
    command = ["-m", "benchmarks", "ctc-small", "--device=cuda", *options, "--json", saved]
    table = run_python(*command).stdout
    ours = json.loads(saved.read_text())["precisions"]["tf32"]["ctc-small"]["by"]["graphc"]
    assert not disagreements(ours["evidence"], by_pytorch("ctc-small"))
    ((number, title, _, seconds),) = (step for step in ours.pop("steps") if "ctc" in step[1].lower())
    assert f"| {number} | " in table and f" | {title} | " in table
    if gpusim.real_gpu_present():
        assert ours.keys() == {"evidence", "seconds", "bytes", "compile_seconds"} and seconds > 0
    else:
        assert ours.keys() == {"evidence"} and seconds is None
        assert table.startswith("Simulated GPU") and "| 2 | not timed |" + "  |" * 10 + "\n" in table


@pytest.mark.sweep
@pytest.mark.simulated
def test_a_method_that_the_tuner_drops_is_a_fault(monkeypatch):
    """The simulator has no clock, so it drops them all."""
    monkeypatch.setenv("GRAPHC_FLAGS", f"{os.environ['GRAPHC_FLAGS']},tune=on,tune_seconds=0.01")
    ours = measure("mlp", "graphc", 4, seconds=0, limit=300, device="cuda")
    faults = report.faults({"batch": 4, "by": {"graphc": ours}})
    assert faults and all(fault.startswith("graphc's tuner drops") for fault in faults)


def test_pytorch_keeps_to_the_precision(by_pytorch):
    found = {}
    for precision in ("tf32", "bfloat16", "mixed_bfloat16", "mixed_float16", "float32"):
        found[precision] = by_pytorch("lenet-train", "torch-last", precision)
        assert (
            torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == (precision == "tf32")
        )
    assert found["mixed_bfloat16"] == found["bfloat16"]
    assert found["mixed_float16"] not in (found["tf32"], found["bfloat16"])
    assert disagreements(found["bfloat16"], found["float32"])  # the tolerances are the second's
    for precision in ("bfloat16", "mixed_float16"):
        assert not disagreements(found["float32"], found[precision])


def _tiny(batch, rng):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 3))
    return Work(model, "sgd", (rng.standard_normal((batch, 2, 2, 3), "float32"),), np.arange(batch) % 3)


@pytest.mark.cuda
def test_a_fed_row_gives_each_step_the_next_batch_from_the_host(by_pytorch):
    row = fed(Row("Tiny", "others", 5, _tiny))
    ours = with_graphc.Contender(row.work(), "cuda")
    theirs = with_torch.Contender(row.work(), channels_last=True)
    plain = with_graphc.Contender(work := row.work(), "numpy").function
    expected = [plain(*batch)[0] for batch in 2 * work.feed]
    assert len({images.tobytes() for images, _ in work.feed}) == len(work.feed) > 2
    for contender in (ours, theirs):
        np.testing.assert_allclose([contender.fetch(contender.step()[0]) for _ in expected], expected, 1e-5)


def test_the_first_run_has_a_fed_row_and_the_cpu_has_none():
    assert FIRST_ROWS.keys() <= GPU_BATCHES.keys() and set(FIRST_ROWS.values()) <= TOLERANCES.keys()
    assert any(ROWS[name].is_fed for name in FIRST_ROWS)
    assert not any(ROWS[name].is_fed for name in CPU_BATCHES)


def test_labels_packed_for_cudnn_give_the_same_step(by_pytorch):
    assert not disagreements(by_pytorch("demo", "torch-ctc"), by_pytorch("demo"))


@pytest.mark.parametrize("error", [0.01, np.nan])
def test_one_wrong_weight_among_many_is_seen(rng, error):
    old = rng.normal(size=(300, 70)).astype("float32")
    new = old + rng.normal(0, 1e-4, old.shape).astype("float32")
    wrong = new.copy()
    wrong[-1, -1] += error
    right, rounded, spoilt = (
        evidence([np.float32(1)], {"w": sketch(old)}, {"w": sketch(w)})
        for w in (new, np.nextafter(new, np.float32(9)), wrong)
    )
    assert not disagreements(rounded, right)
    assert [text.partition(" is ")[0] for text in disagreements(spoilt, right)] == ["change of w"]


def test_the_reader_agrees_with_pytorch_at_every_width():
    sizes = [(3, (4, 2)), (4, (4, 2))], 4 * 2, 5, 7
    results = {name: reader.measure(name, 1, batch=2, sizes=sizes) for name in reader.CONTENDERS}
    theirs = results["torch"]
    for name, result in results.items():
        assert not reader.faults(result, theirs), name
    assert reader.faults(theirs | {"losses": [*theirs["losses"][:-1], np.nan]}, theirs)


def test_no_width_of_the_reader_repeats():
    shapes = [(images.shape[3], labels.shape[1]) for images, labels in reader.batches(160, 2, 7)]
    widths, lengths = map(set, zip(*shapes, strict=True))
    assert len(widths) == 160 and len(lengths) > 5 and shapes != sorted(shapes)


def test_the_gpt_agrees_with_pytorch_as_its_cache_grows():
    sizes = {"layers": 2, "width": 12, "heads": 3, "vocabulary": 11, "context": 8}
    ours, theirs = (gpt.measure(name, 2, sizes) for name in ("graphc", "torch"))
    assert not gpt.faults(ours, theirs)
    ours["logits"][-1, 0] += 0.01
    assert "token 6" in gpt.faults(ours, theirs)[0]


def test_the_graphc_on_pythonpath_is_measured_by_these_benchmarks(tmp_path, monkeypatch):
    for package in ("graphc", "benchmarks"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert fresh.call("benchmarks.fresh.graphc_folder") == str(tmp_path / "graphc")


_ON_THE_STUB = """
from benchmarks import cuda_call
from graphc import nn
print(*cuda_call.measure(3, nn.Sequential(nn.GlobalAvgPool(), nn.Linear(3, 2)))[1][:2])
"""


@pytest.mark.simulated
def test_a_repeated_call_on_the_stub_driver_is_one_graph_launch(tmp_path):
    with fresh.python(variables=cuda_call.stub_environment(tmp_path)) as run:
        assert run("-c", _ON_THE_STUB).split() == ["0.0", "1.0"]
