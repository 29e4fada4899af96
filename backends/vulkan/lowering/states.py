"""Which of a program's stored tensors are state, and not constants."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from ..errors import UnsharedState

_WRITTEN_ELSEWHERE = "vulkan_written_elsewhere"
_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def stored_placeholders(program: ExportedProgram) -> Iterator[tuple[str, Node]]:
    """Each parameter, buffer and constant tensor, under the module's name for it."""
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs if spec.kind in _STORED}
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in targets:
            yield str(targets[node.name]), node


def written_states(program: ExportedProgram) -> set[str]:
    return {str(spec.target) for spec in program.graph_signature.output_specs if spec.kind in _MUTATIONS}


def mark_states(program: ExportedProgram, names: Collection[str]) -> None:
    """Other methods write these, so they are no constants here."""
    for target, node in stored_placeholders(program):
        if target in names:
            node.meta[_WRITTEN_ELSEWHERE] = True


def state_names(program: ExportedProgram) -> set[str]:
    marked = {target for target, node in stored_placeholders(program) if node.meta.get(_WRITTEN_ELSEWHERE)}
    return marked | written_states(program)


def cannot_share(name: str, cause: str) -> UnsharedState:
    return UnsharedState(f"share_state cannot share the buffer {name} between methods, because {cause}")
