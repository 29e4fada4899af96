"""Softmax and the norms. Each is one map whose folds the reduce kernel computes once per row."""

from __future__ import annotations

from ..expr import Expr, apply, cast
from ..index import Index
from .builder import Builder
from .reduction import fold_row, reduced_dims
from .registry import lowers
from .values import Value


def _softmax_terms(x: Value, dim: int, index: tuple[Index, ...]) -> tuple[Expr, Expr]:
    """An element less its row's maximum, and the row's sum of the exponentials of those."""
    over = reduced_dims(x, dim)
    largest = fold_row("max", x, over, index, x.at)
    return x.at(*index) - largest, fold_row("sum", x, over, index, lambda *i: apply("exp", x.at(*i) - largest))


@lowers("aten._softmax.default")
def softmax(op: Builder, x: Value, dim: int, _half_to_float: bool) -> Value:
    def element(*index: Index) -> Expr:
        shifted, total = _softmax_terms(x, dim, index)
        return apply("exp", shifted) / total

    return op.map(element)


@lowers("aten._log_softmax.default")
def log_softmax(op: Builder, x: Value, dim: int, _half_to_float: bool) -> Value:
    def element(*index: Index) -> Expr:
        shifted, total = _softmax_terms(x, dim, index)
        return shifted - apply("log", total)

    return op.map(element)


@lowers("aten._native_batch_norm_legit_no_training.default")
def batch_norm(
    op: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    var: Value,
    _momentum: float,
    eps: float,
) -> list[Value]:
    def element(*index: Index) -> Expr:
        channel = index[1]
        result = (x.at(*index) - mean.at(channel)) * apply("rsqrt", var.at(channel) + eps)
        result = result if weight is None else result * weight.at(channel)
        return result if bias is None else result + bias.at(channel)

    # The saved statistics are empty outside training.
    return [op.map(element), *(op.map(lambda *_: cast(0, x.dtype), r.shape, r.dtype) for r in op.results[1:])]
