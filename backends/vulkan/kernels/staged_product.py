"""Products that stage tiles of both operands in shared memory, for desktop GPUs."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..codegen.glslang import knows_extension
from ..codegen.shader import Shader
from ..expr import FLOAT, Load
from ..index import Index, as_index, ceil_div, indices, minimum, new_axis
from ..ir import Store
from ..targets import DISCRETE, INTEGRATED, Target
from . import estimate
from .base import MATRIX_SHAPES, Alternative, Counter, Dispatch, load_hook, texel_store_hook
from .product import Product
from .selection import Family, cheapest
from .staged_loads import staging_hook

_FEW_ROWS = 96
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_SHORTEST_SLICE = 128  # of depth; a shorter one does not pay for the dispatch that adds the slices up
_COMBINE_THREADS = 128
_ADDRESS_REGISTERS = 24  # of an invocation, beside its sums and factors


@dataclass(frozen=True)
class Tile:
    """In elements. The grid is of invocations, or for cooperative matrices of subgroups."""

    rows: int
    columns: int
    depth: int
    grid_rows: int
    grid_columns: int

    @property
    def cells(self) -> int:
        return self.grid_rows * self.grid_columns

    @property
    def staged_elements(self) -> int:
        return self.depth * (self.rows + self.columns)


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    splits: int

    def __str__(self) -> str:
        return f"{self.tile.rows}x{self.tile.columns}" + (f"_split{self.splits}" if self.splits > 1 else "")


def staged_families(product: Product, most_rows: int | None = None) -> list[Family[Any]]:
    """With `most_rows` they are tiled, and guarded, for calls with no more rows than that."""
    has_matrices = product.is_half and knows_extension("GL_KHR_cooperative_matrix")
    return [family(product, most_rows) for family in (MatrixProduct, SharedProduct)[0 if has_matrices else 1 :]]


def few_rows_alternatives(product: Product) -> list[Alternative]:
    """A tile that suits the upper bound would leave most of a large GPU idle on a short prompt."""
    rows = product.row.count
    if rows.low > _FEW_ROWS or rows.high < 4 * _FEW_ROWS:
        return []
    return cheapest(staged_families(product, _FEW_ROWS), product.context, with_floor=False)


def with_matrix_twins(alternatives: Sequence[Alternative]) -> list[Alternative]:
    """Follows each that uses gemm_matrix.comp with the same SPIR-V, specialised so that lavapipe can execute it."""
    (side, subgroup, _), (twin_side, twin_subgroup, twin_suits) = MATRIX_SHAPES

    def specialised(dispatch: Dispatch) -> Dispatch:
        if dispatch.shader.file != MatrixProduct.file:
            return dispatch
        threads = dispatch.threads // subgroup * twin_subgroup
        return replace(
            dispatch, threads=threads, specialization=(twin_side, threads, threads), subgroup_size=twin_subgroup
        )

    found = []
    for alternative in alternatives:
        found.append(alternative)
        if any(dispatch.shader.file == MatrixProduct.file for dispatch in alternative.dispatches):
            twin = replace(
                alternative,
                name=alternative.name.replace(f"matrix{side}", f"matrix{twin_side}"),
                dispatches=[*map(specialised, alternative.dispatches)],
                suits=twin_suits,
                matrix_shape=(twin_side,) * 3,
            )
            found.append(twin)
    return found


class _StagedProduct(Family[Tiling]):
    """What the shaders of gemm_staging.glsl share."""

    file: str
    tiles: tuple[Tile, ...]
    is_half: bool  # what is staged

    def __init__(self, product: Product, most_rows: int | None) -> None:
        self._product = product
        rows = product.row.count
        self._rows = rows if most_rows is None else minimum(rows, most_rows)
        self._guard = as_index(1) if most_rows is None else rows <= most_rows

    @abstractmethod
    def _threads(self, tile: Tile) -> int: ...

    @abstractmethod
    def _shared_bytes(self, tile: Tile) -> int: ...

    @abstractmethod
    def _multiply_instructions(self, tile: Tile, target: Target) -> float:
        """Of one invocation for one staged tile, with its reads of shared memory."""

    @abstractmethod
    def _alternative(self, tiling: Tiling, dispatch: Dispatch, combine: list[Dispatch]) -> Alternative: ...

    def _registers(self, tile: Tile) -> int:
        staged_words = tile.staged_elements // (2 if self.is_half else 1)
        return (tile.rows * tile.columns + 2 * staged_words) // self._threads(tile) + _ADDRESS_REGISTERS

    def _tile_count(self, tile: Tile) -> Index:
        product = self._product
        return product.batch.count * ceil_div(self._rows, tile.rows) * ceil_div(product.column.count, tile.columns // 4)

    def configurations(self, target: Target) -> Iterator[Tiling]:
        if target not in (INTEGRATED, DISCRETE):
            return
        most_splits = max(4 * self._product.depth.count.high // _SHORTEST_SLICE, 1)
        for tile in self.tiles:
            if self._shared_bytes(tile) <= target.shared_bytes and self._registers(tile) <= target.registers:
                yield from (Tiling(tile, splits) for splits in _SPLITS if splits <= most_splits)

    def cost(self, configuration: Tiling, target: Target) -> float:
        product, tile, splits = self._product, configuration.tile, configuration.splits
        batches, rows = product.batch.count.high, self._rows.high
        columns, depth = 4 * product.column.count.high, 4 * product.depth.count.high
        threads = self._threads(tile)
        workgroups = self._tile_count(tile).high * splits
        steps = math.ceil(depth / splits / tile.depth)
        element_bytes = 2 if product.is_half else 4
        result_bytes = batches * rows * columns * element_bytes
        staging = tile.staged_elements / 4 / threads * (2 * target.load_instructions + 1)
        storing = tile.rows * tile.columns / 4 / threads * 8 * target.load_instructions
        operand_bytes = batches * (rows * product.loops.depth.extent.high + depth * columns) * element_bytes
        cached_bytes = workgroups * steps * tile.staged_elements * element_bytes
        partial_bytes = 4 * splits * batches * rows * columns if splits > 1 else 0
        cache_share = target.bandwidth / target.cache_bandwidth
        seconds = estimate.seconds(
            target,
            workgroups=workgroups,
            threads=threads,
            instructions=(steps + 1) * staging + steps * self._multiply_instructions(tile, target) + storing,
            registers=self._registers(tile),
            moved_bytes=max(operand_bytes + result_bytes, (cached_bytes + partial_bytes) * cache_share),
        )
        return seconds + (target.dispatch_seconds + partial_bytes / target.cache_bandwidth if splits > 1 else 0)

    def emit(self, configuration: Tiling) -> Alternative:
        product, tile, splits = self._product, configuration.tile, configuration.splits
        shader = product.shader(self.file)
        batch, half = product.batch, self.is_half
        staging_hook(shader, "load_a", product.a, None, half=half, batch=batch, row=product.row, depth=product.depth)
        staging_hook(shader, "load_b", product.b, 4, half=half, batch=batch, depth=product.depth, column=product.column)
        shader.define(TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns // 4, TILE_DEPTH=tile.depth // 4)
        shader.define(GRID_ROWS=tile.grid_rows, GRID_COLUMNS=tile.grid_columns)
        slice_depth = ceil_div(product.depth.count, splits * tile.depth // 4) * (tile.depth // 4)
        shader.sizes(DEPTH=product.depth.count, SLICE_DEPTH=slice_depth, SPLITS=splits)
        if splits == 1:
            product.store_hook(shader)
        combine = [self._combine(shader, splits)] if splits > 1 else []
        dispatch = Dispatch(
            shader,
            workgroups=self._tile_count(tile) * splits,
            threads=self._threads(tile),
            shared_bytes=self._shared_bytes(tile),
            flops=product.flops * self._rows.high // max(product.row.count.high, 1),
        )
        return replace(self._alternative(configuration, dispatch, combine), guard=self._guard)

    def _combine(self, shader: Shader, splits: int) -> Dispatch:
        """Makes the shader store its slices, and returns the dispatch that adds them up."""
        product = self._product
        axes = [new_axis(size) for size in (product.batch.count * splits, self._rows, product.column.count * 4)]
        partials = product.context.scratch([axis.extent for axis in axes])
        counters = {"batch": Counter.of(axes[:1]), "row": Counter.of(axes[1:2]), "column": Counter.of(axes[2:], 4)}
        texel_store_hook(shader, "store_out", partials, indices(axes), 2, Store.result(axes, FLOAT), "vec4", **counters)
        combine = product.shader("gemm_combine.comp")
        load_hook(combine, "load_partial", Load(partials, indices(axes)), None, **counters)
        product.store_hook(combine)
        combine.define(THREADS=_COMBINE_THREADS)
        combine.sizes(SPLITS=splits)
        texels = product.batch.count * product.row.count * product.column.count
        return Dispatch(combine, ceil_div(texels, _COMBINE_THREADS), _COMBINE_THREADS)


class SharedProduct(_StagedProduct):
    """In fp32, with a tile of registers for each invocation."""

    file = "gemm_shared.comp"
    tiles = (Tile(128, 128, 16, 16, 16), Tile(64, 64, 32, 8, 16), Tile(128, 32, 16, 16, 8), Tile(32, 32, 32, 16, 8))
    is_half = False

    def _threads(self, tile: Tile) -> int:
        return tile.cells

    def _shared_bytes(self, tile: Tile) -> int:
        return 4 * tile.staged_elements

    def _multiply_instructions(self, tile: Tile, target: Target) -> float:
        rows, columns = tile.rows // tile.grid_rows, tile.columns // tile.grid_columns
        return tile.depth * (rows * columns + (rows + columns) / 4 * target.load_instructions)

    def _alternative(self, tiling: Tiling, dispatch: Dispatch, combine: list[Dispatch]) -> Alternative:
        return Alternative(f"gemm_shared_{tiling}", [dispatch, *combine])


class MatrixProduct(_StagedProduct):
    """On cooperative matrices: fp16 factors, fp32 sums."""

    file = "gemm_matrix.comp"
    tiles = (
        Tile(128, 128, 32, 2, 4),
        Tile(64, 64, 64, 2, 2),
        Tile(128, 32, 32, 4, 1),
        Tile(32, 64, 64, 2, 2),
        Tile(32, 32, 64, 2, 2),
    )
    is_half = True
    _side, _subgroup, _ = MATRIX_SHAPES[0]

    def features(self, configuration: Tiling) -> tuple[str, ...]:
        return "Float16", "CooperativeMatrix"

    def _threads(self, tile: Tile) -> int:
        return tile.cells * self._subgroup

    def _shared_bytes(self, tile: Tile) -> int:
        staged = tile.rows * (tile.depth + 8) + tile.depth * (tile.columns + 8)
        return 2 * staged + 4 * tile.cells * self._side**2

    def _multiply_instructions(self, tile: Tile, target: Target) -> float:
        rows, columns = tile.rows // tile.grid_rows, tile.columns // tile.grid_columns
        reads = (rows + columns) / 8 * target.load_instructions
        return tile.depth * (rows * columns / target.matrix_rate + reads) / self._subgroup

    def _alternative(self, tiling: Tiling, dispatch: Dispatch, combine: list[Dispatch]) -> Alternative:
        specialization = (self._side, dispatch.threads, dispatch.threads)
        dispatch = replace(dispatch, specialization=specialization, subgroup_size=self._subgroup)
        return Alternative(f"gemm_matrix{self._side}_{tiling}", [dispatch, *combine], matrix_shape=(self._side,) * 3)
