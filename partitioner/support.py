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
from ..backend.lowering.dim_orders import is_row_major
from ..backend.lowering.host_reads import ASSERTION, element_reads
from ..backend.lowering.nodes import is_functionalized, lower_node
from ..backend.lowering.quantized_ranges import FLOAT64_SCALES
from ..backend.lowering.registry import operator_name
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
        self._folded: dict[Node, Any] = {}  # constants, and float64 scales that are held in 32 bits
        self._host_reads: set[Node] = set()  # integers read from an input's data, and those computed from them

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
        if isinstance(node.target, torch._ops.HigherOrderOperator) and not is_functionalized(node):
            raise Unsupported("control flow runs on the CPU; the nodes inside it may still be delegated")
        is_constant, value = node in self._constants, node.meta.get("val")
        if isinstance(value, SYMBOLIC):
            self._check_scalar(node)
            return
        if operator_name(node.target) == ASSERTION:
            # It must not keep such an integer on the CPU; any other would form a partition with nothing to do.
            if node.args[0] not in self._host_reads:
                raise Unsupported("ExecuTorch removes assertions")
            return
        if operator_name(node.target) == "aten.as_strided_copy.default" and not is_row_major(node.all_input_nodes[0]):
            raise Unsupported("its strides refer to memory that is not row-major")
        is_narrowed = operator_name(node.target) in FLOAT64_SCALES or (
            node.target is operator.getitem and node.args[0] in self._folded
        )
        if not is_constant and node.target is not operator.getitem:
            for role, sources in (("an operand", node.all_input_nodes), ("a result", [] if is_narrowed else [node])):
                for source in sources:
                    if source not in self._constants and source not in self._folded:
                        for choices in representation_sets(source.meta.get("val"), self._sizes, self._options):
                            choices.require(role)
        graph = Graph()
        operands = {source: self._operand(source) for source in node.all_input_nodes}
        result = lower_node(node, operands, graph, self._sizes, self._options)
        if is_constant or is_narrowed:
            self._folded[node] = result
        for lowered in graph.nodes:
            verify_node(lowered)
            for tensor in (*lowered.inputs, lowered.output):
                role = "a constant" if tensor.is_constant else "an intermediate result"
                RepresentationSet(tensor.shape, tensor.dtype, self._options).require(role)

    def _check_scalar(self, node: Node) -> None:
        if node.meta.get("unbacked_bindings"):
            inputs = (source for source in node.graph.find_nodes(op="placeholder") if source not in self._constants)
            if not any(read is node for source in inputs for read, _ in element_reads(source)):
                raise Unsupported("its value depends on a tensor's data")
            self._host_reads.add(node)
        elif self._host_reads.intersection(node.all_input_nodes):
            self._host_reads.add(node)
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
