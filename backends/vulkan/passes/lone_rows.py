"""Lets a product of one row compute its own operand: a norm, a gated activation, a quantization.

With one row that is less work than a dispatch, even though each workgroup repeats it. With more rows it is not, so
where the count varies the maps stay, and run only then.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import partial

from ..access import row_folds
from ..expr import Expr, Fold, Load, Lookup
from ..index import Index, extents, product
from ..ir import Call, Graph, Map, Node, Origin, Tensor
from ..kernels.lone_row import LoneRow, row_axes
from ..options import FLOOR_STORAGE_BUFFERS
from .binding import fewest_bindings, possible_states
from .cost import arithmetic, points
from .fusion import MOST_INPUTS, value_at

_MOST_MAPS = 8
_MOST_FOLDS = 4
_MOST_ARITHMETIC = 160
_MOST_LOADS = 24
_SHORTEST_ROW = 32


def fuse_lone_rows(graph: Graph) -> None:
    maps = {node.output: node for node in graph.nodes if isinstance(node, Map) and node.output not in graph.results}
    readers = {tensor: [graph.nodes[at] for at in positions] for tensor, positions in graph.readers().items()}
    states = possible_states(graph)
    needed_when: dict[Tensor, Index] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes.append(node)
        if not (isinstance(node, Call) and _may_have_one_row(node)):
            continue
        fused, prologue = _with_prologue(node, maps, readers, states)
        if prologue:
            has_several = product(extents(row_axes(node))) > 1
            needed_when.update(dict.fromkeys((part.output for part in prologue), has_several))
            nodes[-1] = LoneRow(fused.origin, node.output, fused, None if has_several == 0 else node)
    graph.nodes = [node for node in nodes if needed_when.get(node.output) != 0]
    graph.needed_when = needed_when


def _may_have_one_row(node: Call) -> bool:
    if node.kernel != "contraction" or node.attributes.window:
        return False
    return product(extents(row_axes(node))).low <= 1 and node.attributes.depth.extent.high >= _SHORTEST_ROW


def _with_prologue(
    node: Call, maps: Mapping[Tensor, Map], readers: Mapping[Tensor, list[Node]], states: set[Tensor]
) -> tuple[Call, list[Map]]:
    """The product with as many maps in it as pay, and those maps. Nothing else reads them."""
    best: tuple[Call, list[Map]] = (node, [])
    fused, prologue = node, list[Map]()
    while len(prologue) < _MOST_MAPS:
        sources = (maps[load.tensor] for load in fused.operands["a"].value.walk(Load) if load.tensor in maps)
        own = (part for part in sources if all(reader in (node, *prologue) for reader in readers[part.output]))
        if (part := next(own, None)) is None:
            break
        prologue = [*prologue, part]
        fused = fused.replace_loads(part.output, partial(value_at, part))
        if _suits_kernel(fused, node, states):
            best = dataclasses.replace(fused, origin=_origin(node, prologue)), prologue
    return best


def _origin(node: Call, prologue: list[Map]) -> Origin:
    origin = node.origin
    for part in prologue:
        origin = origin.after(part.origin)
    return dataclasses.replace(origin, needs_fp32=node.origin.needs_fp32)


def _suits_kernel(fused: Call, node: Call, states: set[Tensor]) -> bool:
    row, rows, depth = fused.operands["a"].value, row_axes(node), node.attributes.depth
    folds = row_folds(row, rows)
    is_staged = set(folds) == {fold for term in fused.terms for fold in term.walk(Fold)}
    return (
        is_staged
        and fused.operands["b"].value is node.operands["b"].value
        and len(folds) <= _MOST_FOLDS
        and all(points(fold.over) <= depth.extent.high for fold in folds)
        and _is_modest(row)
        and len(fused.inputs) <= MOST_INPUTS
        and fewest_bindings(fused, states) <= FLOOR_STORAGE_BUFFERS
    )


def _is_modest(row: Expr) -> bool:
    return arithmetic(row) <= _MOST_ARITHMETIC and len(set(row.walk(Load))) <= _MOST_LOADS and not row.contains(Lookup)
