"""Chooses the tile, and the split of the depth, for the kernels that stage tiles in shared memory.

The model describes a large desktop GPU. Its figures are estimates from data sheets; a tuning file overrides them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

_CORES = 128
_RESIDENT_THREADS = 512  # per core, at these kernels' use of registers
_STEP_LATENCY = 0.5e-6  # seconds to fetch and stage one tile
_DISPATCH_LATENCY = 3e-6
_CACHE_BANDWIDTH = 2e12
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class Tile:
    """In elements. The grid is of invocations, or for cooperative matrices of subgroups."""

    rows: int
    columns: int
    depth: int
    grid_rows: int
    grid_columns: int


@dataclass(frozen=True)
class Family:
    tiles: Sequence[Tile]
    threads_per_cell: int  # of the grid
    core_flops: float
    # A tile's multiplications per staged element at which it reaches half of that rate.
    half_rate_reuse: float


FP32 = Family(
    [Tile(128, 128, 16, 16, 16), Tile(64, 64, 32, 8, 16), Tile(128, 32, 16, 16, 8), Tile(32, 32, 32, 16, 8)],
    1,
    4e11,
    20,
)
MATRIX = Family(
    [
        Tile(128, 128, 32, 2, 4),
        Tile(64, 64, 64, 2, 2),
        Tile(128, 32, 32, 4, 1),
        Tile(32, 64, 64, 2, 2),
        Tile(32, 32, 64, 2, 2),
    ],
    32,
    5e12,
    100,
)


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    splits: int

    @property
    def name(self) -> str:
        return f"{self.tile.rows}x{self.tile.columns}" + (f"_split{self.splits}" if self.splits > 1 else "")


def ranked_tilings(family: Family, batches: int, rows: int, columns: int, depth: int) -> list[Tiling]:
    """Each tile with its best split, quickest first."""

    def seconds(tiling: Tiling) -> float:
        tile, splits = tiling.tile, tiling.splits
        workgroups = batches * math.ceil(rows / tile.rows) * math.ceil(columns / tile.columns) * splits
        per_core = math.ceil(workgroups / _CORES)
        resident = _RESIDENT_THREADS // (tile.grid_rows * tile.grid_columns * family.threads_per_cell)
        reuse = tile.rows * tile.columns / (tile.rows + tile.columns)
        multiply = 2 * tile.rows * tile.columns * tile.depth * (1 + family.half_rate_reuse / reuse) / family.core_flops
        step = max(per_core * multiply, math.ceil(per_core / resident) * (_STEP_LATENCY + multiply / 2))
        combine = _DISPATCH_LATENCY + 8 * splits * batches * rows * columns / _CACHE_BANDWIDTH if splits > 1 else 0
        return (1 + math.ceil(depth / splits / tile.depth)) * step + combine

    return sorted(
        (min((Tiling(tile, splits) for splits in _SPLITS), key=seconds) for tile in family.tiles), key=seconds
    )
