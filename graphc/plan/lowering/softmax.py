"""Softmax and cross-entropy: each is one kernel that folds along a row and then writes it."""

from __future__ import annotations

from dataclasses import replace

from graphc.ops.softmax import DenseCrossEntropy, LogSoftmax, Pick, Softmax, SoftmaxCrossEntropy
from graphc.plan.expr import Literal, Store, call, cast, integer, where
from graphc.plan.index import Position
from graphc.plan.kernels import Kernel
from graphc.plan.loops import map_kernel
from graphc.plan.lowering.indexing import checked_index
from graphc.plan.lowering.registry import Access, Site, template_op
from graphc.plan.methods.rows import SoftmaxRow


@template_op(Softmax, Access.REPEATED, costly=True)
def softmax(op: Softmax, site: Site) -> list[Kernel]:
    row = SoftmaxRow(site.inputs[0], op.axis, site.device)
    return row.kernels([], site.store(row.at, row.probability))


@template_op(LogSoftmax, Access.REPEATED, costly=True)
def log_softmax(op: LogSoftmax, site: Site) -> list[Kernel]:
    row = SoftmaxRow(site.inputs[0], op.axis, site.device)
    return row.kernels([], site.store(row.at, row.log_probability(row.logit)))


@template_op(Pick, Access.ONCE, checks_data=True)
def pick(op: Pick, site: Site) -> list[Kernel]:
    x, labels = site.inputs

    def stores(at: Position) -> list[Store]:
        label, bad = checked_index(labels.at(at), x.shape[1], op.as_index)
        return [site.fail(bad), *site.store(at, x.at([*at, label]))]

    return [map_kernel(site.shape, site.order, stores)]


@template_op(SoftmaxCrossEntropy, Access.REPEATED, costly=True, checks_data=True)
def cross_entropy(op: SoftmaxCrossEntropy, site: Site) -> list[Kernel]:
    x, labels = site.inputs
    (rows, classes), (labelled,) = x.shape, labels.shape
    row = SoftmaxRow(replace(x, shape=(labelled if labelled < rows else rows, classes)), 1, site.device)
    label, bad = checked_index(labels.at(row.row_at), classes, op.as_index)
    cost = call("neg", row.log_probability(x.at([*row.row_at, label])))
    stores = [site.fail(bad), *site.store(row.row_at, cost)]
    if not op.gradient:
        return row.kernels(stores, [])
    is_label = cast(call("eq", integer(row.at[1]), integer(label)), site.dtype)
    unlabelled = (rows - labelled, classes)
    return [
        *row.kernels(stores, site.store(row.at, row.probability - is_label, 1)),
        map_kernel(
            unlabelled, (0, 1), lambda at: site.store((at[0] + labelled, at[1]), Literal(site.dtype, 0), 1)
        ),
    ]


@template_op(DenseCrossEntropy, Access.REPEATED, costly=True)
def dense_cross_entropy(op: DenseCrossEntropy, site: Site) -> list[Kernel]:
    x, targets = site.inputs
    row = SoftmaxRow(x, len(x.shape) - 1, site.device)
    target = targets.at(row.at)
    log_p, zero = row.log_probability(row.logit), Literal(site.dtype, 0)
    excluded = call("and", call("eq", target, zero), call("isinf", log_p))
    cost = call("neg", row.total(target * where(excluded, zero, log_p)))
    slope = site.store(row.at, row.probability * row.total(target) - target, 1) if op.gradient else []
    return row.kernels(site.store(row.row_at, cost), slope)
