"""A row in JAX: one jitted step, with donated state. Images are channels-last, as XLA's CPU kernels want."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import networks
from benchmarks.rows import RATES
from benchmarks.translate import taken, translate
from graphc import nn

jax.config.update("jax_platforms", "cpu")

_IMPOSSIBLE = -1e30  # a finite log of zero keeps the gradient free of NaN


class Contender:
    """A layer is a function of a list of all the state, in which it may replace entries, and of its input."""

    def __init__(self, work):
        self._kind, self._state, self._places = work.step, [], {}
        self._model = translate(work.model, self)
        self._trained = [self._places[p][0] for p in work.model.parameters()]
        inputs = [x.transpose(0, 2, 3, 1) if x.ndim == 4 else x for x in work.inputs]
        self._data = jax.tree.map(jnp.array, (inputs, work.labels))
        self._moments = None
        if work.step == "adam":
            means, squares = ([jnp.zeros_like(x) for x in self._state] for _ in range(2))
            self._moments = jnp.float32(0), means, squares
        if work.step in RATES:
            self._run = jax.jit(self._train, donate_argnums=(0, 1))
        else:
            self._run = jax.jit(self._forward if work.step == "forward" else self._gradient)

    def step(self):
        if self._kind not in RATES:
            return jax.block_until_ready(self._run(self._state, *self._data))
        loss, self._state, self._moments = self._run(self._state, self._moments, *self._data)
        return [loss.block_until_ready()]

    def fetch(self, output):
        return np.asarray(output)

    def value(self, variable):
        place, order, flip = self._places[variable]
        array = np.array(self._state[place]).transpose(np.argsort(order))
        return array[:, :, ::-1, ::-1] if flip else array

    def _forward(self, state, inputs, _):
        return [self._model(state, *inputs)]

    def _loss(self, state, inputs, labels):
        state = list(state)
        y = self._model(state, *inputs)
        return (_cross_entropy if labels.ndim == 1 else _ctc)(y, labels).mean(), state

    def _gradient(self, state, inputs, labels):
        (loss, _), gradients = jax.value_and_grad(self._loss, has_aux=True)(state, inputs, labels)
        return [loss, *gradients]

    def _train(self, state, moments, inputs, labels):
        (loss, state), moves = jax.value_and_grad(self._loss, has_aux=True)(state, inputs, labels)
        if moments:
            moves, moments = _adam(moves, *moments)
        for place in self._trained:
            state[place] -= RATES[self._kind] * moves[place]
        return loss, state, moments

    def chain(self, parts):
        return lambda s, x: reduce(lambda h, part: part(s, h), parts, x)

    def concatenated(self, parts):
        return lambda s, x: jnp.concatenate([part(s, x) for part in parts], -1)

    def added(self, branch, shortcut):
        return lambda s, x: branch(s, x) + shortcut(s, x)

    def layer(self, m):
        match m:
            case nn.Conv2d(geometry=g):
                w, axes = self._keep(m.weight, (2, 3, 1, 0), g.flip), ("NHWC", "HWIO", "NHWC")
                settings = g.stride, g.padding, None, None, axes, g.groups
                return self._biased(m, lambda s, x: lax.conv_general_dilated(x, s[w], *settings))
            case nn.Linear():
                w = self._keep(m.weight, (1, 0))
                return self._biased(m, lambda s, x: x @ s[w])
            case nn.BatchNorm2d():
                return _batch_norm(m, *map(self._keep, (m.weight, m.bias, m.running_mean, m.running_var)))
            case nn.LayerNorm():
                w, b = self._keep(m.weight), self._keep(m.bias)
                return lambda s, x: jax.nn.standardize(x, epsilon=m.eps) * s[w] + s[b]
            case nn.GELU():
                return lambda s, x: jax.nn.gelu(x, m.approximate == "tanh")
            case nn.ReLU6():
                return lambda s, x: jax.nn.relu6(x)
            case networks.Attention():
                return lambda s, x: _attention(x, m.heads, m.causal)
            case networks.MeanToken():
                return lambda s, x: x.mean(1)
            case nn.ReLU():
                return lambda s, x: jax.nn.relu(x)
            case nn.MaxPool2d(windows=w):
                return lambda s, x: _pool(x, -jnp.inf, lax.max, w)
            case nn.AvgPool2d(windows=w):
                return lambda s, x: _pool(x, 0.0, lax.add, w) / (w.size[0] * w.size[1])
            case nn.GlobalAvgPool():
                return lambda s, x: x.mean((1, 2))
            case nn.Flatten():
                return lambda s, x: lax.collapse(x.transpose(0, 3, 1, 2), m.start_dim)
            case nn.Permute():
                return lambda s, x: x.transpose(m.dims)
            case networks.LastOutput():
                places = [self._keep(p, range(p.ndim)[::-1]) for p in m.parameters()]
                return lambda s, x: _lstm(x, *(s[place] for place in places))
            case networks.NormGelu():
                w, b = self._keep(m.weight), self._keep(m.bias)
                return lambda s, x: networks.norm_gelu(jnp, x, s[w], s[b])
            case networks.Logits():
                w = self._keep(m.weight)
                return lambda s: s[w]
        raise NotImplementedError(f"{type(m).__name__} has no translation to JAX")

    def _biased(self, module, product):
        if module.bias is None:
            return product
        b = self._keep(module.bias)
        return lambda s, x: product(s, x) + s[b]

    def _keep(self, variable, order=None, flip=False):
        """Its place in the state, where its axes are in `order`."""
        value, order = taken(variable), tuple(order or range(variable.ndim))
        self._places[variable] = len(self._state), order, flip
        self._state.append(jnp.array((value[:, :, ::-1, ::-1] if flip else value).transpose(order)))
        return len(self._state) - 1


def _pool(x, identity, operation, windows):
    padding = [(0, 0), *((pad, pad) for pad in windows.pad), (0, 0)]
    return lax.reduce_window(x, identity, operation, (1, *windows.size, 1), (1, *windows.stride, 1), padding)


def _batch_norm(module, weight, bias, running_mean, running_var):
    def layer(s, x):
        mean, variance = s[running_mean], s[running_var]
        if module.training:
            mean, variance, n = x.mean((0, 1, 2)), x.var((0, 1, 2)), x.size // x.shape[-1]
            s[running_mean] += module.momentum * (mean - s[running_mean])
            s[running_var] += module.momentum * (variance * n / (n - 1) - s[running_var])
        return (x - mean) * (s[weight] * lax.rsqrt(variance + module.eps)) + s[bias]

    return layer


def _attention(x, heads, causal):
    q, k, v = jnp.moveaxis(x.reshape(*x.shape[:2], 3, heads, -1), 2, 0)
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal).reshape(*x.shape[:2], -1)


def _lstm(x, input_weight, state_weight, input_bias, state_bias):
    def step(state, by_input):
        admit, keep, candidate, show = jnp.split(by_input + state[0] @ state_weight, 4, 1)
        cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        return (jax.nn.sigmoid(show) * jnp.tanh(cell), cell), None

    zeros = jnp.zeros((x.shape[1], len(state_weight)))
    return lax.scan(step, (zeros, zeros), x @ input_weight + (input_bias + state_bias))[0][0]


def _cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)


def _ctc(logits, labels):
    """The forward recursion over each label with blanks around its symbols. Symbol 0 is the blank."""
    batch, states = len(labels), 2 * labels.shape[1] + 1
    symbols = jnp.zeros((batch, states), labels.dtype).at[:, 1::2].set(jnp.maximum(labels, 0))
    emitted = jnp.take_along_axis(logits, symbols[None], 2) - jax.nn.logsumexp(logits, 2, keepdims=True)
    may_skip = symbols != jnp.roll(symbols, 2, 1)

    def step(alpha, frame):
        padded = jnp.pad(alpha, ((0, 0), (2, 0)), constant_values=_IMPOSSIBLE)
        skipped = jnp.where(may_skip, padded[:, :-2], _IMPOSSIBLE)
        return jnp.logaddexp(jnp.logaddexp(alpha, padded[:, 1:-1]), skipped) + frame, None

    alpha, _ = lax.scan(step, jnp.full((batch, states), _IMPOSSIBLE).at[:, 0].set(0), emitted)
    last = 2 * (labels >= 0).sum(1, keepdims=True)
    return -jax.nn.logsumexp(jnp.take_along_axis(alpha, last - jnp.arange(2), 1), 1)


def _adam(gradients, steps, means, squares):
    steps += 1
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)
    moves = jax.tree.map(
        lambda m, v: m / (1 - 0.9**steps) / (jnp.sqrt(v / (1 - 0.999**steps)) + 1e-8), means, squares
    )
    return moves, (steps, means, squares)
