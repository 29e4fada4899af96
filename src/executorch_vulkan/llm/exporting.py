"""From a Hugging Face causal model to a .pte."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from executorch_vulkan.backend.errors import UnsharedState
from executorch_vulkan.llm.generator import SAMPLING_METHOD


class _Step(torch.nn.Module):
    """From some tokens and the position of the first, the logits after the last: what ExecuTorch's runner expects."""

    def __init__(self, model: Any, context: int) -> None:
        from executorch_vulkan.llm.caches import Caches

        super().__init__()
        self.model, self.context, self.ends = model, context, _end_tokens(model)
        self.caches = Caches(model, context)

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        positions = position + torch.arange(tokens.shape[1])
        # With no token to end on, a call past the context can only fail.
        slots = positions.clamp(max=self.context) if self.ends else positions + (positions >= self.context)
        outputs = self.model(
            input_ids=tokens,
            position_ids=positions.clamp(max=self.context - 1)[None],
            cache=self.caches(position[0], slots),
            use_cache=True,
        )
        logits = outputs.logits[:, 0]
        if not self.ends:
            return logits
        # ExecuTorch's runner takes a chunk below the context for a sliding window, and would never stop.
        is_past_context = position + tokens.shape[1] > self.context
        return logits.masked_fill(is_past_context & (torch.arange(logits.shape[1]) != self.ends[0]), -torch.inf)


class _SamplingStep(_Step):
    def forward(self, tokens: torch.Tensor, position: torch.Tensor, *settings: torch.Tensor) -> torch.Tensor:
        from executorch_vulkan.backend.lowering.token_sampling import SAMPLE

        return SAMPLE(super().forward(tokens, position), *settings, position + tokens.shape[1])


def _end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def _last_token(_head: torch.nn.Module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
    return (inputs[0][:, -1:],)


@contextmanager
def _traceable(model: Any) -> Iterator[None]:
    hook = model.get_output_embeddings().register_forward_pre_hook(_last_token)
    experts = model.config._experts_implementation
    model.set_experts_implementation("batched_mm")  # the others have shapes that depend on the routing
    try:
        with torch.no_grad():
            yield
    finally:
        hook.remove()
        model.set_experts_implementation(experts)


def _trace(kind: type[_Step], model: Any, context: int, chunk: int, *settings: torch.Tensor) -> ExportedProgram:
    if not 2 <= chunk < context:
        raise ValueError(f"chunk must be at least 2 and below the context of {context}, not {chunk}")
    inputs = torch.zeros((1, 2), dtype=torch.int64), torch.zeros(1, dtype=torch.int64), *settings
    shapes = torch.export.ShapesCollection()
    shapes[inputs[0]] = {1: torch.export.Dim("tokens", min=1, max=chunk)}
    with _traceable(model.eval()):
        return torch.export.export(kind(model, context), inputs, dynamic_shapes=shapes)


def trace(model: Any, context: int, chunk: int) -> ExportedProgram:
    """One graph for prefill and decode, with a cache of `context` tokens. A call takes up to `chunk` of them."""
    return _trace(_Step, model, context, chunk)


def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    context: int = 2048,
    chunk: int = 128,
    options: Mapping[str, Any] | None = None,
    partitioner: Any = None,
    sampling: bool = True,
) -> Any:
    """Writes a .pte, with the metadata that ExecuTorch's LLM runner reads. Returns the partitioner, for its report.

    With `sampling`, a second method draws the next token on the GPU. It is left out if `partitioner` is given, or if
    the two methods cannot share their caches. The report is that of `forward`.
    """
    from executorch_vulkan import VulkanPartitioner

    options = options or {}
    if sampling and partitioner is None and options.get("share_state", True):
        try:
            return _export_with_sampling(model, path, context, chunk, {**options, "share_state": True})
        except UnsharedState as error:
            warnings.warn(f"tokens will be drawn on the CPU: {error}", stacklevel=2)
    partitioner = partitioner or VulkanPartitioner(options)
    _write({"forward": (trace(model, context, chunk), partitioner)}, _metadata(model, context, chunk), path)
    return partitioner


def _export_with_sampling(
    model: Any, path: str | os.PathLike[str], context: int, chunk: int, options: dict[str, Any]
) -> Any:
    from executorch_vulkan import VulkanPartitioner

    partitioner = VulkanPartitioner(options)
    settings = torch.ones(1), torch.tensor([0]), torch.ones(1), torch.tensor([0])
    if calls := options.get("fp16_calibration"):
        options = {**options, "fp16_calibration": [(*call, *settings) for call in calls]}
    methods = {
        "forward": (trace(model, context, chunk), partitioner),
        SAMPLING_METHOD: (_trace(_SamplingStep, model, context, chunk, *settings), VulkanPartitioner(options)),
    }
    _write(methods, _metadata(model, context, chunk), path)
    return partitioner


def _metadata(model: Any, context: int, chunk: int) -> dict[str, Any]:
    metadata = {
        "get_max_context_len": context,
        "get_max_seq_len": chunk,
        "get_vocab_size": model.get_output_embeddings().weight.shape[0],
        "get_bos_id": model.generation_config.bos_token_id,
        "get_eos_ids": _end_tokens(model) or None,
        "use_kv_cache": True,
        "enable_dynamic_shape": True,
    }
    return {name: value for name, value in metadata.items() if value is not None}


def _write(
    methods: Mapping[str, tuple[ExportedProgram, Any]], metadata: dict[str, Any], path: str | os.PathLike[str]
) -> None:
    """`methods` has each one's program and partitioner."""
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    edge = to_edge_transform_and_lower(
        {name: program for name, (program, _) in methods.items()},
        partitioner={name: [partitioner] for name, (_, partitioner) in methods.items()},
        constant_methods=metadata,
        # The check takes the length of a gather's result, which fixes the number of tokens in a mixture of experts.
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    program = edge.to_executorch()
    with Path(path).open("wb") as file:
        program.write_to_file(file)
