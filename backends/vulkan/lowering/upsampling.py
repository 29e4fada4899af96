"""Interpolation to another size."""

from __future__ import annotations

from collections.abc import Sequence

from ..expr import FLOAT, INT, Expr, cast, lookup
from ..index import Index
from .builder import Builder
from .registry import lowers
from .values import Value


def _nearest_source(position: Index, source: Index, target: Index, scale: float | None) -> Index:
    for times in range(1, 9):
        if target == source * times and scale in (None, times) and times & (times - 1) == 0:
            return position // times
    ratio = cast(source, FLOAT) / target if scale is None else cast(1 / scale, FLOAT)
    return lookup(cast(ratio * position, INT), source, checked=False)


@lowers("aten.upsample_nearest2d.vec")
def nearest(op: Builder, x: Value, _size: Sequence[Index] | None, scales: Sequence[float] | None) -> Value:
    def element(*index: Index) -> Expr:
        sources = map(_nearest_source, index[2:], x.shape[2:], op.shape[2:], scales or [None] * (x.rank - 2))
        return x.at(*index[:2], *sources)

    return op.map(element)
