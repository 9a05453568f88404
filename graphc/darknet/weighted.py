"""Layers that apply a linear map, batch norm if it is asked for, a bias and an activation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import graphc.tensor as T
from graphc import nn
from graphc.darknet.activations import activation_of
from graphc.darknet.cfg import Section
from graphc.darknet.layer import WIDEST, Block, Layer, Shape, Stride, earlier_layers, slid
from graphc.darknet.normalisation import BatchNorm, norm_blocks
from graphc.darknet.spatial import Blur, stride_and_blur
from graphc.graph.errors import ShapeError
from graphc.graph.variable import Variable
from graphc.nn.arguments import filled
from graphc.ops.constants import like
from graphc.ops.shape import size_of
from graphc.tensor.gradient import disconnected_grad


def _straight_through(value: Variable, x: Variable) -> Variable:
    """Exactly `value`, with the gradient of `x`."""
    return disconnected_grad(value) + (x - disconnected_grad(x))


class BinaryConv2d(nn.Conv2d):
    """Each filter is its signs times its mean magnitude. With `xnor`, the input is its signs too.

    The real weights get the gradient of the binary ones. So does the input, where it lies between -1 and 1.
    """

    xnor = False

    def _operands(self, x: Any, weight: Variable) -> tuple[Variable, Variable]:
        x, weight = super()._operands(x, weight)
        magnitude = abs(weight).mean((1, 2, 3), keepdims=True)
        if self.xnor:
            x = _straight_through(T.switch(x > 0, like(1, x), like(-1, x)), T.switch(abs(x) < 1, x, 0))
        return x, _straight_through(T.switch(weight > 0, magnitude, -magnitude), weight)


class _Weighted(Layer):
    """The bias is that of `norm` if there is one, and else that of `linear`."""

    def __init__(self, section: Section, outputs: int, activation: nn.Module | None = None) -> None:
        super().__init__(section)
        self.outputs, self.batch_normalize = outputs, section.flag("batch_normalize")
        self.linear: nn.Module = nn.Identity()  # until `allocate`
        self.norm: BatchNorm | None = None
        self.activation = activation or activation_of(section, "logistic")

    def _linear(self, bias: bool) -> nn.Module:
        raise NotImplementedError

    def _bias_and_norm(self) -> list[Block]:
        if not self.batch_normalize:
            return [Block("linear.bias", (self.outputs,))]
        return [Block("norm.bias", (self.outputs,)), *norm_blocks(self.outputs)]

    def skips(self, block: Block) -> bool:
        no_scales = self.section.flag("dontloadscales")
        return super().skips(block) or (no_scales and block in norm_blocks(self.outputs))

    def allocate(self) -> None:
        self.linear = self._linear(bias=not self.batch_normalize)
        self.norm = BatchNorm(self.outputs) if self.batch_normalize else None

    def forward(self, x: Variable) -> Variable:
        y: Variable = self.activation(self._normalised(x))
        return y

    def _normalised(self, x: Variable) -> Variable:
        y: Variable = self.norm(self.linear(x)) if self.norm else self.linear(x)
        return y


class _Sliding(_Weighted):
    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section, section.integer("filters", 1))
        self.inputs = x.channels
        self.size, self.stride = (section.integer(key, 1, most=WIDEST) for key in ("size", "stride"))
        padding = section.integer("padding", 0, 0, WIDEST)
        self.padding = self.size // 2 if section.flag("pad") else padding

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        return slid(x, self.outputs, self.size, self.stride, 2 * self.padding)


class Convolutional(_Sliding):
    training_options = (
        *("angle", "assisted_excitation", "dot", "grad_centr", "reverse"),
        *("rotate", "stretch", "stretch_sway", "sway"),
    )
    unsupported_options = (("coordconv", 0),)
    dilation, bin_output, shares = 1, False, False
    blur: Blur | None = None
    _strides: Stride | None = None
    _owner: Convolutional | None = None  # of the weights that it shares, from `link` until `allocate`

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section, x)
        self._strides, self.blur = stride_and_blur(section, self.outputs)
        self.batch_normalize |= section.flag("cbn")
        self.groups = section.integer("groups", 1)
        self.binary, self.xnor, self.flipped = map(section.flag, ("binary", "xnor", "flipped"))
        self.bin_output = section.flag("bin_output") and self.xnor
        if self.xnor and section.fork:
            self.groups = 1  # the fork overrules the option
            for key, idle in {"dilation": 1, "antialiasing": 0}.items():
                section.refuse(key, idle, " with `xnor`")
        if self.inputs % self.groups or self.outputs % self.groups:
            sizes = f"{self.inputs} input channels and {self.outputs} filters"
            raise section.error(f"{sizes} do not divide into {self.groups} groups", "groups")
        dilation = section.integer("dilation", 1, most=WIDEST)
        self.dilation = dilation if self.size > 1 else 1
        if self.dilation > 1 and 2 * self.padding != self.size - 1:  # the fork would miscount its outputs
            raise section.error("`dilation` needs an odd size, and pad=1", "dilation")

    def link(self, earlier: Sequence[Layer]) -> None:
        if "share_index" not in self.section.options:
            return
        (index,) = earlier_layers(self.section, "share_index", 1)
        if not isinstance(owner := earlier[index], Convolutional) or owner._shape != self._shape:
            cause = f"layer {index} is not a convolution with weights of shape {self._shape}"
            raise self.section.error(cause, "share_index")
        self.shares, self._owner, self.batch_normalize = True, owner, owner.batch_normalize

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.outputs, self.inputs // self.groups, self.size, self.size

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        y = slid(x, self.outputs, self.size, self._strides or self.stride, 2 * self.padding)
        return self.blur.output(y) if self.blur else y

    def blocks(self, transposed: bool = False) -> list[Block]:
        weight = Block("linear.weight", self._shape, (1, 2, 3, 0) if self.flipped else None)
        return [] if self.shares else [*self._bias_and_norm(), weight]

    def _linear(self, bias: bool) -> nn.Module:
        kind = BinaryConv2d if self.binary or self.xnor else nn.Conv2d
        padding = 0 if self.xnor and self.section.fork else self.padding * self.dilation
        conv = kind(
            self.inputs, self.outputs, self.size, self._strides, padding, self.dilation, self.groups, bias
        )
        if isinstance(conv, BinaryConv2d):
            conv.xnor = self.xnor
        return conv

    def allocate(self) -> None:
        super().allocate()
        if self._owner:
            vars(self.linear).update(self._owner.linear.state())
            self.norm, self._owner = self._owner.norm, None

    def forward(self, x: Variable) -> Variable:
        if self.xnor and self.section.fork:  # it pads bits, so the border counts as -1 and not 0
            x = nn.functional.pad(x, [self.padding] * 4)
        y = self._normalised(x)
        y = y if self.bin_output and not self.training else self.activation(y)
        result: Variable = self.blur(y) if self.blur else y
        return result


class Deconvolutional(_Sliding):
    def output(self, x: Shape, /, *others: Shape) -> Shape:
        y = Shape(self.outputs, *((n - 1) * self.stride + self.size - 2 * self.padding for n in x[1:]))
        if min(y) < 1:
            raise ShapeError(f"a padding of {self.padding} leaves nothing of the output for its input of {x}")
        return y

    def blocks(self, transposed: bool = False) -> list[Block]:
        shape = (self.inputs, self.outputs, self.size, self.size)
        return [*self._bias_and_norm(), Block("linear.weight", shape)]

    def _linear(self, bias: bool) -> nn.Module:
        return nn.ConvTranspose2d(self.inputs, self.outputs, self.size, self.stride, self.padding, bias=bias)


class Local(_Sliding):
    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section, x)
        self._input = x
        for key in ("batch_normalize", "padding"):
            if section.flag(key):
                raise section.error(f"a local layer has no `{key}`", key)
        if section.flag("pad") and self.size != 3:  # Darknet pads by one pixel, yet keeps the map's size
            raise section.error(f"`pad` has a meaning only for size 3, and the size is {self.size}", "pad")

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        y = super().output(x)
        if y != super().output(self._input):
            raise ShapeError(f"its weights are for an input of {self._input}, but it gets {x}")
        return y

    def blocks(self, transposed: bool = False) -> list[Block]:
        y = self.output(self._input)
        shape = (*y, self.inputs, self.size, self.size)
        return [Block("linear.bias", tuple(y)), Block("linear.weight", shape, (1, 2, 0, 3, 4, 5))]

    def _linear(self, bias: bool) -> nn.Module:
        image = self._input[1:]
        return nn.LocallyConnected2d(self.inputs, self.outputs, image, self.size, self.stride, self.padding)


class Connected(_Weighted):
    """It also takes a matrix, and then gives one."""

    def __init__(
        self, section: Section, x: Shape, activation: nn.Module | None = None, outputs: int = 0
    ) -> None:
        super().__init__(section, outputs or section.integer("output", 1), activation)
        self.inputs = x.size

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        if x.size != self.inputs:
            raise ShapeError(f"its weights are for {self.inputs} inputs, but it gets {x} = {x.size}")
        return Shape(self.outputs)

    def blocks(self, transposed: bool = False) -> list[Block]:
        bias, *norm = self._bias_and_norm()
        return [
            bias,
            Block("linear.weight", (self.outputs, self.inputs), (1, 0) if transposed else None),
            *norm,
        ]

    def _linear(self, bias: bool) -> nn.Module:
        return nn.Linear(self.inputs, self.outputs, bias)

    def forward(self, x: Variable) -> Variable:
        return T.shape_padright(super().forward(T.flatten(x, 2)), x.ndim - 2)


class Implicit(Layer):
    """Gives its weights, whatever the input."""

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        self.shape = Shape(section.integer("filters", 128), section.integer("atoms", 1))
        self.mean, self.spread = section.number("mean", 0.0), section.number("std", 0.2, 0)

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        return self.shape

    def blocks(self, transposed: bool = False) -> list[Block]:
        return [Block("weight", tuple(self.shape))]

    def allocate(self) -> None:
        low, high = self.mean - self.spread, self.mean + self.spread
        self.weight = nn.init.uniform(filled(self.shape, 0, "float32"), low, high)

    def forward(self, x: Variable) -> Variable:
        return T.alloc(self.weight, size_of(x, 0), *self.shape)
