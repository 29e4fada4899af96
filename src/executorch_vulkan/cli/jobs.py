"""Checks a command's model and inputs against each other, before anything reaches a device."""

import argparse

from executorch_vulkan import runner
from executorch_vulkan.cli.arrays import example_inputs, load_inputs
from executorch_vulkan.cli.errors import UsageError
from executorch_vulkan.cli.model_file import read_method
from executorch_vulkan.cli.targets import Job


def make_job(arguments: argparse.Namespace) -> Job:
    """The job that the arguments of `add_model` describe."""
    method = read_method(arguments.model, arguments.method)
    for path in arguments.data:
        if not path.is_file():
            raise UsageError(f"cannot read {path}: no such file")
    arrays = load_inputs(arguments.inputs, method) if arguments.inputs else example_inputs(method)
    inputs = [
        array if argument.scalar is None else array.item()
        for array, argument in zip(arrays, method.inputs, strict=True)
    ]
    return Job(arguments.model, runner.Call(inputs, method.name), arguments.data)
