"""Count what a real GPU's compiler makes of each step of a model, with no GPU. The first run fetches the drivers."""

from __future__ import annotations

import argparse
import json
import logging
import sys
from pathlib import Path

from lab import LabError
from lab.gpus import GPUS, Gpu


def _gpus(text: str) -> list[Gpu]:
    if unknown := [name for name in text.split(",") if name not in GPUS]:
        raise argparse.ArgumentTypeError(f"the lab has no GPU {unknown[0]!r}; it has {', '.join(GPUS)}")
    return [GPUS[name] for name in text.split(",")]


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev lab", description=__doc__)
    parser.add_argument("gpus", type=_gpus, metavar="GPU", help=f"one, or several with commas: {', '.join(GPUS)}")
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.pte")
    parser.add_argument("--method", help="default: forward, or the only one")
    parser.add_argument("--target", help="take this target's kernels, not those that the GPU gets")
    parser.add_argument("--prefer", metavar="NAMES", help="take these alternatives wherever the GPU can run them")
    parser.add_argument("--smallest", action="store_true", help="count at the least sizes, such as one token")
    parser.add_argument("--json", action="store_true", help="print a list, with an entry for each model and GPU")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="leave each pipeline's SPIR-V (.spv), disassembly (.txt) and counted loops (.loops) in FOLDER/GPU",
    )
    return parser.parse_args(arguments)


def _run(options: argparse.Namespace) -> None:
    from executorch_vulkan import runtime
    from executorch_vulkan.cli.errors import UsageError
    from executorch_vulkan.cli.model_file import read_method
    from lab import counts, driver, program, report

    entries = []
    for model in options.models:
        try:
            method = read_method(model, options.method)
            with runtime.configured(target=options.target, prefer=options.prefer):
                work = {
                    gpu: program.inference(method, driver.device(gpu), smallest=options.smallest)
                    for gpu in options.gpus
                }
        except (UsageError, ValueError, RuntimeError) as error:
            raise LabError(str(error)) from error
        for gpu, dispatches in work.items():
            keep = options.keep and options.keep / gpu.name
            if keep:
                keep.mkdir(parents=True, exist_ok=True)
            found = counts.count(gpu, dispatches, keep)
            if options.json:
                entries.append({"model": str(model), **report.as_json(gpu, found)})
            else:
                print(f"{model} on {gpu.name}\n\n{report.as_text(gpu, found)}\n", flush=True)
    if options.json:
        print(json.dumps(entries, indent=1))


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    logging.disable(logging.WARNING)  # torch's notices about CUDA and deprecations
    try:
        _run(options)
    except (LabError, OSError) as error:
        print(f"./dev lab: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
