"""Matrix products and convolutions: one loop nest, and a shader for each kind of device and shape."""

from __future__ import annotations

from dataclasses import replace

from ..codegen.emitter import ZERO
from ..codegen.shader import Context
from ..index import ceil_div
from ..ir import Call
from ..targets import ADRENO_6XX, ADRENO_7XX, APPLE, MALI, SOFTWARE, TARGETS, Target
from .base import (
    Alternative,
    Counter,
    Dispatch,
    load_hook,
)
from .integer_product import integer_alternatives
from .product import Product
from .selection import cheapest
from .staged_product import few_rows_alternatives, staged_families, with_matrix_twins
from .vector_product import MOST_VECTOR_ROWS, vector_alternatives

_PHONES = (ADRENO_6XX, ADRENO_7XX, MALI, APPLE)
_FEWEST_WIDE_TILE_FLOPS = 10**8  # a software driver runs the wider tile a fifth faster, but is slow to compile it


def contraction_alternatives(node: Call, context: Context) -> list[Alternative]:
    product = _Product(node, context)
    rows = product.row.count
    is_half = product.is_half
    found = vector_alternatives(product)
    if rows.high > MOST_VECTOR_ROWS:
        staged = cheapest(staged_families(product), context, with_floor=False)
        found += with_matrix_twins([*few_rows_alternatives(product), *staged])
        found += integer_alternatives(node, context)
        if is_half:
            found.append(replace(product.registers("gemm_registers_fp16", _PHONES, half=True), features=("Float16",)))
        tile = (7, 4, 8) if product.flops >= _FEWEST_WIDE_TILE_FLOPS and rows.static is not None else (4, 2, 16)
        found.append(product.registers("gemm_shared_weights", (SOFTWARE,), *tile, shared_columns=True))
    return [*found, product.registers("gemm_registers", TARGETS, min(rows.high, 4))]


class _Product(Product):
    def registers(
        self,
        name: str,
        suits: tuple[Target, ...],
        rows: int = 4,
        columns: int = 2,
        threads: int = 64,
        *,
        half: bool = False,
        shared_columns: bool = False,
    ) -> Alternative:
        shader, columns = self.shader("gemm_registers.comp"), min(columns, self.column.count.high)
        tap, depth = Counter.of(self.loops.window), Counter.of([self.loops.depth], 4)
        load_hook(shader, "load_a", self.a, ZERO, batch=self.batch, row=self.row, tap=tap, depth=depth)
        load_hook(shader, "load_b", self.b, ZERO, batch=self.batch, tap=tap, depth=depth, column=self.column)
        self.store_hook(shader)
        shader.define(THREADS=threads, TILE_ROWS=rows, TILE_COLUMNS=columns, HALF=half, SHARED_COLUMNS=shared_columns)
        shader.sizes(TAPS=tap.count, DEPTH=depth.count)
        strips = self.batch.count * ceil_div(self.column.count, columns)
        if shared_columns:
            workgroups = strips * ceil_div(self.row.count, rows * threads)
        else:
            workgroups = ceil_div(strips * ceil_div(self.row.count, rows), threads)
        return Alternative(name, [Dispatch(shader, workgroups, threads, flops=self.flops)], suits)
