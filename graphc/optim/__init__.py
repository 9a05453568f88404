"""Optimisers, with PyTorch's formulas. Each gives the `updates` of a training function."""

from graphc.optim import lr_scheduler
from graphc.optim.base import Optimizer, clip_grad_norm, clip_grad_value
from graphc.optim.base import Slots as Slots
from graphc.optim.methods import SGD, Adam, AdamW, RMSprop

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "clip_grad_norm",
    "clip_grad_value",
    "lr_scheduler",
]
