"""What lavapipe would run, and other drivers would not."""

import re
import warnings

import pytest
import torch

from executorch_vulkan.backend import assembler
from tests.compiler.test_state import Stateful
from tests.harness import BUFFERS, check, lower


def test_a_written_binding_has_no_readonly_alias(monkeypatch):
    sources, compile_sources = [], assembler.compile_sources
    monkeypatch.setattr(assembler, "compile_sources", lambda given: sources.extend(given) or compile_sources(given))

    # Two large constants and the pool of small ones leave one binding for the input and the result.
    constants = {"a": torch.randn(128, 128), "b": torch.randn(128, 128), "c": torch.randn(128)}
    model = Stateful(lambda self, x: x * self.a + self.b + self.c, **constants)
    check(model, (torch.randn(128, 128),), variants=[BUFFERS])
    has_alias = False
    for source in sources:
        declarations = re.findall(r"layout\(binding = (\d+), std430\) (\w*) buffer", source.hooks)
        written = [binding for binding, access in declarations if access != "readonly"]
        assert not [binding for binding, access in declarations if access == "readonly" and binding in written]
        has_alias |= len(set(written)) < len(written)
    assert has_alias


def test_serial_scatters_count_their_steps():
    def flops(count):
        inputs = (torch.zeros(4), torch.randint(0, 4, (count,)), torch.ones(count))
        lowered = check(lambda x, at, y: x.scatter_add(0, at, y), inputs, variants=[BUFFERS])
        (step,) = (step for step in lowered.steps if step["alternatives"][-1]["name"] == "update")
        return step["alternatives"][-1]["dispatches"][0]["flops"]

    assert flops(3000) == 100 * flops(30) > 0


@pytest.mark.parametrize(("elements", "is_one_step"), [(1000, True), (20_000_000, False)])
def test_fusion_leaves_large_tensors_within_the_floors_bindings(elements, is_one_step):
    inputs = tuple(torch.empty(elements) for _ in range(5))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*storage buffers")
        steps = lower(lambda a, b, c, d, e: a * b + c * d + e, inputs, BUFFERS).steps
    assert (len(steps) == 1) == is_one_step
    assert max(len(step["alternatives"][-1]["dispatches"][0]["bindings"]) for step in steps) <= 4
