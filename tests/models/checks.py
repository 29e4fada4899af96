"""Lowers a model as a user would, with ExecuTorch's default configuration, and compares it with eager."""

from executorch.exir import to_edge_transform_and_lower

from executorch_vulkan import VulkanPartitioner
from tests import harness

TOLERANCE = 1e-3


def lower_whole(model, inputs, dynamic_shapes=None, options=harness.BUFFERS):
    partitioner = VulkanPartitioner({"strict": True, **options})
    edge = to_edge_transform_and_lower(harness.export(model, inputs, dynamic_shapes), partitioner=[partitioner])
    lowered = harness.Lowered(edge.to_executorch(), partitioner.report)
    lowered.assert_whole()
    return lowered


def check_model(model, *calls, dynamic_shapes=None, options=harness.BUFFERS):
    expected = harness.eager(model, calls)
    lowered = lower_whole(model, calls[0], dynamic_shapes, options)
    harness.assert_calls_close(lowered.run(calls), expected, TOLERANCE)
    return lowered


def attention_steps(lowered):
    return lowered.kernels.count("attention_rows")
