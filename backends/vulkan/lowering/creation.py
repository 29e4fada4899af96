"""Tensors made from sizes and scalars. Their readers compute them, so they take no memory."""

from __future__ import annotations

from typing import Any

from ..expr import FLOAT, LONG, cast, kind_of, round_to
from ..index import Index, as_index
from .builder import Builder
from .registry import lowers
from .values import Value

_LARGEST_COORDINATE = (1 << 31) - 1


@lowers("aten.full.default", "aten.full_like.default", "aten.fill.Scalar", on_constants="keep")
def full(op: Builder, _size: Any, value: Any) -> Value:
    return op.map(lambda *_: round_to(value, op.dtype))


@lowers("aten.scalar_tensor.default", on_constants="keep")
def scalar_tensor(op: Builder, value: Any) -> Value:
    return full(op, (), value)


@lowers(
    *("aten.empty.memory_format", "aten.empty_strided.default", "aten.empty_permuted.default"),
    "dim_order_ops._empty_dim_order.default",
    on_constants="keep",
)
def empty(op: Builder, *_: Any) -> Value:
    """Filled with zeros."""
    return full(op, (), 0)


@lowers("aten.arange.start_step", on_constants="keep")
def arange(op: Builder, start: Any, _end: Any, step: Any) -> Value:
    def element(position: Index) -> Any:
        if isinstance(start, (int, Index)) and isinstance(step, (int, Index)):
            # As a coordinate it can simplify the loads and comparisons that use it.
            value = as_index(start) + position * step
            if max(map(abs, value.interval)) <= _LARGEST_COORDINATE:
                return round_to(value, op.dtype)
        kind = FLOAT if kind_of(op.dtype) is FLOAT else LONG
        return round_to(cast(position, kind) * cast(step, kind) + cast(start, kind), op.dtype)

    return op.map(element)
