"""Models from both of PyTorch's exporters, and published ones."""

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

import graphc
from benchmarks import onnx_models
from tests.optional import downloaded

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters have many
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = (
            torch.nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
            torch.nn.GroupNorm(2, 8),
        )
        self.qkv = torch.nn.Linear(8, 24)
        self.register_buffer("mean", torch.randn(3, 1, 1))

    def forward(self, x):
        y = torch.nn.functional.interpolate(
            self.norm(self.conv(x - self.mean)), scale_factor=2, mode="bilinear"
        )
        q, k, v = self.qkv(torch.nn.functional.max_pool2d(y, 3, 2).flatten(2).transpose(1, 2))[:, None].chunk(
            3, -1
        )
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).log_softmax(-1)


def speech():
    sizes = {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    return onnx_models.only_logits(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SMALL, **sizes)))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    ("build", "shapes", "axes"),
    [(Mixed, [(2, 3, 6, 8), (3, 3, 5, 4)], [0, 2, 3]), (speech, [(2, 2000), (1, 3100)], [0, 1])],
)
def test_values_and_gradients_are_pytorchs(tmp_path, build, shapes, axes, dynamo):
    torch.manual_seed(0)
    theirs = build().eval()
    for parameter in theirs.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    onnx_models.export(theirs, torch.randn(shapes[0]), axes, tmp_path / "model.onnx", dynamo)
    ours = graphc.onnx.load(tmp_path / "model.onnx")
    (x,), twins = ours.inputs(), dict(theirs.named_parameters())
    shared = {name: p for name, p in ours.named_parameters().items() if name in twins}
    assert len(shared) >= len(twins) // 3  # the exporters rename those that they transpose
    assert not (dynamo and "mean" in ours.named_parameters())
    y = ours(x)
    f = graphc.function(
        [x], [y, *graphc.grad(graphc.tensor.sin(y).mean(), list(shared.values()))], device="cpu"
    )
    for shape in shapes:
        expected = theirs(value := torch.randn(shape))
        slopes = torch.autograd.grad(expected.sin().mean(), [twins[name] for name in shared])
        for a, b in zip(f(value.numpy()), [expected, *slopes], strict=True):
            assert_allclose(a, b.detach(), 1e-3, 1e-4)
    assert {"Attention", "AttentionGrad"} <= {op for step in f.latest_plan().walk() for op in step.ops}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.sweep] * (name != "MiniLM")) for name in onnx_models.MODELS],
)
def test_a_published_model_matches_onnx_runtime_in_fused_native_steps(name, tmp_path):
    downloaded(onnx_models.MODELS[name].hub, "config.json")
    path = onnx_models.file_of(name, tmp_path)
    ours, theirs = (onnx_models.measure(runtime, name, path, 1) for runtime in ("graphc", "onnxruntime"))
    assert not onnx_models.faults(name, ours, theirs)
    assert np.ptp(ours["result"]) > 1
