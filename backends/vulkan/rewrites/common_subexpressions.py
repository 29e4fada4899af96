"""Computes equal nodes once. Export repeats the views, masks and quantization that several layers share."""

from __future__ import annotations

import operator
from collections.abc import Hashable

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from ..lowering.nodes import origin_of
from ..lowering.registry import aten_operator, is_functional
from .editor import Editor


def merge_equal_nodes(editor: Editor) -> None:
    known: dict[Hashable, Node] = {}
    for node in editor.graph.nodes:
        if node.op == "call_function" and _is_pure(node):
            leaves, structure = pytree.tree_flatten((node.args, node.kwargs))
            # repr tells 1 from 1.0 and True, and 0.0 from -0.0.
            arguments = tuple(leaf if isinstance(leaf, Node) else repr(leaf) for leaf in leaves)
            is_half = editor.options.is_half(origin_of(node).module)
            first = known.setdefault((aten_operator(node.target), arguments, repr(structure), is_half), node)
            if first is not node:
                node.replace_all_uses_with(first)


def _is_pure(node: Node) -> bool:
    target = aten_operator(node.target)
    if not isinstance(target, torch._ops.OpOverload):
        return target is operator.getitem
    if node.meta.get("unbacked_bindings"):  # later sizes name its own symbol
        return False
    return is_functional(target) and torch.Tag.nondeterministic_seeded not in target.tags
