"""Matrix products and convolutions: one loop nest, and a shader for each kind of device and shape."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from ..access import loads_whole_texels, vector_dimension
from ..codegen.emitter import ZERO, Emitter, Run
from ..codegen.glslang import knows_extension
from ..codegen.shader import Context, Shader
from ..expr import FLOAT, Choose, Expr, Load, Op, apply, dequantized
from ..index import Axis, Index, as_index, ceil_div, indices, minimum, new_axis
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
    power_of_two_above,
    signature,
    store_hook,
    texel_store_hook,
)
from .contraction_tiles import FP32, MATRIX, Family, Tiling, ranked_tilings
from .integer_product import integer_alternatives

_PHONES = (ADRENO_6XX, ADRENO_7XX, MALI)
_MOST_VECTOR_ROWS = 8
_FEW_ROWS = 96
_WIDE_THREADS = 512
_FEWEST_VECTOR_WORKGROUPS = 128
_FEWEST_FOR_LONG_RUNS = 2048  # of depth; such a matrix is bound by bandwidth, which needs more loads in flight
_FEWEST_TUNED_FLOPS = 1 << 24  # a smaller product is all overhead, so a second tile would only add to the file
_FEWEST_WIDE_TILE_FLOPS = 10**8  # a software driver runs the wider tile a fifth faster, but is slow to compile it


@dataclass(frozen=True)
class Contraction:
    """result[batch, rows, column] is the sum over window and depth of a * b.

    a depends on batch, rows, window and depth; b on batch, window, depth and column.
    """

    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    column: Axis
    window: tuple[Axis, ...]
    depth: Axis


def contraction_alternatives(node: Call, context: Context) -> list[Alternative]:
    product = _Product(node, context)
    rows = product.row.count
    is_half = node.output.dtype is torch.float16 or context.options.is_half(node.origin.module)
    found = []
    if rows.low <= 1:
        if product.is_long_and_narrow:
            found.append(replace(product.vector("gemv_wide", 1, rows <= 1, _WIDE_THREADS), suits=DESKTOPS))
        found.append(product.vector("gemv", 1, rows <= 1))
    if rows.high > 1 and rows.low <= _MOST_VECTOR_ROWS:
        found.append(product.vector("gemv_rows", 4, rows <= _MOST_VECTOR_ROWS))
    if rows.high > _MOST_VECTOR_ROWS:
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


class _Product:
    def __init__(self, node: Call, context: Context, most_rows: int | None = None) -> None:
        """With `most_rows`, the staged kernels are tiled, and guarded, for calls with no more rows than that."""
        self.node, self.context = node, context
        self.loops: Contraction = node.attributes
        self.a, self.b = node.operands["a"].value, node.operands["b"].value
        self.batch, self.row = Counter.of(self.loops.batch), Counter.of(self.loops.rows)
        self.column = Counter.of([self.loops.column], 4)
        self.depth = Counter.of((*self.loops.window, self.loops.depth), 4)
        self.rows = self.row.count if most_rows is None else minimum(self.row.count, most_rows)
        self.guard = as_index(1) if most_rows is None else self.row.count <= most_rows
        self.flops = 32 * (self.batch.count * self.rows * self.column.count * self.depth.count).high

    @property
    def is_long_and_narrow(self) -> bool:
        """Whether one row's product needs more invocations a workgroup to fill a large GPU."""
        return self.depth.count.high >= _WIDE_THREADS // 2 and (self.batch.count * self.column.count).high <= 4096

    def _shader(self, file: str) -> Shader:
        shader = Shader(file, self.context, self.node.origin)
        shader.sizes(BATCHES=self.batch.count, ROWS=self.row.count, COLUMNS=self.column.count)
        return shader

    def _store(self, shader: Shader) -> None:
        store_hook(shader, self.node, batch=self.batch, row=self.row, column=self.column)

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
        shader, columns = self._shader("gemm_registers.comp"), min(columns, self.column.count.high)
        tap, depth = Counter.of(self.loops.window), Counter.of([self.loops.depth], 4)
        load_hook(shader, "load_a", self.a, ZERO, batch=self.batch, row=self.row, tap=tap, depth=depth)
        load_hook(shader, "load_b", self.b, ZERO, batch=self.batch, tap=tap, depth=depth, column=self.column)
        self._store(shader)
        shader.define(THREADS=threads, TILE_ROWS=rows, TILE_COLUMNS=columns, HALF=half, SHARED_COLUMNS=shared_columns)
        shader.sizes(TAPS=tap.count, DEPTH=depth.count)
        strips = self.batch.count * ceil_div(self.column.count, columns)
        if shared_columns:
            workgroups = strips * ceil_div(self.row.count, rows * threads)
        else:
            workgroups = ceil_div(strips * ceil_div(self.row.count, rows), threads)
        return Alternative(name, [Dispatch(shader, workgroups, threads, flops=self.flops)], suits)

    def vector(self, name: str, rows: int, guard: Index, threads: int = 128) -> Alternative:
        shader, length = self._shader("gemv.comp"), self.loops.depth.extent
        # A longer run shares its quantized words and scales, but leaves fewer steps to share out.
        runs = (8, 4, 2) if rows == 1 and dequantized(self.b) and length.high >= _FEWEST_FOR_LONG_RUNS else (4, 2)
        run = next((run for run in runs if length % (4 * run) == 0 and length.high >= 64 * run), 1)
        step = Counter.of(self.depth.over, 4 * run)
        b, scale = _apart_from_scale(self.b, step)
        if scale is not None:
            load_hook(shader, "load_scale", scale, batch=self.batch, step=Counter.of([step.axis]), column=self.column)
        _texels_hook(shader, "load_a", self.a, run, batch=self.batch, row=self.row, step=step)
        _texels_hook(shader, "load_b", b, 4 * run, batch=self.batch, step=step, column=self.column)
        self._store(shader)
        # At least 32 bytes of each row of weights, and no more slices than there are steps.
        wide = power_of_two_above(self.column.count.high * self.batch.count.high // (2 * _FEWEST_VECTOR_WORKGROUPS))
        columns = min(max(wide, 4, threads // power_of_two_above(step.count)), 16)
        shader.define(THREADS=threads, TILE_ROWS=rows, TILE_COLUMNS=columns, RUN=run, SCALED=scale is not None)
        shader.sizes(STEPS=step.count)
        workgroups = self.batch.count * ceil_div(self.row.count, rows) * ceil_div(self.column.count, columns)
        flops = self.flops * min(self.row.count.high, rows) // max(self.row.count.high, 1)
        dispatch = Dispatch(shader, workgroups, threads, shared_bytes=16 * rows * threads, flops=flops)
        return Alternative(name, [dispatch], guard=guard)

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
        shader, tile, splits = self._shader(file), tiling.tile, tiling.splits
        _texels_hook(shader, "load_a", self.a, None, half=half, batch=self.batch, row=self.row, depth=self.depth)
        _texels_hook(shader, "load_b", self.b, 4, half=half, batch=self.batch, depth=self.depth, column=self.column)
        shader.define(TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns // 4, TILE_DEPTH=tile.depth // 4)
        shader.define(GRID_ROWS=tile.grid_rows, GRID_COLUMNS=tile.grid_columns)
        slice_depth = ceil_div(self.depth.count, splits * tile.depth // 4) * (tile.depth // 4)
        shader.sizes(DEPTH=self.depth.count, SLICE_DEPTH=slice_depth, SPLITS=splits)
        tiles = ceil_div(self.row.count, tile.rows) * ceil_div(self.column.count, tile.columns // 4)
        workgroups = tiles * self.batch.count * splits
        if splits == 1:
            self._store(shader)
            return shader, workgroups, []

        axes = [new_axis(size) for size in (self.batch.count * splits, self.rows, self.column.count * 4)]
        partials = self.context.scratch([axis.extent for axis in axes])
        counters = {"batch": Counter.of(axes[:1]), "row": Counter.of(axes[1:2]), "column": Counter.of(axes[2:], 4)}
        texel_store_hook(shader, "store_out", partials, indices(axes), 2, Store.result(axes, FLOAT), "vec4", **counters)
        combine, threads = self._shader("gemm_combine.comp"), 128
        load_hook(combine, "load_partial", Load(partials, indices(axes)), None, **counters)
        self._store(combine)
        combine.define(THREADS=threads)
        combine.sizes(SPLITS=splits)
        texels = self.batch.count * self.row.count * self.column.count
        return shader, workgroups, [Dispatch(combine, ceil_div(texels, threads), threads)]


def _apart_from_scale(weight: Expr, step: Counter) -> tuple[Expr, Expr | None]:
    """A quantized weight without its scale, and that scale, if it is the same throughout a step."""
    if not isinstance(weight, Op) or dequantized(weight) is None:
        return weight, None
    integer, zero, scale = weight.args
    bound, (run,) = bind(scale, step)
    first, *others = {substitute(bound, {run.axis: run.start + lane}) for lane in range(run.count)}
    return (weight, None) if others else (apply("dequantize", integer, zero, 1), first)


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
