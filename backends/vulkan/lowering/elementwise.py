"""Arithmetic, comparisons and activations, element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..expr import BOOL, Expr, ExprLike, apply, cast, round_to, where
from .builder import Builder
from .registry import lowers
from .values import Value


def element(operand: Any, index: tuple[Any, ...], dtype: torch.dtype) -> Expr:
    """A tensor or scalar operand at the coordinates of the broadcast result."""
    return cast(operand.broadcast_at(*index) if isinstance(operand, Value) else operand, dtype)


def pointwise(
    op: Builder, function: Callable[..., ExprLike], *operands: Any, dtype: torch.dtype | None = None
) -> Value:
    """Apply a function to operands that are broadcast and cast to a dtype, by default the result's."""
    return op.map(lambda *index: function(*(element(operand, index, dtype or op.dtype) for operand in operands)))


@lowers("aten.add.Tensor")
def add(op: Builder, a: Any, b: Any, alpha: Any) -> Value:
    return pointwise(op, lambda a, b, alpha: a + b * alpha, a, b, alpha)


@lowers("aten.sub.Tensor")
def subtract(op: Builder, a: Any, b: Any, alpha: Any) -> Value:
    return pointwise(op, lambda a, b, alpha: a - b * alpha, a, b, alpha)


@lowers("aten.mul.Tensor", "aten.mul.Scalar")
def multiply(op: Builder, a: Any, b: Any) -> Value:
    return pointwise(op, lambda a, b: a * b, a, b)


@lowers("aten.div.Tensor", "aten.div.Scalar")
def divide(op: Builder, a: Any, b: Any) -> Value:
    return pointwise(op, lambda a, b: a / b, a, b)


@lowers("aten.relu.default")
def relu(op: Builder, x: Value) -> Value:
    return pointwise(op, lambda x: apply("maximum", x, 0), x)


@lowers("aten.hardtanh.default")
def hardtanh(op: Builder, x: Value, low: Any, high: Any) -> Value:
    return pointwise(op, lambda x, low, high: apply("minimum", apply("maximum", x, low), high), x, low, high)


@lowers("aten.sigmoid.default")
def sigmoid(op: Builder, x: Value) -> Value:
    return pointwise(op, lambda x: apply("sigmoid", x), x)


@lowers("aten.where.self")
def select_where(op: Builder, condition: Value, a: Value, b: Value) -> Value:
    return op.map(lambda *i: where(element(condition, i, BOOL), element(a, i, op.dtype), element(b, i, op.dtype)))


@lowers("aten._to_copy.default", "dim_order_ops._to_dim_order_copy.default", on_constants="expand")
def convert(op: Builder, x: Value) -> Value:
    return op.map(lambda *index: x.at(*index) if x.dtype is op.dtype else round_to(x.at(*index), op.dtype))
