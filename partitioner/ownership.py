"""Which partition keeps each weight and each mutable buffer."""

from __future__ import annotations

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from ..backend.lowering.host_reads import element_reads

TAG = "delegation_tag"


def tag_constants(program: ExportedProgram, constants: set[Node]) -> None:
    """ExecuTorch duplicates a constant that has users on both sides of a partition's boundary."""
    for node in program.graph.find_nodes(op="placeholder"):
        tags = [user.meta[TAG] for user in node.users if TAG in user.meta]
        if node in constants and tags and all(user.op != "output" for user in node.users):
            node.meta[TAG] = tags[0]


def tag_states(program: ExportedProgram) -> list[str]:
    """Give a partition each buffer that it alone reads and writes. Returns a note on each that the host keeps."""
    signature = program.graph_signature
    results = program.graph.output_node().args[0]
    placeholders = {
        signature.inputs_to_buffers.get(node.name): node for node in program.graph.find_nodes(op="placeholder")
    }
    notes = []
    for spec, value in zip(signature.output_specs, results, strict=True):
        if spec.kind is not OutputKind.BUFFER_MUTATION or (buffer := placeholders.get(spec.target)) is None:
            continue
        tags = {node.meta.get(TAG) for node in (value, *buffer.users)}
        buffer.meta["et_init_buffer"] = True  # if the host keeps it, ExecuTorch would leave out its first value
        if tags == {None}:
            continue
        if results.count(value) > 1 or buffer in results:
            cause = "its value is also a result"
        elif len(tags) > 1 or value.op == "placeholder":
            cause = "it is used outside one partition"
        elif any(user.op != "output" and user.meta.get(TAG) not in tags for user in value.users):
            cause = "its new value is read outside its partition"
        elif any(TAG in read.meta for read, _ in element_reads(buffer)):
            cause = "the host takes a number from it"
        elif not buffer.users:
            cause = "nothing reads it"
        else:
            buffer.meta[TAG] = tags.pop()
            continue
        notes.append(f"the buffer {spec.target} stays on the host and is copied on every call, because {cause}")
    return notes
