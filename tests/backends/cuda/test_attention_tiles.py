"""Attention on the tensor cores, against float64 on factors that are rounded as the precision says."""

import re

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests import gpusim
from tests.backends.cuda.test_gpu_quality import machine_code
from tests.gpu_support import in_effect, methods, need, rounded, variables
from tests.plan.test_attention import FORMS, arguments, attend, causal, softmax
from tests.torch_oracle import torch

PRECISIONS = ["tf32", "bfloat16", "mixed_float16"]


def compiled(form, values, precision, wanted=slice(3), **options):
    inputs, g = variables(values), T.ftensor4()
    slopes = graphc.grad(None, inputs[wanted], known_grads={(y := attend(T, form, *inputs)): g})
    options = {"device": "cuda", "precision": precision, "on_unused_input": "ignore"} | options
    return graphc.function([*inputs, g], [y, *slopes], **options)


def check(f, form, values, rng, wanted=slice(3)):
    """What is left is the rounding of the weights and of the scores' slopes, which are factors too."""
    g = rng.normal(size=(*values[0].shape[:-1], values[2].shape[-1])).astype("float32")
    *factors, g = (rounded(x, f.precision) for x in (*values[:3], g))
    tensors = [torch.tensor(x, requires_grad=True) for x in factors]
    y = attend(torch, form, *tensors, *map(torch.tensor, values[3:]))
    expected = [x.detach().numpy() for x in (y, *torch.autograd.grad(y, tensors[wanted], torch.tensor(g)))]
    step = 2**-8 if f.precision == "bfloat16" else 2**-11
    for number, (got, exact) in enumerate(zip(f(*values, g.astype("float32")), expected, strict=True)):
        assert np.abs(got - exact).max() <= 2 * step * np.abs(exact).max(), number
    assert methods(f.latest_plan()) == [f"{in_effect(f.precision)} tiles of scores"] * 2


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("width", "mixed"), [(33, 64), (5, 32), (128, 65)])
def test_below_at_and_past_the_tiles_edges(rng, precision, width, mixed):
    need(precision)
    values = arguments(rng, "float32", 20, 20, width, mixed, 1, 1)
    if (
        width == 128
        and precision == "tf32"
        and graphc.backends.devices.choose("cuda").device.gpu.shared_bytes < 2**17
    ):
        pytest.skip("this card has too little shared memory, and takes blocks of queries")
    f = compiled("causal", values, precision)
    for queries, keys in ((63, 31), (64, 64), (65, 129), (130, 33)):
        values = arguments(rng, "float32", queries, keys, width, mixed, 1, 1)
        check(f, "causal", [values[0] / np.float32(width**0.5), *values[1:]], rng)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "form",
    [form if n in (4, 6) else pytest.param(form, marks=pytest.mark.sweep) for n, form in enumerate(FORMS)],
)
def test_each_form(rng, form):
    need("tf32")
    values = arguments(rng, "float32", 70, 105, heads=2, groups=2)
    check(compiled(form, values, "tf32"), form, values, rng)


@pytest.mark.cuda
@pytest.mark.parametrize("which", [0, 1, 2])
def test_one_gradient_alone(rng, which):
    need("tf32")
    values, wanted = arguments(rng, "float32", 20, 40, heads=1, groups=1), slice(which, which + 1)
    check(compiled("scaled", values, "tf32", wanted), "scaled", values, rng, wanted)


@pytest.mark.cuda
def test_nan_is_kept_where_it_counts_and_nowhere_else(rng):
    need("tf32")
    q, k, v, bias, _ = inputs = variables(values := arguments(rng, "float32", 70, 90, heads=1, groups=1))
    chances = softmax(T, T.where(bias > 0, q @ k.swapaxes(-1, -2), np.float32(-np.inf)))
    outputs = [
        chances @ v,
        T.where(bias > 0, softmax(T, T.where(bias > 0, -q @ k.swapaxes(-1, -2), np.float32(-np.inf))), 0) @ v,
    ]
    outputs += graphc.grad(T.sin(outputs[1][1]).sum(), [q, k, v])
    values[3][[0, 69]], values[0][0, 0, 5, 0] = -1, np.nan
    f, oracle = (
        graphc.function(inputs, outputs, on_unused_input="ignore", device=d, precision="tf32")
        for d in ("cuda", "numpy")
    )
    for got, expected in zip(f(*values), oracle(*values), strict=True):
        np.testing.assert_allclose(got, expected, atol=0.03)
    assert methods(f.latest_plan()).count("tf32 tiles of scores") == 3


@pytest.mark.simulated
def test_no_score_is_stored_and_masked_tiles_are_skipped(rng):
    q, k, v = inputs = variables(values := arguments(rng, "float32", 256, 256, 32, 32, 1, 1)[:3])
    products = []
    for mask in (lambda s: s, lambda s: causal(T, s)):
        f = graphc.function(
            inputs, softmax(T, mask(q @ k.swapaxes(-1, -2))) @ v, device="cuda", precision="tf32"
        )
        with gpusim.profile() as kernels:
            f(*values)
        (kernel,) = kernels.values()
        assert kernel.bytes_written == values[0].nbytes
        products.append(kernel.mma)
    assert products[1] == products[0] * 10 / 16


@pytest.mark.needs_nvcc
@pytest.mark.parametrize("precision", ["tf32", "mixed_bfloat16"])
@pytest.mark.parametrize("width", [64, pytest.param(128, marks=pytest.mark.sweep)])
def test_the_machine_code_has_no_spills(rng, tmp_path, precision, width):
    values = arguments(rng, "float32", 1000, 1000, width, width)
    plan = compiled("causal", values, precision, device="cpu").plan(*values, values[0], target="sm_90")
    kernels = [
        own for name, own in machine_code(plan.source, "sm_90", tmp_path).items() if "attention" in name
    ]
    assert [(spills, bool(re.search("HMMA", code))) for spills, code in kernels] == [(0, True)] * 3
