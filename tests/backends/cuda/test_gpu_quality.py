"""What can be known of the kernels' speed without a GPU: their machine code, and the simulator's counts."""

import importlib.util
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.backends.cuda.tiles import WARPGROUP_TILES, tiles
from graphc.toolchain.cuda_compiler import OPTIONS, find_nvcc
from tests import gpusim
from tests.gpu_support import PRECISIONS, force, in_effect, need, normal
from tests.optional import require


def training_step(channels, precision, device="numpy", norm=False):
    """Three layers as they are in a network: fused, channels-last between them, and with their updates."""
    net = nn.Sequential(
        nn.Conv2d(3, channels, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(channels, channels, 3, padding=1),
        *[nn.BatchNorm2d(channels)] * norm,
        nn.ReLU(),
        nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1),
        nn.ReLU(),
    )
    x = T.ftensor4("x")
    loss = T.sqr(net(x)).mean()
    updates = graphc.optim.SGD(net.parameters(), 0.1, momentum=0.9).updates(loss)
    return graphc.function([x], loss, updates=updates, device=device, precision=precision)


def machine_code(source, architecture, folder):
    """For each kernel, its bytes of spills and its disassembly."""
    require("triton")
    (folder / "module.cu").write_text(source)
    options = [option for option in OPTIONS if option != "-w"]
    command = [find_nvcc(), "--cubin", f"-arch={architecture}", "-Xptxas=-v", *options, "module.cu"]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"wgmma.* serialized|warpgroup\.\w+ is injected", log)
    found = re.findall(r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    triton = Path(importlib.util.find_spec("triton").origin).parent  # its wheel has NVIDIA's disassembler
    command = [triton / "backends/nvidia/bin/nvdisasm", "--print-code", "module.cubin"]
    text = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    code = dict(zip(*[iter(re.split(r"^\.text\.(\w+):$", text, flags=re.M)[1:])] * 2, strict=True))
    return {name: (int(stack) + int(spills), code[name]) for name, stack, spills in found if name in code}


def assert_core_as_meant(kernels, precision, count):
    cores = {name: kernel for name, kernel in kernels.items() if "LDGSTS" in kernel[1]}
    assert len(cores) >= count
    arithmetic = {"float32": "FFMA", "tf32": r"HMMA\.1688\.F32\.TF32", "bfloat16": r"HMMA\.16816\.F32\.BF16"}
    arithmetic["mixed_float16"] = r"HMMA\.16816\.F32 "
    for name, (spills, code) in cores.items():
        copies = re.findall(r"LDGSTS\S*", code)
        assert spills == 0 and copies and all(".128" in copy for copy in copies), name
        assert re.search(arithmetic[precision], code) and ("HMMA" in code) == (precision != "float32"), name


@pytest.mark.needs_nvcc
@pytest.mark.parametrize(
    ("precision", "architecture", "number"),
    [
        pytest.param(
            p,
            a,
            n,
            marks=()
            if (p, a, n) in (("float32", "sm_80", 0), ("bfloat16", "sm_90", 0))
            else pytest.mark.sweep,
        )
        for p in PRECISIONS
        for a in ("sm_80", "sm_90")
        for n in range(len(tiles(p)))
    ],
)
def test_the_core_has_wide_copies_its_own_arithmetic_and_no_spills(
    monkeypatch, tmp_path, precision, architecture, number
):
    force(monkeypatch, tiles(precision)[number])
    source = training_step(128, precision).plan((32, 3, 56, 56), target=architecture).source
    kernels = machine_code(source, architecture, tmp_path)
    assert_core_as_meant(kernels, precision, 8)
    assert any(re.search(r"STG\.E\.128", code) for name, (_, code) in kernels.items() if "tiled" in name)


@pytest.mark.needs_nvcc
@pytest.mark.parametrize(
    ("precision", "number"),
    [
        pytest.param(p, n, marks=() if (p, n) == ("mixed_bfloat16", 1) else pytest.mark.sweep)
        for p in ("tf32", "mixed_bfloat16", "mixed_float16")
        for n in range(len(WARPGROUP_TILES))
    ],
)
def test_wgmma_is_hgmma_with_no_spills_and_is_not_serialised(monkeypatch, tmp_path, precision, number):
    force(monkeypatch, tile := WARPGROUP_TILES[number])
    plan = training_step(128, precision, norm=True).plan((32, 3, 56, 56), target="sm_90a")
    kernels = machine_code(plan.source, "sm_90a", tmp_path)
    shape = {"tf32": r"8\.F32\.TF32", "mixed_bfloat16": r"16\.F32\.BF16", "mixed_float16": r"16\.F32 "}[
        precision
    ]
    cores = [code for _, code in kernels.values() if re.search(rf"HGMMA\.64x{tile.columns}x{shape}", code)]
    assert len(cores) == (5 if precision == "tf32" else 8)  # which leaves the weights' gradients to mma.sync
    assert not any("HMMA" in code for code in cores)
    assert {name for name, (spills, _) in kernels.items() if spills} == set()


@pytest.mark.needs_nvcc
def test_a_kernel_just_past_a_step_in_occupancy_does_not_spill(tmp_path):
    x, w = T.ftensor4s("x", "w")
    y = T.nnet.conv2d(x.dimshuffle(0, 3, 1, 2), w, subsample=(2, 2)).dimshuffle(0, 2, 3, 1)
    plan = graphc.function([x, w], y).plan((48, 28, 28, 128), (256, 128, 1, 1), target="sm_90")
    assert_core_as_meant(machine_code(plan.source, "sm_90", tmp_path), "float32", 1)


@pytest.mark.needs_nvcc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_ctc_the_plain_product_and_maps(tmp_path, architecture):
    logits, labels, a, d = T.ftensor3("logits"), T.imatrix("labels"), T.fmatrix("a"), T.dmatrix("d")
    cost = T.nnet.ctc_loss(logits, labels).sum()
    f = graphc.function([logits, labels, a, d], [cost, T.grad(cost, logits), T.tanh(a) + a[0], d.dot(d)])
    plan = f.plan((150, 32, 28), (32, 40), (512, 512), (512, 512), target=architecture)
    kernels = machine_code(plan.source, architecture, tmp_path)
    assert all(spills == 0 for spills, _ in kernels.values())
    (lattice,) = (code for name, (_, code) in kernels.items() if name.startswith("ctc_lattice"))
    assert "LDS.64" in lattice and "STS.64" in lattice
    (step,) = (step for step in plan.steps if "tanh" in step.ops)
    accesses = re.findall(r"(?:LDG|STG)\S*", kernels[re.search(r"map_\d+", step.source)[0]][1])
    assert len(accesses) == 3 and all(".128" in access for access in accesses)


@pytest.mark.simulated
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_training_step_uses_the_bytes_that_it_fetches_and_has_no_bank_conflicts(rng, precision):
    f, (x,) = training_step(64, precision, "cuda"), normal(rng, (2, 3, 16, 16))
    with gpusim.profile() as kernels:
        assert np.isfinite(f(x))
    cores = {name: k for name, k in kernels.items() if k.main_loop.shared_requests}
    assert len(cores) >= 8
    for name, k in cores.items():
        assert k.main_loop.bank_conflicts == 0, name
        assert (k.mma > 0) == (in_effect(precision) != "float32"), name
        assert k.load_bytes_used >= 0.9 * k.load_bytes_fetched, name
    assert sum(k.load_bytes_used for k in kernels.values()) >= 0.9 * sum(
        k.load_bytes_fetched for k in kernels.values()
    )


@pytest.mark.sweep
@pytest.mark.simulated
@pytest.mark.parametrize(("precision", "tile"), [(p, tile) for p in PRECISIONS for tile in tiles(p)], ids=str)
def test_no_tile_has_bank_conflicts_in_any_orientation(rng, monkeypatch, precision, tile):
    need(precision)
    force(monkeypatch, tile)
    a, b = T.fmatrix("a"), T.fmatrix("b")
    f = graphc.function(
        [a, b], [x.dot(y) for x in (a, a.T) for y in (b, b.T)], device="cuda", precision=precision
    )
    with gpusim.profile() as kernels:
        f(*normal(rng, (256, 256), (256, 256)))
    cores = [k for name, k in kernels.items() if name.startswith("tiled")]
    assert [(k.main_loop.bank_conflicts, k.load_bytes_used / k.load_bytes_fetched) for k in cores] == [
        (0, 1)
    ] * 4
