"""Matrix products and convolutions."""

from __future__ import annotations

from dataclasses import dataclass

from ..codegen.emitter import ZERO
from ..codegen.shader import Context, Shader
from ..index import Axis, ceil_div, extents, product
from ..ir import Call
from .base import Alternative, Counter, Dispatch, load_hook, store_hook


@dataclass(frozen=True)
class Contraction:
    """result[batch, rows, column] = sum over window and depth of a[batch, rows, window, depth] * b[batch, window, depth, column]"""

    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    column: Axis
    window: tuple[Axis, ...]
    depth: Axis


def contraction_alternatives(node: Call, context: Context) -> list[Alternative]:
    loops: Contraction = node.attributes
    shader = Shader("gemm_registers.comp", context, node.origin)
    batch, row, tap = Counter.of(loops.batch), Counter.of(loops.rows), Counter.of(loops.window)
    depth, column = Counter.of([loops.depth], 4), Counter.of([loops.column], 4)
    load_hook(shader, "load_a", node.operands["a"].value, ZERO, batch=batch, row=row, tap=tap, depth=depth)
    load_hook(shader, "load_b", node.operands["b"].value, ZERO, batch=batch, tap=tap, depth=depth, column=column)
    store_hook(shader, node, batch=batch, row=row, column=column)
    shader.define(THREADS=64, TILE_ROWS=4, TILE_COLUMNS=2)
    shader.sizes(BATCHES=batch.count, ROWS=row.count, COLUMNS=column.count, TAPS=tap.count, DEPTH=depth.count)
    tiles = batch.count * ceil_div(row.count, 4) * ceil_div(column.count, 2)
    flops = 2 * node.output.numel * product(extents((*loops.window, loops.depth))).high
    return [Alternative("gemm_registers", [Dispatch(shader, ceil_div(tiles, 64), 64, flops=flops)])]
