"""Chooses the dtype in which each tensor is stored."""

from __future__ import annotations

import torch

from ..expr import Expr, Load, Op
from ..ir import Call, Graph, Tensor, Update
from ..options import Options

# Only the tensors around these are worth halving. The rest, such as a norm's squares and sums, could overflow.
_HALF_KERNELS = ("contraction", "depthwise", "attention")
_SMALLEST_HALF_CONSTANT = 4096  # elements; biases and the like keep their precision


def update_chains(graph: Graph) -> dict[Tensor, Tensor]:
    """For each tensor that may share memory with earlier ones by being updated in place, the first of them."""
    first: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if isinstance(node, Update):
            first[node.output] = first.setdefault(node.base, node.base)
    for state, value in graph.states.items():
        first.setdefault(state, state)
        first.setdefault(value, state)
    return first


def _may_be_huge(epilogue: Expr) -> bool:
    """Whether it squares or exponentiates, as the start of a norm or a softmax does."""
    return any(
        op.name in ("pow", "exp") or (op.name == "multiply" and op.args[0] is op.args[1]) for op in epilogue.walk(Op)
    )


def half_tensors(graph: Graph, options: Options) -> set[Tensor]:
    """The fp32 tensors that are stored as fp16."""
    if not options.force_fp16:
        return set()
    half: set[Tensor] = set()
    exact = {*graph.input_tensors, *graph.output_tensors}
    for node in graph.nodes:
        if not options.is_half(node.origin.module):
            exact.update((*node.inputs, node.output))
        half.update(tensor for tensor in node.inputs if tensor.is_constant and tensor.numel >= _SMALLEST_HALF_CONSTANT)
        if isinstance(node, Call) and node.kernel in _HALF_KERNELS:
            half.update(load.tensor for operand in node.operands.values() for load in operand.value.walk(Load))
            if not _may_be_huge(node.store.value):
                half.add(node.output)
        if isinstance(node, Call) and node.kernel == "attention":
            # A mask of -1e9 must still swallow the score that it is added to.
            exact.update(load.tensor for load in node.operands["score"].value.walk(Load))
    first = update_chains(graph)
    half_chains, exact_chains = ({first[tensor] for tensor in group if tensor in first} for group in (half, exact))
    half.update(tensor for tensor, chain in first.items() if chain in half_chains)
    exact.update(tensor for tensor, chain in first.items() if chain in exact_chains)
    return {tensor for tensor in half - exact if tensor.dtype is torch.float32}
