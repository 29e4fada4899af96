"""Run the benchmarks. Every figure's output is checked against eager PyTorch first."""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from benchmarks import machine, results
from benchmarks.engines import ENGINES
from executorch_vulkan.cli.arguments import positive
from executorch_vulkan.cli.devices import driver_version

SUITES = {"models": "model_suite", "shaders": "shader_suite", "scaling": "scaling_suite", "lowering": "lowering_suite"}


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    from benchmarks.models import MODELS
    from benchmarks.shader_cases import FAMILIES

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)

    def choose(flag: str, choices: list[str], purpose: str) -> None:
        description = f"{purpose}: {', '.join(choices)} (default: all)"
        parser.add_argument(flag, nargs="+", choices=choices, default=choices, metavar="NAME", help=description)

    parser.add_argument("suites", nargs="+", choices=[*SUITES, "all"])
    choose("--models", list(MODELS), "for the models suite")
    choose("--engines", list(ENGINES), "for the models suite")
    choose("--families", list(FAMILIES), "for the shaders suite")
    choose("--precisions", list(results.TOLERANCE), "for both")
    parser.add_argument("--size", choices=["small", "large"], help="of the shader cases (default: large on a GPU)")
    for flag, purpose in (("--batches", "scaling: batch sizes"), ("--growths", "lowering: multiples of ResNet-50")):
        description = f"{purpose} (default: 1 10)"
        parser.add_argument(flag, nargs="+", type=positive, default=[1, 10], metavar="N", help=description)
    parser.add_argument("--calls", type=positive, default=200, help="timed calls a figure (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=5, help="fewer calls past this long (default: %(default)s)")
    parser.add_argument("--jobs", type=positive, default=machine.cores(), help="conversions side by side")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.out.is_file():
        parser.error(f"--out takes a folder, and {options.out} is a file")
    return options


def main(arguments: list[str] | None = None) -> int:
    from benchmarks.engines.vulkan import default_device

    options = parse_options(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    device = default_device()
    driver = driver_version(device.vendor_id, device.driver_version)
    options.size = options.size or ("small" if device.type == "software" else "large")
    failed = False
    for name in SUITES if "all" in options.suites else options.suites:
        description = machine.describe() | {"vulkan_device": f"{device.name}, driver {driver}"}
        (options.out / f"{name}.log").write_text("")
        with tempfile.TemporaryDirectory(prefix="executorch-vulkan-benchmark-") as scratch:
            found = importlib.import_module(f"benchmarks.{SUITES[name]}").run(options, Path(scratch))
        print(results.write(name, found, description, options.out), flush=True)
        failed |= found.failed
    print(f"Tables, JSON, charts and logs are in {options.out}", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
