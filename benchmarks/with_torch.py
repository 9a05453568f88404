"""A row in PyTorch, eager or compiled."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle

import torch
import torch._dynamo  # optimisers import it late, and it would then count as the step's memory
import torch.nn.functional as F

from benchmarks import networks
from benchmarks.rows import RATES
from benchmarks.translate import taken, translate
from graphc import nn

_AUTOCAST = {"bfloat16": torch.bfloat16, "mixed_bfloat16": torch.bfloat16, "mixed_float16": torch.float16}
_LOSS_SCALE = 2.0**10  # as graphc's starts; the default of 2^16 may skip the step that is compared


class _Formula(torch.nn.Module):
    """`function(*parts, *inputs)`, where the parts are modules or parameters."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, parts
        for number, part in enumerate(parts):
            setattr(self, f"part{number}", part)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def _attention(heads, causal, x):
    q, k, v = x.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


class _Feed:
    """A thread pins the batches, as a DataLoader's does, and the next one is copied on a side stream.

    On the CPU, which only tests use, streams do nothing and no memory is pinned.
    """

    def __init__(self, batches, device, layout):
        self._batches, self._device, self._layout = cycle(batches), device, layout
        self._streams = getattr(torch, device)
        self._side, self._pinner = self._streams.Stream(), ThreadPoolExecutor(1)
        self._pinned = [self._pinner.submit(self._pin) for _ in range(2)]
        self.upload_next()

    def _pin(self):
        tensors = map(torch.from_numpy, next(self._batches))
        return [x.pin_memory() if self._device == "cuda" else x for x in tensors]

    def upload_next(self):
        pinned = self._pinned.pop(0).result()
        self._pinned.append(self._pinner.submit(self._pin))
        with self._streams.stream(self._side):
            images, labels = (x.to(self._device, non_blocking=True) for x in pinned)
            self._uploaded = images.contiguous(memory_format=self._layout), labels

    def take(self):
        (stream := self._streams.current_stream()).wait_stream(self._side)
        for x in self._uploaded if self._device == "cuda" else ():
            x.record_stream(stream)
        return self._uploaded


class Contender:
    def __init__(
        self,
        work,
        device="cpu",
        precision="float32",
        channels_last=False,
        compile=False,
        cuda_graphs=False,
        cudnn_ctc=False,
    ):
        torch.backends.cudnn.benchmark = True
        # cuDNN's default is to use TF32, and cuBLAS's is not to.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        self._work, self._tensors, self._flipped = work, {}, set()
        self._device, self._cuda_graphs = device, cuda_graphs
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        # `to` is for batch norm's counter, which starts on the host, where no CUDA graph could update it.
        self.model = translate(work.model, self).to(device).train(work.step != "forward")
        self._parameters = list(self.model.parameters())
        self._feed = _Feed(work.feed, device, self._layout) if work.feed else None
        self._inputs = [] if work.feed else [self._tensor(x) for x in work.inputs]
        if work.labels is not None:
            self._labels = torch.tensor(work.labels, dtype=torch.int64, device=device)
            # PyTorch reads CTC's lengths on the host, and would have to wait for a GPU's.
            self._lengths = (work.labels >= 0).sum(1).tolist() if work.labels.ndim == 2 else None
            if cudnn_ctc:  # it calls cuDNN only for labels that are end to end, in int32
                self._labels = torch.tensor(work.labels[work.labels >= 0], dtype=torch.int32)
        self._optimiser, is_scaled = None, precision == "mixed_float16"
        if work.step == "adam" or (work.step == "sgd" and is_scaled):
            kind = torch.optim.Adam if work.step == "adam" else torch.optim.SGD
            # A fused one skips a step that overflowed without making the host wait.
            self._optimiser = kind(self._parameters, RATES[work.step], fused=True)
            self._scaler = torch.amp.GradScaler(device, _LOSS_SCALE, enabled=is_scaled)
        self._run = self.model if work.step == "forward" else self._loss
        if compile:
            torch._inductor.config.freezing = work.step == "forward"  # lets it pack and fold the weights
            self._run = torch.compile(self._run, mode="reduce-overhead" if cuda_graphs else None)
        if cuda_graphs and not work.feed:
            for tensor in (*self._inputs, self._labels):  # or each step would copy it into the graph's memory
                torch._dynamo.mark_static_address(tensor)
        if precision in _AUTOCAST:
            self._run = torch.autocast(device, _AUTOCAST[precision])(self._run)
        torch.set_grad_enabled(work.step != "forward")

    def step(self):
        if not self._feed:
            return self._step()
        *self._inputs, self._labels = self._feed.take()
        outputs = self._step()
        self._feed.upload_next()  # once the step is queued, so that a wait for the pinning overlaps it
        return outputs

    def _step(self):
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        y = self._run(*self._inputs)
        if self._work.step == "forward":
            return [y]
        if self._optimiser:
            self._scaler.scale(y).backward()
            self._scaler.step(self._optimiser)
            self._scaler.update()
            self._optimiser.zero_grad()
            return [y.detach()]
        gradients = torch.autograd.grad(y, self._parameters)
        if self._work.step == "gradient":
            return [y.detach(), *gradients]
        with torch.no_grad():  # what optim.SGD does, without the overhead that would swamp a small step
            torch._foreach_add_(self._parameters, gradients, alpha=-RATES["sgd"])
        return [y.detach()]

    def fetch(self, output):
        return output.numpy(force=True)

    def value(self, variable):
        tensor = self._tensors[variable].detach()
        return self.fetch(tensor.flip(2, 3) if variable in self._flipped else tensor)

    def _loss(self, *inputs):
        y, labels, lengths = self.model(*inputs), self._labels, self._lengths
        if lengths is None:
            return F.cross_entropy(y, labels)
        frames = [len(y)] * len(lengths)
        return F.ctc_loss(y.log_softmax(2), labels, frames, lengths, reduction="sum") / len(lengths)

    def chain(self, parts):
        return torch.nn.Sequential(*parts)

    def concatenated(self, parts):
        return _Formula(
            lambda parts, x: torch.cat([part(x) for part in parts], 1), torch.nn.ModuleList(parts)
        )

    def added(self, branch, shortcut):
        return _Formula(lambda branch, shortcut, x: branch(x).add_(shortcut(x)), branch, shortcut)

    def layer(self, m):
        match m:
            case nn.Conv2d(geometry=g):
                self._flipped |= {m.weight} if g.flip else set()
                sizes, padding = (m.in_channels, m.out_channels, m.kernel_size), [p for p, _ in g.padding]
                options = {"groups": g.groups, "bias": m.bias is not None}
                return self._like(m, torch.nn.Conv2d, *sizes, g.stride, padding, **options)
            case nn.Linear():
                return self._like(m, torch.nn.Linear, m.in_features, m.out_features)
            case nn.BatchNorm2d():
                return self._like(m, torch.nn.BatchNorm2d, m.num_features, m.eps, m.momentum)
            case nn.LayerNorm():
                return self._like(m, torch.nn.LayerNorm, m.normalized_shape, m.eps)
            case nn.GELU():
                return torch.nn.GELU(m.approximate)
            case nn.ReLU6():
                return torch.nn.ReLU6(inplace=True)
            case networks.Attention():
                return _Formula(partial(_attention, m.heads, m.causal))
            case networks.MeanToken():
                return _Formula(lambda x: x.mean(1))
            case nn.ReLU():
                return torch.nn.ReLU(inplace=True)
            case nn.MaxPool2d(windows=w):
                return torch.nn.MaxPool2d(w.size, w.stride, w.pad)
            case nn.AvgPool2d(windows=w):
                return torch.nn.AvgPool2d(w.size, w.stride, w.pad)
            case nn.GlobalAvgPool():
                return self.chain([torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()])
            case nn.Flatten():
                return torch.nn.Flatten(m.start_dim)
            case nn.Permute(dims=dims):
                return _Formula(lambda x: x.permute(dims))
            case networks.LastOutput(lstm=inner):
                lstm = self._like(inner, torch.nn.LSTM, inner.input_size, inner.hidden_size)
                return _Formula(lambda lstm, x: lstm(x)[0][-1], lstm)
            case networks.NormGelu():
                weight, bias = self._state(m.weight), self._state(m.bias)
                return _Formula(lambda w, b, x: networks.norm_gelu(torch, x, w, b), weight, bias)
            case networks.Logits():
                return _Formula(lambda logits: logits, self._state(m.weight))
        raise NotImplementedError(f"{type(m).__name__} has no translation to PyTorch")

    def _like(self, module, kind, *arguments, **options):
        layer = kind(*arguments, **options, device="meta")
        state = {name: self._state(variable) for name, variable in module.state().items()}
        layer.load_state_dict(state, assign=True)
        return layer

    def _state(self, variable):
        value = taken(variable)
        tensor = self._tensor(value[:, :, ::-1, ::-1].copy() if variable in self._flipped else value)
        self._tensors[variable] = torch.nn.Parameter(tensor) if isinstance(variable, nn.Parameter) else tensor
        return self._tensors[variable]

    def _tensor(self, array):
        layout = self._layout if array.ndim == 4 else torch.contiguous_format
        return torch.from_numpy(array).to(self._device, memory_format=layout, copy=True)
