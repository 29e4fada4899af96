"""Each test starts from default options under the validation layer, and fails if the layer reports anything."""

import gc
from collections.abc import Iterator

import pytest

from executorch_vulkan import runtime

MACHINE_OPTIONS = ("device", "loader")


@pytest.fixture(autouse=True)
def validated_runtime() -> Iterator[None]:
    defaults = {name: None for name in runtime.options() if name not in MACHINE_OPTIONS}
    runtime.take_validation_messages()
    with runtime.configured(**{**defaults, "validate": True}):
        yield
    assert runtime.take_validation_messages() == []


@pytest.fixture
def baseline() -> dict[str, int]:
    """The statistics, once earlier tests' models are gone."""
    gc.collect()
    return runtime.statistics()
