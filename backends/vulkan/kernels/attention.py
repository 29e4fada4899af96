"""Attention with an online softmax, which keeps no score in memory. `shaders/attention.glsl` lists the hooks."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ..codegen.emitter import ZERO
from ..codegen.glslang import knows_extension
from ..codegen.shader import Context, Shader
from ..expr import Load
from ..index import Index, ceil_div, extents, indices, new_axis, product
from ..ir import Call, Store
from ..targets import DESKTOPS
from .attention_call import ALWAYS, MASKED, NEVER, Attention, group_heads, is_hidden
from .base import (
    MATRIX_SHAPES,
    Alternative,
    Counter,
    Dispatch,
    bind,
    load_hook,
    power_of_two_above,
    store_hook,
    texel_store_hook,
)

_THREADS = 128
_BUSY_WORKGROUPS = 256  # two for each multiprocessor of a large GPU; taller tiles pay only beyond that
_SHARED_BYTES = (32 << 10, 48 << 10)  # what every desktop GPU has, and what most have

_ROW_THREADS = 64
_MOST_KEPT_DEPTH, _MOST_KEPT_WIDTH = 32, 16  # texels of a query, and of a result, in one invocation's registers

_MOST_DECODE_QUERIES = 8
_DECODE_LANES = 8  # 128 contiguous bytes of an fp32 key
_MOST_DECODE_TEXELS = 64  # of a head
_MOST_DECODE_ROWS = 6  # keeps shared memory within the floor's 16 KiB
_MOST_UNSPLIT_BLOCKS = 4  # walking over these is quicker than a second dispatch
_MOST_SPLITS = 32

_MATRIX_SUBGROUPS = 4
_MATRIX_FEATURES = ("Float16", "CooperativeMatrix", "SubgroupShuffle")


def attention_alternatives(node: Call, context: Context) -> list[Alternative]:
    kernels = _Kernels(group_heads(node), context)
    if not kernels.has_static_head:
        return [kernels.by_rows()]
    decode = list(kernels.decode())
    # Where decoding always applies, no device would get as far as the tiles.
    is_short = bool(decode) and decode[0].guard == 1
    return [*decode, *([] if is_short else [*kernels.on_matrices(), *kernels.tiled()]), kernels.by_rows()]


class _Kernels:
    def __init__(self, node: Call, context: Context) -> None:
        self._node, self._context = node, context
        self._loops: Attention = node.attributes
        loops = self._loops
        # The heads of a group are neighbours, so that a tile spans few positions and a causal mask hides the most.
        self._batch, self._row = Counter.of(loops.batch), Counter.of((loops.query, *loops.group))
        self._key, self._quad = Counter.of([loops.key]), Counter.of([loops.key], 4)
        self._depth, self._width = Counter.of([loops.depth], 4), Counter.of([loops.width], 4)
        self._hidden = is_hidden(node.operands["score"].value)
        scores = self._batch.count * self._row.count * loops.key.extent
        self._flops = 2 * (scores * (loops.depth.extent + loops.width.extent)).high

    @property
    def has_static_head(self) -> bool:
        return None not in (self._depth.count.static, self._width.count.static)

    def _shader(self, name: str, threads: int, *, loads: bool = True, stores: bool = True) -> Shader:
        shader = Shader(f"attention_{name}.comp", self._context, self._node.origin)
        shader.define(THREADS=threads, ZERO_IF_MASKED=self._loops.zero_if_masked)
        shader.sizes(BATCHES=self._batch.count, ROWS=self._row.count)
        if self.has_static_head:
            shader.define(DEPTH=int(self._depth.count), WIDTH=int(self._width.count))
        else:
            shader.sizes(DEPTH=self._depth.count, WIDTH=self._width.count)
        if loads:
            self._load_hooks(shader)
        if stores:
            store_hook(shader, self._node, batch=self._batch, row=self._row, width=self._width)
        return shader

    def _load_hooks(self, shader: Shader) -> None:
        batch, row, key, quad = self._batch, self._row, self._key, self._quad
        q, k, v, score = (self._node.operands[name].value for name in ("q", "k", "v", "score"))
        shader.sizes(KEYS=key.count, QUADS=quad.count)
        shader.iterations = key.count.high * (self._depth.count.high + 4)
        load_hook(shader, "load_q", q, ZERO, batch=batch, row=row, depth=self._depth)
        load_hook(shader, "load_k", k, ZERO, batch=batch, key=key, depth=self._depth)
        load_hook(shader, "load_v", v, ZERO, batch=batch, key=key, width=self._width)
        axes = {"batch": batch.axis, "row": row.axis, "quad": quad.axis}
        with shader.hook("vec4 score(int batch, int row, int quad, vec4 products)", **axes) as hook:
            bound, runs = bind(score, batch, row, quad)
            hook.line(f"return vec4({', '.join(hook.values(bound, *runs, fill=MASKED))});")
        with shader.hook("bool hidden(int batch, int row, int quad)", **axes) as hook:
            bound, runs = bind(self._hidden, batch, row, quad)
            hook.line(f"return all(bvec4({', '.join(hook.values(bound, *runs, fill=ALWAYS))}));")

    def _tiles(self, rows: int) -> Index:
        return self._batch.count * ceil_div(self._row.count, rows)

    def _tiled_shader(self, name: str, threads: int) -> Shader:
        shader = self._shader(name, threads)
        shader.define(HIDES=self._hidden is not NEVER)
        shader.define(SCAN_LANES=32 if self._quad.count.high < threads else threads)
        return shader

    def _heights(self, rows: int) -> list[int]:
        """The multiples of a tile's least height that leave a large GPU busy, tallest first."""
        return [times for times in (4, 2) if self._tiles(rows * times).high >= _BUSY_WORKGROUPS] + [1]

    def by_rows(self) -> Alternative:
        shader = self._shader("rows", _ROW_THREADS)
        depth, width = self._depth.count, self._width.count
        tile = int(ceil_div(width.high, ceil_div(width.high, _MOST_KEPT_WIDTH)))
        keeps_query = self.has_static_head and depth.high <= _MOST_KEPT_DEPTH
        shader.define(TILE_WIDTH=tile, KEPT_DEPTH=depth.high * keeps_query)
        workgroups = ceil_div(self._tiles(1) * ceil_div(width, tile), _ROW_THREADS)
        return Alternative("attention_rows", [Dispatch(shader, workgroups, _ROW_THREADS, flops=self._flops)])

    def tiled(self) -> Iterator[Alternative]:
        depth, width = int(self._depth.count) | 1, int(self._width.count)

        def shared_bytes(threads: int, lanes: int, each: int) -> int:
            rows = threads // lanes * each
            return 16 * (rows * depth + 4 * lanes * max(depth, width)) + 20 * rows * (lanes + 1) + 16

        # A lane needs a texel of the result to work on, and a tile at least 16 rows to repay staging the keys.
        wide = [(_THREADS, 16, each) for each in self._heights(_THREADS // 16)[:-1] or [2]] if width > 8 else []
        shapes = [*wide, *((_THREADS, 8, each) for each in self._heights(_THREADS // 8))]
        shapes.append((64, 8, 1))  # has room for the largest heads: 192 in 32 KiB, and 256 in 48
        fitting = (shape for limit in _SHARED_BYTES for shape in shapes if shared_bytes(*shape) <= limit)
        if (shape := next(fitting, None)) is not None:
            threads, lanes, each = shape
            shader = self._tiled_shader("tiled", threads)
            shader.define(LANES=lanes, ROWS_EACH=each)
            tiles = self._tiles(threads // lanes * each)
            dispatch = Dispatch(shader, tiles, threads, shared_bytes=shared_bytes(*shape), flops=self._flops)
            yield Alternative("attention_tiled", [dispatch], DESKTOPS)

    def on_matrices(self) -> Iterator[Alternative]:
        options, layouts = self._context.options, self._context.layouts
        q, k, v = (self._node.operands[name].value for name in "qkv")
        is_half = all(isinstance(value, Load) and value.tensor.dtype is torch.float16 for value in (q, k, v))
        may_halve = is_half or options.allows_half(self._node.origin)
        if not may_halve or not knows_extension("GL_KHR_cooperative_matrix"):
            return
        in_range = all(isinstance(value, Load) and layouts[value.tensor].dtype is torch.float16 for value in (k, v))
        for side, subgroup, suits in MATRIX_SHAPES:
            sizes = ((tiles, self._matrix_bytes(side, tiles)) for tiles in self._heights(side))
            if (chosen := next((size for size in sizes if size[1] <= _SHARED_BYTES[-1]), None)) is None:
                continue
            (row_tiles, shared), threads = chosen, subgroup * _MATRIX_SUBGROUPS
            shader = self._tiled_shader("matrix", threads)
            shader.define(SIDE=side, SUBGROUPS=_MATRIX_SUBGROUPS, ROW_TILES=row_tiles, SATURATES=not in_range)
            dispatch = Dispatch(shader, self._tiles(side * row_tiles), threads, (), shared, subgroup, self._flops)
            yield Alternative(f"attention_matrix{side}", [dispatch], suits, _MATRIX_FEATURES, (side,) * 3)

    def _matrix_bytes(self, side: int, row_tiles: int) -> int:
        block = _MATRIX_SUBGROUPS * side
        lines = sum(2 * side * int(ceil_div(4 * head.count, side)) + 16 for head in (self._depth, self._width))
        return block * lines + row_tiles * side * ((4 * block + 16) + (2 * block + 16) + 4 * side) + 16

    def decode(self) -> Iterator[Alternative]:
        queries, width = self._loops.query.extent, int(self._width.count)
        guard = queries <= _MOST_DECODE_QUERIES
        if guard == 0 or max(int(self._depth.count), width) > _MOST_DECODE_TEXELS:
            return
        heads = product(extents(self._loops.group)).high
        # Where the count of queries varies, the call that matters has one.
        usual_rows = heads * (queries.static or 1)
        row_tiles = int(ceil_div(usual_rows, _MOST_DECODE_ROWS))
        rows, teams = int(ceil_div(usual_rows, row_tiles)), _THREADS // _DECODE_LANES
        blocks = ceil_div(self._quad.count, teams).high
        wanted = power_of_two_above(ceil_div(_BUSY_WORKGROUPS, self._batch.count.high * row_tiles))
        splits = 1 if blocks <= _MOST_UNSPLIT_BLOCKS else min(blocks, wanted, _MOST_SPLITS)

        shader = self._shader("decode", _THREADS, stores=splits == 1)
        shader.define(LANES=_DECODE_LANES, TILE_ROWS=rows, SPLITS=splits)
        shader.iterations //= splits
        most_queries = min(queries.high, _MOST_DECODE_QUERIES)
        shared, flops = rows * (16 * _THREADS + 8 * teams), self._flops * most_queries // queries.high
        dispatches = [Dispatch(shader, self._tiles(rows) * splits, _THREADS, shared_bytes=shared, flops=flops)]
        if splits > 1:
            element = new_axis(4 * self._batch.count.high * heads * most_queries * splits * (width + 1))
            partials, texel = self._context.scratch([element.extent]), Counter.of([element], 4)
            value = Store.result([element], torch.float32)
            texel_store_hook(shader, "store_partial", partials, indices([element]), 0, value, "vec4", texel=texel)
            combine = self._shader("combine", _ROW_THREADS, loads=False)
            combine.define(SPLITS=splits)
            load_hook(combine, "load_partial", Load(partials, indices([element])), texel=texel)
            dispatches.append(Dispatch(combine, ceil_div(self._tiles(1) * width, _ROW_THREADS), _ROW_THREADS))
        yield Alternative("attention_decode", dispatches, guard=guard)
