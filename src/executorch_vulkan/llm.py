"""Exports a Hugging Face causal language model, and generates text with the result. Needs `transformers`."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.runtime import Runtime, Verification

from executorch_vulkan import runtime

SCHEMES = ("int8", "int4", "8da8w", "8da4w")


def quantize(model: torch.nn.Module, scheme: str, group_size: int = 32, *, embeddings: bool = True) -> None:
    """Quantizes linear layers and embeddings in place. "8da" also quantizes each linear layer's input, per token.

    4-bit weights have a scale per group, where the width is a multiple of it; all others have one per channel.
    """
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, IntxWeightOnlyConfig, quantize_
    from torchao.quantization.granularity import PerAxis, PerGroup

    if scheme not in SCHEMES:
        raise ValueError(f"unknown scheme {scheme!r}; choose from {', '.join(SCHEMES)}")
    if group_size < 1:
        raise ValueError(f"group_size must be positive, not {group_size}")
    dtype = torch.int4 if "4" in scheme else torch.int8
    for layer in model.modules():
        is_linear = isinstance(layer, torch.nn.Linear)
        if is_linear or (embeddings and isinstance(layer, torch.nn.Embedding)):
            is_grouped = dtype is torch.int4 and layer.weight.shape[1] % group_size == 0
            granularity = PerGroup(group_size) if is_grouped else PerAxis(0)
            config = IntxWeightOnlyConfig(weight_dtype=dtype, granularity=granularity)
            if is_linear and scheme.startswith("8da"):
                config = Int8DynamicActivationIntxWeightConfig(weight_dtype=dtype, weight_granularity=granularity)
            quantize_(layer, config, lambda _layer, path: not path)


class _Step(torch.nn.Module):
    """From some tokens and the position of the first, the logits after the last: what ExecuTorch's runner expects."""

    def __init__(self, model: Any, context: int) -> None:
        from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

        super().__init__()
        self.cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=context)

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return self.cached(input_ids=tokens, cache_position=position)[:, 0]


def _last_token(_head: torch.nn.Module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
    return (inputs[0][:, -1:],)


def trace(model: Any, context: int, chunk: int) -> torch.export.ExportedProgram:
    """One graph for prefill and decode, with a cache of `context` tokens. A call takes up to `chunk` of them."""
    from transformers import GenerationConfig

    if not 2 <= chunk < context:
        raise ValueError(f"chunk must be at least 2 and below the context of {context}, not {chunk}")
    own_config = model.generation_config
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
    hook = model.get_output_embeddings().register_forward_pre_hook(_last_token)
    inputs = torch.zeros((1, 2), dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    shapes = {1: torch.export.Dim("tokens", min=1, max=chunk)}, None
    try:
        with torch.no_grad():
            # Without strict, the cache is lifted twice, as a buffer and as a constant.
            return torch.export.export(_Step(model.eval(), context), inputs, dynamic_shapes=shapes, strict=True)
    finally:
        hook.remove()
        model.generation_config = own_config


def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    context: int = 2048,
    chunk: int = 128,
    options: Mapping[str, Any] | None = None,
    partitioner: Any = None,
) -> Any:
    """Writes a .pte, with the metadata that ExecuTorch's LLM runner reads. Returns the partitioner, for its report."""
    from executorch.exir import to_edge_transform_and_lower

    from executorch_vulkan import VulkanPartitioner

    ends = model.generation_config.eos_token_id
    metadata = {
        "get_max_context_len": context,
        "get_max_seq_len": chunk,
        "get_vocab_size": model.get_output_embeddings().weight.shape[0],
        "get_bos_id": model.generation_config.bos_token_id,
        "get_eos_ids": [ends] if isinstance(ends, int) else ends,
        "use_kv_cache": True,
        "enable_dynamic_shape": True,
    }
    partitioner = partitioner or VulkanPartitioner(options)
    edge = to_edge_transform_and_lower(
        trace(model, context, chunk),
        partitioner=[partitioner],
        constant_methods={name: value for name, value in metadata.items() if value is not None},
    )
    program = edge.to_executorch()
    with Path(path).open("wb") as file:
        program.write_to_file(file)
    return partitioner


class Generator:
    """A loaded model and its conversation so far, which the GPU holds as the cache."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._program = Runtime.get().load_program(Path(path), verification=Verification.Minimal)
        self._method = self._program.load_method("forward")
        (self.context,), (self.chunk,) = self._constant("get_max_context_len"), self._constant("get_max_seq_len")
        self.end_tokens = set(self._constant("get_eos_ids") if "get_eos_ids" in self._program.method_names else ())
        self.tokens: list[int] = []

    def _constant(self, name: str) -> Sequence[Any]:
        if name not in self._program.method_names:
            raise ValueError(f"the program has no method {name}; export it with executorch_vulkan.llm.export")
        return self._program.load_method(name).execute([])

    def logits(self, tokens: Sequence[int]) -> torch.Tensor:
        """What follows a whole sequence. Only the part that differs from the previous call's is computed."""
        if not 0 < len(tokens) <= self.context:
            raise ValueError(f"got {len(tokens)} tokens; the context holds 1 to {self.context}")
        differs = (i for i, (old, new) in enumerate(zip(self.tokens, tokens, strict=False)) if old != new)
        del self.tokens[min(next(differs, len(self.tokens)), len(tokens) - 1) :]
        while part := tokens[len(self.tokens) : len(self.tokens) + self.chunk]:
            try:
                (logits,) = self._method.execute([torch.tensor([part]), torch.tensor([len(self.tokens)])])
            except RuntimeError as error:
                raise RuntimeError(runtime.last_error() or str(error)) from error
            self.tokens += part
        return logits[0].clone()

    def generate(
        self, prompt: Sequence[int], limit: int, temperature: float = 0.0, stop: Collection[int] | None = None
    ) -> Iterator[int]:
        """Up to `limit` tokens, greedy at temperature 0. Ends at a full context, or before a token in `stop`."""
        tokens = list(prompt)
        for _ in range(limit):
            logits = self.logits(tokens)
            token = int((logits / temperature).softmax(0).multinomial(1) if temperature > 0 else logits.argmax())
            if token in (self.end_tokens if stop is None else stop):
                return
            yield token
            tokens.append(token)
            if len(tokens) > self.context:
                return
