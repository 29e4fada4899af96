"""A Vulkan delegate for ExecuTorch. Importing this package lets the stock runtime load its programs."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from executorch_vulkan.runtime import configure

if TYPE_CHECKING:
    from executorch_vulkan.partitioner.partitioner import VulkanPartitioner

__all__ = ["VulkanPartitioner", "configure"]

# Imported on first use: an app that only runs models should not wait for the exporter to load.
_EXPORTER = {"VulkanPartitioner": "executorch_vulkan.partitioner.partitioner"}


def __getattr__(name: str) -> Any:
    if name not in _EXPORTER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTER[name]), name)
