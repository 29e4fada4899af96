"""ExecuTorch's entry to partitioning."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.graph_module import get_control_flow_submodules
from torch.export import ExportedProgram

from ..backend.compiler import OPTIONS_KEY, VulkanAotBackend
from ..backend.lowering.nodes import source_line
from ..backend.lowering.registry import operator_name
from ..backend.lowering.symbols import declared_range
from ..backend.options import Options
from ..backend.rewrites.editor import constant_nodes
from .filters import Filters
from .grouping import boundary_objections, group, own_constants
from .non_core import retarget_non_core
from .ownership import TAG, tag_constants, tag_states
from .report import Declined, Report
from .retarget import retarget_attention
from .support import Support


class VulkanPartitioner(Partitioner):
    """Sends every node that the Vulkan compiler can take to the GPU. `report` lists the others.

    `compile_options` holds fields of `Options`. Operators are given as `OpOverload`s, `EdgeOpOverload`s or
    names; modules as paths, class names or classes.
    """

    def __init__(
        self,
        compile_options: Mapping[str, Any] | None = None,
        operator_blocklist: Iterable[Any] | None = None,
        operator_allowlist: Iterable[Any] | None = None,
        nn_module_blocklist: Iterable[Any] | None = None,
        nn_module_allowlist: Iterable[Any] | None = None,
    ) -> None:
        super().__init__()
        self.options = Options.parse(compile_options)
        self.report = Report()
        self._filters = Filters(operator_blocklist, operator_allowlist, nn_module_blocklist, nn_module_allowlist)
        self._delegation = DelegationSpec(
            VulkanAotBackend.__name__, [CompileSpec(OPTIONS_KEY, self.options.to_bytes())]
        )

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        program = retarget_non_core(exported_program, self.options, self._filters)
        return retarget_attention(program, self.options, self._filters)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        tags: dict[str, DelegationSpec] = {}
        for graph in _graphs(exported_program.graph_module):
            constants = constant_nodes(graph, exported_program)
            for nodes in self._partitions(graph, constants, exported_program.range_constraints):
                tags[tag := f"vulkan_{len(tags)}"] = self._delegation
                for node in nodes:
                    node.meta[TAG] = tag
                self.report.partitions += 1
                self.report.delegated_nodes += sum(node.target is not operator.getitem for node in nodes)
            if graph is exported_program.graph:
                tag_constants(exported_program, constants)
        self.report.notes += tag_states(exported_program)
        for note in _unbounded_dimensions(exported_program):
            self.report.notes.append(note)
            warnings.warn(note, stacklevel=2)
        return PartitionResult(exported_program, tags)

    def _partitions(
        self, graph: torch.fx.Graph, constants: set[torch.fx.Node], ranges: Mapping[Any, Any]
    ) -> list[list[torch.fx.Node]]:
        support = Support(self.options, self._filters, ranges, constants)
        objections = ((node, support.objection(node)) for node in graph.nodes if node.op == "call_function")
        declined = {node: reason for node, reason in objections if reason is not None}

        def check(nodes: list[torch.fx.Node]) -> dict[torch.fx.Node, str]:
            # A constant that is computed elsewhere arrives at run time, so its readers cannot be folded after all.
            own = own_constants(nodes, constants)
            again, foreign = Support(self.options, self._filters, ranges, own), constants - own
            readers = ((node, again.objection(node)) for node in nodes if foreign.intersection(node.all_input_nodes))
            refused = {node: reason for node, reason in readers if reason is not None}
            return refused or boundary_objections(nodes, constants, ranges, self.options)

        partitions = group(graph, declined, constants, check)
        for node in graph.nodes:
            name = operator_name(node.target)
            if node in declined and name not in ("getitem", "executorch_call_delegate"):
                self.report.declined.append(Declined(node.name, name, declined[node], source_line(node)))
        return partitions


def _graphs(module: torch.fx.GraphModule) -> Iterator[torch.fx.Graph]:
    yield module.graph
    for _, body, _ in get_control_flow_submodules(module):
        yield from _graphs(body)


def _unbounded_dimensions(program: ExportedProgram) -> Iterator[str]:
    for node in program.graph.find_nodes(op="placeholder"):
        for dim, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and declared_range(size, program.range_constraints)[1] is None:
                yield (
                    f"dimension {dim} of {node.name} has no upper bound, so the example's size, {size.node.hint}, "
                    "is the largest that will run. Export it with Dim(..., max=...)."
                )
