"""Pooling: a fold over each window."""

from __future__ import annotations

from collections.abc import Sequence

from ..expr import LONG, Expr, cast, fold, identity_of, kind_of, lookup
from ..index import Index, IndexLike, ceil_div, flatten, maximum, minimum, product, unflatten
from .builder import Builder
from .convolution import per_dimension
from .padding import read_padded
from .registry import lowers
from .values import Value


def _max_pool(
    op: Builder, rank: int, x: Value, size: Sequence[IndexLike], stride: Sequence[IndexLike], *rest: Sequence[IndexLike]
) -> list[Value]:
    window, step, padding, dilation = (per_dimension(v, rank) for v in (size, stride or size, *rest))

    def source(index: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
        return [
            p * s - pad + t * d for p, t, s, pad, d in zip(index[-rank:], tap, step, padding, dilation, strict=True)
        ]

    def read(index: Sequence[Index], *tap: Index) -> Expr:
        return read_padded(x, (*index[:-rank], *source(index, tap)), identity_of("max", kind_of(x.dtype)))

    def position(*index: Index) -> Expr:
        best = lookup(fold("argmax", window, lambda *tap: read(index, *tap)), product(window), checked=False)
        # In a window of -inf alone, the first tap inside the input wins, not the first of the padding.
        origin = source(index, [0 * best] * rank)
        first = [maximum(ceil_div(-start, d), 0) for start, d in zip(origin, dilation, strict=True)]
        taps = [maximum(tap, least) for tap, least in zip(unflatten(best, window), first, strict=True)]
        return cast(flatten(source(index, taps), x.shape[-rank:]), LONG)

    largest = op.map(lambda *index: fold("max", window, lambda *tap: read(index, *tap)))
    return [largest, op.map(position, dtype=LONG)][: len(op.results)]


def _average_pool(
    op: Builder,
    rank: int,
    x: Value,
    size: Sequence[IndexLike],
    stride: Sequence[IndexLike],
    padding: Sequence[IndexLike],
    count_padding: bool,
    divisor: int | None,
) -> Value:
    window, step, padding = (per_dimension(v, rank) for v in (size, stride or size, padding))

    def element(*index: Index) -> Expr:
        starts = [p * s - pad for p, s, pad in zip(index[-rank:], step, padding, strict=True)]
        total = fold("sum", window, lambda *tap: read_padded(x, (*index[:-rank], *map(Index.__add__, starts, tap)), 0))
        margins = padding if count_padding else [0] * rank
        counts = (
            minimum(start + length, extent + margin) - maximum(start, -margin)
            for start, length, extent, margin in zip(starts, window, x.shape[-rank:], margins, strict=True)
        )
        return total / (product(counts) if divisor is None else divisor)

    return op.map(element)


def _register(rank: int) -> None:
    @lowers(f"aten.max_pool{rank}d_with_indices.default", f"aten.max_pool{rank}d.default")
    def max_pool(op: Builder, x: Value, *geometry: Sequence[IndexLike]) -> list[Value]:
        return _max_pool(op, rank, x, *geometry[:4])

    @lowers(f"aten.avg_pool{rank}d.default")
    def average_pool(
        op: Builder,
        x: Value,
        size: Sequence[IndexLike],
        stride: Sequence[IndexLike],
        padding: Sequence[IndexLike],
        _ceil_mode: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> Value:
        return _average_pool(op, rank, x, size, stride, padding, count_padding, divisor)


_register(2)
_register(3)
