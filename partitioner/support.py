"""Checks one node by lowering it on its metadata alone."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from ..backend.errors import Unsupported
from ..backend.ir import Graph, Tensor
from ..backend.lowering.nodes import lower_node
from ..backend.lowering.symbols import SYMBOLIC, Sizes
from ..backend.lowering.values import Constant, Stored
from ..backend.options import Options
from ..backend.passes.verify import verify_node
from .filters import Filters
from .representation_sets import RepresentationSet, representation_sets


class Support:
    def __init__(
        self, options: Options, filters: Filters, declared_ranges: Mapping[Any, Any], constants: set[Node]
    ) -> None:
        self._options, self._filters, self._constants = options, filters, constants
        self._sizes = Sizes(declared_ranges, knows_all=True)
        self._folded: dict[Node, Any] = {}

    def objection(self, node: Node) -> str | None:
        """Why the node must stay on the CPU. Ask in graph order."""
        is_scalar = isinstance(node.meta.get("val"), SYMBOLIC)
        if node.target is not operator.getitem and not is_scalar and (reason := self._filters.objection(node)):
            return reason
        try:
            self._check(node)
        except Unsupported as refusal:
            return str(refusal)
        except Exception as error:
            if self._options.strict:
                raise
            reason = f"internal error: {type(error).__name__}: {error}"
            warnings.warn(f"{node.name} stays on the CPU after an {reason}", stacklevel=2)
            return reason
        return None

    def _check(self, node: Node) -> None:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise Unsupported("control flow runs on the CPU; the nodes inside it may still be delegated")
        is_constant, value = node in self._constants, node.meta.get("val")
        if isinstance(value, SYMBOLIC):
            self._check_scalar(node)
            return
        if not is_constant and node.target is not operator.getitem:
            for role, sources in (("an operand", node.all_input_nodes), ("a result", [node])):
                for source in sources:
                    if source not in self._constants:
                        for choices in representation_sets(source.meta.get("val"), self._sizes, self._options):
                            choices.require(role)
        graph = Graph()
        operands = {source: self._operand(source) for source in node.all_input_nodes}
        result = lower_node(node, operands, graph, self._sizes, self._options)
        if is_constant:
            self._folded[node] = result
        for lowered in graph.nodes:
            verify_node(lowered)
            for tensor in (*lowered.inputs, lowered.output):
                role = "a constant" if tensor.is_constant else "an intermediate result"
                RepresentationSet(tensor.shape, tensor.dtype, self._options).require(role)

    def _check_scalar(self, node: Node) -> None:
        if node.meta.get("unbacked_bindings"):
            raise Unsupported("its value depends on a tensor's data")
        self._sizes.scalar(node.meta["val"])

    def _operand(self, source: Node) -> Any:
        def stand_in(value: Any) -> Any:
            if isinstance(value, SYMBOLIC):
                return self._sizes.scalar(value)
            if not isinstance(value, torch.Tensor):
                return value
            shape = self._sizes.shape(value)
            if source in self._constants:
                return Constant(source.name, shape, value.dtype, None)
            return Stored(Tensor(source.name, shape, value.dtype))

        if "val" not in source.meta:
            raise Unsupported(f"its operand {source.name} has no metadata")
        return self._folded[source] if source in self._folded else pytree.tree_map(stand_in, source.meta["val"])
