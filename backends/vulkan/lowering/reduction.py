"""Reductions over any dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..expr import Expr, FoldKind, cast, fold
from ..index import Index, product
from .builder import Builder
from .registry import lowers
from .values import Value


def reduced_dims(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    """None, like an empty list, means all."""
    chosen = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted({x.dim(dim) for dim in chosen}) if x.rank else []


def fold_row(
    operation: FoldKind, x: Value, dims: Sequence[int], index: Sequence[Index], body: Callable[..., Expr]
) -> Expr:
    """Reduce `body(*coordinates)` over `dims` of x. `index` is the row, with or without those dimensions."""
    kept = [i for dim, i in enumerate(index) if dim not in dims] if len(index) == x.rank else index

    def element(*along: Index) -> Expr:
        outer, inner = iter(kept), iter(along)
        return body(*(next(inner if dim in dims else outer) for dim in range(x.rank)))

    return fold(operation, [x.shape[dim] for dim in dims], element)


@lowers("aten.sum.dim_IntList", "aten.sum.default")
def sum_(op: Builder, x: Value, dims: Sequence[int] | None = None, _keepdim: bool = False) -> Value:
    over = reduced_dims(x, dims)
    return op.map(lambda *row: fold_row("sum", x, over, row, lambda *i: cast(x.at(*i), op.dtype)))


@lowers("aten.mean.dim", "aten.mean.default")
def mean(op: Builder, x: Value, dims: Sequence[int] | None = None, _keepdim: bool = False) -> Value:
    over = reduced_dims(x, dims)
    count = product(x.shape[dim] for dim in over)
    return op.map(lambda *row: fold_row("sum", x, over, row, lambda *i: cast(x.at(*i), op.dtype)) / count)
