"""`export`: lower a saved exported program, with the partitioner's options as flags."""

import argparse
import dataclasses
import typing
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.exir import ExecutorchProgramManager, to_edge_transform_and_lower

from executorch_vulkan import VulkanPartitioner
from executorch_vulkan.backend.options import Options
from executorch_vulkan.backend.tuning_results import Verdict
from executorch_vulkan.cli.errors import CommandError, UsageError
from executorch_vulkan.cli.files import check_writable, writing
from executorch_vulkan.cli.output import Outcome, byte_size

_FILTERS = {
    "operator_blocklist": ("OPERATOR", "leave these operators on the CPU, such as aten.sin.default"),
    "operator_allowlist": ("OPERATOR", "delegate only these operators"),
    "nn_module_blocklist": ("MODULE", "leave these modules on the CPU"),
    "nn_module_allowlist": ("MODULE", "delegate only these modules"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a file written by torch.export.save; load only one that you trust")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: the model's name with .pte")
    parser.add_argument(
        "--require-whole", action="store_true", help="fail, and write nothing, if any operator stays on the CPU"
    )
    add_partitioner_arguments(parser, "partitioner options")


def add_partitioner_arguments(parser: argparse.ArgumentParser, title: str) -> None:
    group = parser.add_argument_group(title)
    hints = typing.get_type_hints(Options)
    for option in dataclasses.fields(Options):
        description = option.metadata["help"].replace("%", "%%")
        group.add_argument(_flag(option.name), help=description, **_argument_form(hints[option.name], option.default))
    for name, (metavar, description) in _FILTERS.items():
        group.add_argument(_flag(name), nargs="+", metavar=metavar, help=description)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _argument_form(hint: Any, default: Any) -> dict[str, Any]:
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction if default else "store_true", "default": None}
    if hint is Verdict or hint == tuple[Any, ...]:
        return {"type": Path, "metavar": "FILE"}
    if type(None) in typing.get_args(hint):
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is tuple:
        items = typing.get_args(hint)
        return _argument_form(items[0], None) | {"nargs": "+" if ... in items else len(items)}
    return {"type": hint, "metavar": "N" if hint is int else "NAME"}


def execute(arguments: argparse.Namespace) -> Outcome:
    output: Path = arguments.output or arguments.model.with_suffix(".pte")
    check_writable(output)
    if output.resolve() == arguments.model.resolve():
        raise UsageError(f"the output would overwrite {arguments.model}; name another with --output")
    partitioner = make_partitioner(arguments)
    program = lower(arguments.model, partitioner)
    (plan,) = program.executorch_program.execution_plan
    cpu_operators = sorted({operator.name for operator in plan.operators})
    if arguments.require_whole and cpu_operators:
        raise CommandError(f"these operators stay on the CPU: {', '.join(cpu_operators)}\n{partitioner.report}")

    data_files = write_program(program, output)
    written = [f"wrote {path} ({byte_size(path.stat().st_size)})" for path in (output, *data_files)]
    data = {
        "output": str(output),
        "data_files": list(map(str, data_files)),
        "partitions": len(plan.delegates),
        "cpu_operators": cpu_operators,
        "declined": [dataclasses.asdict(entry) for entry in partitioner.report.declined],
        "notes": partitioner.report.notes,
    }
    return Outcome(data, "\n".join([str(partitioner.report), *written]))


def given_partitioner_flags(arguments: argparse.Namespace) -> list[str]:
    names = [*(option.name for option in dataclasses.fields(Options)), *_FILTERS]
    return [_flag(name) for name in names if getattr(arguments, name) is not None]


def make_partitioner(arguments: argparse.Namespace) -> VulkanPartitioner:
    given = {option.name: getattr(arguments, option.name) for option in dataclasses.fields(Options)}
    if arguments.fp16_calibration:
        given["fp16_calibration"] = [_load_call(path) for path in arguments.fp16_calibration]
    try:
        return VulkanPartitioner(
            {name: value for name, value in given.items() if value is not None},
            **{name: getattr(arguments, name) for name in _FILTERS},
        )
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from error


def _load_call(path: Path) -> tuple[Any, ...]:
    try:
        with np.load(path) as arrays:
            return tuple(map(torch.from_numpy, arrays.values()))
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise CommandError(f"cannot read {path} as an .npz file with one call's inputs: {error}") from error


def lower(model: Path, partitioner: VulkanPartitioner) -> ExecutorchProgramManager:
    exported = _load(model)
    try:
        return to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch()
    except Exception as error:
        raise CommandError(f"lowering failed: {type(error).__name__}: {error}") from error


def write_program(program: ExecutorchProgramManager, output: Path) -> list[Path]:
    """Returns the .ptd files that it wrote beside `output`."""
    with writing(output):
        with output.open("wb") as file:
            program.write_to_file(file)
        program.write_tensor_data_to_file(str(output.parent))
    # ExecuTorch has no public way to ask which .ptd files it wrote.
    return [output.parent / f"{tag.removesuffix('.ptd')}.ptd" for tag in program._tensor_data or {}]


def _load(path: Path) -> torch.export.ExportedProgram:
    if not path.is_file():
        raise UsageError(f"cannot read {path}: no such file")
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is not a .pt2 archive; write one with torch.export.save")
    try:
        return torch.export.load(path)
    except Exception as error:
        raise UsageError(f"{path} is not a program that torch {torch.__version__} can load: {error}") from error
