"""The cache and attention operators of ExecuTorch's Llama exporter. Their tensors are [batch, length, heads, size]."""

from __future__ import annotations

from typing import Any

from ..errors import Unsupported
from ..expr import BOOL, Expr, cast, constant, lookup
from ..index import Index, IndexLike, as_index, indices, minimum, new_axis
from .attention import attend, default_scale, masked
from .builder import Builder
from .registry import lowers
from .values import Value, View, put


def _write(op: Builder, value: Value, cache: Value, start: IndexLike, places: Value | None = None) -> Value:
    axes = [new_axis(size) for size in value.shape]
    index = indices(axes)
    if places is None:
        op.require((as_index(start) >= 0) & (value.shape[1] + start <= cache.shape[1]), "its tokens to fit the cache")
    position = index[1] + start if places is None else lookup(places.at(*index[:2]), cache.shape[1])
    return op.update(cache, put(index, 1, position), lambda _: value.at(*index), axes)


@lowers("llama.update_cache.default", "llama.update_cache_with_indices.default")
def update_cache(op: Builder, value: Value, cache: Value, start: IndexLike, places: Value | None = None) -> list[Value]:
    # The operator's own result is a placeholder that nothing reads.
    unused = View(op.shape, op.dtype, lambda *_: constant(0, op.dtype))
    return [unused, _write(op, value, cache, start, places)]


def _heads_first(x: Value, length: Index) -> View:
    batch, _, heads, size = x.shape
    return View((batch, heads, length, size), x.dtype, lambda b, head, position, i: x.at(b, position, head, i))


@lowers("llama.custom_sdpa.default")
def attention(
    op: Builder,
    q: Value,
    k: Value,
    v: Value,
    start: IndexLike,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: Any,
) -> Value:
    if dropout:
        raise Unsupported("dropout is random, and stays on the CPU")
    keys = k.shape[1]
    if mask is None:  # only the filled part of the cache takes part
        op.require((as_index(start) >= 0) & (q.shape[1] + start <= keys), "its tokens to fit the cache")
        keys = minimum(q.shape[1] + start, keys)

    def score(product: Expr, *index: Index) -> Expr:
        result = product * (default_scale(q.shape[-1]) if scale is None else scale)
        result = result if mask is None else masked(result, mask.broadcast_at(*index))
        return masked(result, cast(index[-1] <= index[-2] + start, BOOL)) if is_causal else result

    result = attend(op, _heads_first(q, q.shape[1]), _heads_first(k, keys), _heads_first(v, keys), score)
    return op.map(lambda b, position, head, i: result.at(b, head, position, i))


@lowers("llama.sdpa_with_kv_cache.default")
def update_and_attend(
    op: Builder, q: Value, k: Value, v: Value, keys: Value, values: Value, start: IndexLike, _length: Any, *rest: Any
) -> list[Value]:
    keys, values = _write(op, k, keys, start), _write(op, v, values, start)
    return [attention(op, q, keys, values, start, *rest), keys, values]
