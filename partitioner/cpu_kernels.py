"""Finds the nodes on the CPU that ExecuTorch has no kernel for."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from executorch.exir.operator.convert import to_out_variant
from torch.fx import Node

from ..backend.lowering.registry import aten_operator, operator_name

# ExecuTorch rewrites or removes these before it looks for kernels.
_REPLACED = (
    *("aten._assert_scalar", "aten._assert_async", "aten._assert_tensor_metadata", "aten._local_scalar_dense"),
    *("aten.sym_size", "aten.sym_numel", "aten.sym_constrain_range", "aten.sym_constrain_range_for_size"),
)


def _registered_kernels() -> set[str] | None:
    try:
        from executorch.extension.pybindings.portable_lib import _get_operator_names
    except ImportError:  # built without its Python bindings
        return None
    return set(_get_operator_names())


def missing_kernels(nodes: list[Node]) -> Iterator[str]:
    """A warning for each operator, going by the kernels that are registered in this process."""
    operators = {aten_operator(node.target): node for node in reversed(nodes)}
    for operator, node in reversed(operators.items()):
        if lacks_kernel(node):
            name = operator_name(operator)
            yield (
                f"{node.name} stays on the CPU, where ExecuTorch has no kernel for {name}. The program will not "
                "load unless another backend takes that node, or the runtime is built with such a kernel."
            )


def lacks_kernel(node: Node) -> bool:
    operator = aten_operator(node.target)
    if not isinstance(operator, torch._ops.OpOverload) or operator_name(operator).rpartition(".")[0] in _REPLACED:
        return False
    return not _has_kernel(operator)


def _has_kernel(operator: torch._ops.OpOverload) -> bool:
    if (kernels := _registered_kernels()) is None:
        return True
    try:
        schema = to_out_variant(operator)[0]._schema
    except (RuntimeError, AssertionError):  # it has no out variant
        schema = operator._schema
    name = f"{schema.name}.{schema.overload_name}".rstrip(".")
    return name in kernels
