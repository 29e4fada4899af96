"""The compiler's driver, and ExecuTorch's entry to it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from .assembler import Assembler
from .ir import Graph
from .lowering.program import lower_program
from .options import Options
from .passes.attention import fuse_attention
from .passes.binding import copy_excess_operands
from .passes.cleanup import remove_result_copies
from .passes.fusion import fuse
from .passes.in_place import update_in_place
from .passes.quantized import read_quantized_activations
from .passes.representations import assign_representations
from .passes.schedule import schedule
from .passes.splits import group_splits
from .passes.verify import verify
from .rewrites import rewrite
from .serialize import serialize
from .targets import Target

OPTIONS_KEY = "options"


class VulkanAotBackend(BackendDetails):
    """ExecuTorch finds a backend by the name of its class."""

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        given = next((spec.value for spec in compile_specs if spec.key == OPTIONS_KEY), b"{}")
        options = Options.from_bytes(given)
        return assemble(optimized_graph(edge_program, options), options)


def _run(step: Callable[..., Any], graph: Graph, *args: Any) -> Any:
    result = step(graph, *args)
    verify(graph, step.__name__)
    return result


def optimized_graph(program: ExportedProgram, options: Options) -> Graph:
    """The part of compiling that all plans share. It rewrites `program`."""
    if options.fuse:
        rewrite(program, options)
    graph = lower_program(program, options)
    verify(graph, "lowering")
    _run(remove_result_copies, graph)
    if options.fuse:
        _run(fuse_attention, graph)
        _run(read_quantized_activations, graph)
        _run(fuse, graph)
    _run(copy_excess_operands, graph)
    return graph


def _targets_by_storage(options: Options) -> dict[str, tuple[Target, ...]]:
    """Buffers first: a device with no plan of its own takes the first that fits."""
    groups: dict[str, tuple[Target, ...]] = {}
    for target in options.chosen_targets:
        storage = options.storage_type_override or target.storage
        groups[storage] = (*groups.get(storage, ()), target)
    return dict(sorted(groups.items()))


def assemble(graph: Graph, options: Options) -> PreprocessResult:
    assembler, handles = Assembler(graph, options), {}
    for storage, targets in _targets_by_storage(options).items():
        planned = copy.copy(graph)
        planned.states = dict(graph.states)
        layouts = _run(assign_representations, planned, options, storage)
        owners = _run(update_in_place, planned, layouts)
        _run(group_splits, planned, layouts, owners)
        waves = _run(schedule, planned, layouts, owners)
        assembler.add_plan(storage, storage, targets, planned, waves, layouts, owners)
        handles.update(
            {node.origin.name: node.origin.debug_handles for node in planned.nodes if node.origin.debug_handles}
        )
    return PreprocessResult(serialize(assembler.finish()), handles, assembler.weights.finish())
