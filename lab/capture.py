"""The dispatches that another program asks of a GPU, as capture.cpp writes them down."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from lab import LabError, install, spirv
from lab.counts import Dispatch
from lab.driver import Pipeline
from lab.gpus import Gpu
from lab.trips import Launch

_LAYER = "VK_LAYER_LAB_capture"


def record(gpu: Gpu, command: Sequence[str | Path], folder: Path, variables: Mapping[str, str] | None = None) -> None:
    """Runs the command, and creates the folder with its dispatches only if it succeeds."""
    library = install.tool("capture.cpp", gpu.architecture, "-shared", "-fPIC")
    layer = {"name": _LAYER, "type": "GLOBAL", "library_path": str(library), "api_version": "1.4.0"}
    layer |= {"implementation_version": "1", "description": "records dispatches"}
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        Path(scratch, "layer.json").write_text(json.dumps({"file_format_version": "1.2.0", "layer": layer}))
        unfinished = Path(scratch, "capture")
        unfinished.mkdir()
        settings = {"VK_ADD_LAYER_PATH": scratch, "VK_INSTANCE_LAYERS": _LAYER, "LAB_CAPTURE": str(unfinished)}
        result = gpu.run(command, variables={**settings, **(variables or {})})
        if result.returncode or not (unfinished / "log").exists():
            cause = result.stderr.strip().rpartition("\n")[2]
            raise LabError(f"no inference was recorded on {gpu.name} (status {result.returncode}): {cause}")
        unfinished.rename(folder)


def read(folder: Path) -> list[Dispatch]:
    dispatches = []
    for number, line in enumerate((folder / "log").read_text().splitlines()):
        fields = json.loads(line)
        constants = dict(zip(fields["constant_ids"], fields["constants"], strict=True))
        pipeline = Pipeline(
            spirv=spirv.specialized((folder / f"{fields['shader']}.spv").read_bytes(), constants),
            descriptors=tuple(zip(fields["bindings"], fields["descriptor_types"], strict=True)),
            push_bytes=fields["push_bytes"],
            subgroup_size=fields["subgroup_size"],
            robustness=fields["robustness"],
        )
        launch = Launch(grid=tuple(fields["grid"]), push=tuple(fields["push"]))
        dispatches.append(Dispatch(str(number), "captured", pipeline, launch, bytes=fields["bytes"] or None))
    return dispatches
