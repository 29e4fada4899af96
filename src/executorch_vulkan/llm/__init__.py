"""Exports a Hugging Face causal language model, and generates text with the result. Needs `transformers`."""

from executorch_vulkan.llm.exporting import export, trace
from executorch_vulkan.llm.generator import Generator
from executorch_vulkan.llm.quantization import SCHEMES, quantize

__all__ = ["SCHEMES", "Generator", "export", "quantize", "trace"]
