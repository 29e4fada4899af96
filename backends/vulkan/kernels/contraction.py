"""Matrix products and convolutions: one loop nest, and a shader for each kind of device and shape."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..access import loads_whole_texels, vector_dimension
from ..codegen.emitter import ZERO, Emitter, Run
from ..codegen.glslang import knows_extension
from ..codegen.shader import Context, Shader
from ..expr import FLOAT, Choose, Expr, Load
from ..index import Index, as_index, ceil_div, indices, minimum, new_axis
from ..ir import Call, Store
from ..targets import ADRENO_6XX, ADRENO_7XX, DESKTOPS, MALI, SOFTWARE, TARGETS, Target
from ..term import substitute
from .base import (
    MATRIX_SHAPES,
    Alternative,
    Counter,
    Dispatch,
    axes_by_name,
    bind,
    load_hook,
    signature,
    texel_store_hook,
)
from .contraction_tiles import FP32, MATRIX, Family, Tiling, ranked_tilings
from .integer_product import integer_alternatives
from .product import Product
from .vector_product import MOST_VECTOR_ROWS, vector_alternatives

_PHONES = (ADRENO_6XX, ADRENO_7XX, MALI)
_FEW_ROWS = 96
_FEWEST_TUNED_FLOPS = 1 << 24  # a smaller product is all overhead, so a second tile would only add to the file
_FEWEST_WIDE_TILE_FLOPS = 10**8  # a software driver runs the wider tile a fifth faster, but is slow to compile it


def contraction_alternatives(node: Call, context: Context) -> list[Alternative]:
    product = _Product(node, context)
    rows = product.row.count
    is_half = product.is_half
    found = vector_alternatives(product)
    if rows.high > MOST_VECTOR_ROWS:
        has_matrices = is_half and knows_extension("GL_KHR_cooperative_matrix")
        # A tile that suits the upper bound would leave most of a large GPU idle on a short prompt.
        few = [_Product(node, context, _FEW_ROWS)] if rows.low <= _FEW_ROWS and rows.high >= 4 * _FEW_ROWS else []
        if has_matrices:
            found += [choice for part in (*few, product) for choice in part.matrices(is_tuned=part is product)]
        for part in [product] if has_matrices else [*few, product]:
            found += part.shared(is_tuned=part is product and not has_matrices)
        found += integer_alternatives(node, context)
        if is_half:
            found.append(replace(product.registers("gemm_registers_fp16", _PHONES, half=True), features=("Float16",)))
        tile = (7, 4, 8) if product.flops >= _FEWEST_WIDE_TILE_FLOPS and rows.static is not None else (4, 2, 16)
        found.append(product.registers("gemm_shared_weights", (SOFTWARE,), *tile, shared_columns=True))
    return [*found, product.registers("gemm_registers", TARGETS, min(rows.high, 4))]


class _Product(Product):
    def __init__(self, node: Call, context: Context, most_rows: int | None = None) -> None:
        """With `most_rows`, the staged kernels are tiled, and guarded, for calls with no more rows than that."""
        super().__init__(node, context)
        self.rows = self.row.count if most_rows is None else minimum(self.row.count, most_rows)
        self.guard = as_index(1) if most_rows is None else self.row.count <= most_rows
        self.flops = 32 * (self.batch.count * self.rows * self.column.count * self.depth.count).high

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

    def _tilings(self, family: Family, *, is_tuned: bool) -> list[Tiling]:
        """The best tiling, and for tuning the next best."""
        sizes = (self.batch.count.high, self.rows.high, 4 * self.column.count.high, 4 * self.depth.count.high)
        return ranked_tilings(family, *sizes)[: 2 if is_tuned and self.flops >= _FEWEST_TUNED_FLOPS else 1]

    def shared(self, *, is_tuned: bool) -> list[Alternative]:
        found: list[Alternative] = []
        for tiling in self._tilings(FP32, is_tuned=is_tuned):
            tile, (shader, workgroups, combine) = tiling.tile, self._staged("gemm_shared.comp", tiling, half=False)
            shared = 4 * tile.depth * (tile.rows + tile.columns)
            dispatch = Dispatch(shader, workgroups, tile.grid_rows * tile.grid_columns, (), shared, flops=self.flops)
            name, suits = f"gemm_shared_{tiling.name}", () if found else DESKTOPS
            found.append(Alternative(name, [dispatch, *combine], suits, guard=self.guard))
        return found

    def matrices(self, *, is_tuned: bool) -> list[Alternative]:
        found = []
        for rank, tiling in enumerate(self._tilings(MATRIX, is_tuned=is_tuned)):
            tile, (shader, workgroups, combine) = tiling.tile, self._staged("gemm_matrix.comp", tiling, half=True)
            subgroups = tile.grid_rows * tile.grid_columns
            for side, subgroup, suits in MATRIX_SHAPES:
                threads = subgroups * subgroup
                staged = tile.rows * (tile.depth + 8) + tile.depth * (tile.columns + 8)
                shared = 2 * staged + 4 * subgroups * side * side
                dispatch = Dispatch(shader, workgroups, threads, (side, threads, threads), shared, subgroup, self.flops)
                name, features = f"gemm_matrix{side}_{tiling.name}", ("Float16", "CooperativeMatrix")
                suited = () if rank else suits
                found.append(Alternative(name, [dispatch, *combine], suited, features, (side,) * 3, self.guard))
        return found

    def _staged(self, file: str, tiling: Tiling, *, half: bool) -> tuple[Shader, Index, list[Dispatch]]:
        """A shader of gemm_staging.glsl, its workgroups, and the dispatch that adds up its slices if it has several."""
        shader, tile, splits = self.shader(file), tiling.tile, tiling.splits
        _texels_hook(shader, "load_a", self.a, None, half=half, batch=self.batch, row=self.row, depth=self.depth)
        _texels_hook(shader, "load_b", self.b, 4, half=half, batch=self.batch, depth=self.depth, column=self.column)
        shader.define(TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns // 4, TILE_DEPTH=tile.depth // 4)
        shader.define(GRID_ROWS=tile.grid_rows, GRID_COLUMNS=tile.grid_columns)
        slice_depth = ceil_div(self.depth.count, splits * tile.depth // 4) * (tile.depth // 4)
        shader.sizes(DEPTH=self.depth.count, SLICE_DEPTH=slice_depth, SPLITS=splits)
        tiles = ceil_div(self.row.count, tile.rows) * ceil_div(self.column.count, tile.columns // 4)
        workgroups = tiles * self.batch.count * splits
        if splits == 1:
            self.store_hook(shader)
            return shader, workgroups, []

        axes = [new_axis(size) for size in (self.batch.count * splits, self.rows, self.column.count * 4)]
        partials = self.context.scratch([axis.extent for axis in axes])
        counters = {"batch": Counter.of(axes[:1]), "row": Counter.of(axes[1:2]), "column": Counter.of(axes[2:], 4)}
        texel_store_hook(shader, "store_out", partials, indices(axes), 2, Store.result(axes, FLOAT), "vec4", **counters)
        combine, threads = self.shader("gemm_combine.comp"), 128
        load_hook(combine, "load_partial", Load(partials, indices(axes)), None, **counters)
        self.store_hook(combine)
        combine.define(THREADS=threads)
        combine.sizes(SPLITS=splits)
        texels = self.batch.count * self.row.count * self.column.count
        return shader, workgroups, [Dispatch(combine, ceil_div(texels, threads), threads)]


def _texels_hook(
    shader: Shader, name: str, value: Expr, count: int | None, *, half: bool = False, **counters: Counter
) -> None:
    """A hook that returns an array of `count` texels, or just one; with `half`, each as four packed halves."""
    texel = "uvec2" if half else "vec4"
    result = texel if count is None else f"{texel}[{count}]"
    bound, runs = bind(value, *counters.values())
    with shader.hook(signature(result, name, counters), **axes_by_name(counters)) as hook:
        texels = _stored_halves(hook, bound, runs) if half else None
        if texels is None:
            values = hook.values(bound, *runs, fill=ZERO)
            texels = [hook.quad(FLOAT, values[i : i + 4]) for i in range(0, len(values), 4)]
            texels = [f"encode_float16(saturate_float16({quad}))" if half else quad for quad in texels]
        hook.line(f"return {result}({', '.join(texels)});")


def _stored_halves(hook: Emitter, value: Expr, runs: list[Run]) -> list[str] | None:
    """The texels' own bits, if the value is an fp16 buffer read whole, perhaps with zeros around it."""
    is_padded = isinstance(value, Choose) and value.otherwise is ZERO
    load, inside = (value.then, value.condition) if isinstance(value, Choose) and is_padded else (value, as_index(1))
    *outer, along = runs
    if not isinstance(load, Load) or any(run.axis.extent % 4 != 0 for run in runs):
        return None
    layout = hook.shader.context.layouts[load.tensor]
    is_whole = loads_whole_texels(value, along.axis) and vector_dimension(load.index, along.axis) == layout.packed
    is_plain = layout.is_buffer and layout.dtype is torch.float16 and layout.is_aligned(load.tensor.shape)
    if not (is_whole and is_plain) or any(run.axis in inside.axes for run in outer):
        return None
    if inside != 1:
        zeros = "uvec2[4](uvec2(0), uvec2(0), uvec2(0), uvec2(0))" if outer else "uvec2(0)"
        hook.line(f"if (!({hook.condition(substitute(inside, {along.axis: along.start}))})) return {zeros};")
    (texel,), _ = layout.locate(load.tensor.shape, load.index)
    points = [{run.axis: run.start + lane for run in outer} for lane in range(4 if outer else 1)]
    accessor = hook.shader.accessor(load.tensor)
    return [accessor.read_bits(hook.index(substitute(texel, {**point, along.axis: along.start}))) for point in points]
