"""`tune`: the runner times every plan and alternative, checks its outputs, and writes the winners to a file."""

import argparse
from pathlib import Path
from typing import Any

from executorch_vulkan.cli.arguments import add_device, add_model, positive, tolerance
from executorch_vulkan.cli.errors import UsageError
from executorch_vulkan.cli.files import check_writable
from executorch_vulkan.cli.jobs import make_job
from executorch_vulkan.cli.output import Outcome, counted, table
from executorch_vulkan.cli.targets import open_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: the model's name with .tuning")
    parser.add_argument("--repeat", type=positive, default=7, metavar="N", help="calls a trial (default: %(default)s)")
    parser.add_argument(
        "--tolerance",
        type=tolerance,
        default=0.005,
        metavar="X",
        help="reject a kernel that moves the outputs by more than this relative L2 error (default: %(default)s)",
    )
    add_device(parser)


def execute(arguments: argparse.Namespace) -> Outcome:
    output: Path = arguments.output or arguments.model.with_suffix(".tuning")
    check_writable(output)
    if output.resolve() == arguments.model.resolve():
        raise UsageError(f"the output would overwrite {arguments.model}; name another with --output")
    job = make_job(arguments)
    with open_target(arguments) as target:
        tuning = target.tune(job, output, arguments.repeat, arguments.tolerance)

    lines = [
        table(("plan", "alternative", ">ms", ">error", "rejected"), map(_row, tuning["trials"])),
        f"\ndefault {tuning['default_ms']:.3f} ms, tuned {tuning['tuned_ms']:.3f} ms, "
        f"with another kernel in {counted(tuning['replaced_steps'], 'step')}",
        f"wrote {output}; pass it as --tuning, or as the runtime option tuning_file",
    ]
    return Outcome(tuning, "\n".join(lines))


def _row(trial: dict[str, Any]) -> tuple[str, ...]:
    name = "(the fastest of each step)" if trial["combined"] else trial["alternative"] or "(defaults)"
    milliseconds = "" if trial["ms"] is None else f"{trial['ms']:.3f}"
    error = "" if trial["error"] is None else f"{trial['error']:.1e}"
    return trial["plan"], name, milliseconds, error, trial["rejected"]
