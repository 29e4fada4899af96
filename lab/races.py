"""The runner on lavapipe, under a validation layer that is new enough to find races in shared memory."""

from __future__ import annotations

import shlex
from pathlib import Path

from executorch_vulkan import runner
from lab import install

# With its descriptor checks on, the layer crashes.
_OTHER_CHECKS = (
    "VALIDATE_CORE",
    "VALIDATE_SYNC",
    "GPUAV_DESCRIPTOR_CHECKS",
    "GPUAV_POST_PROCESS_DESCRIPTOR_INDEXING",
    "GPUAV_BUFFER_ADDRESS_OOB",
    "GPUAV_SHADER_SANITIZER",
    "GPUAV_BUFFERS_VALIDATION",
)


def write_checking_runner(path: Path) -> None:
    """A script that takes the runner's arguments. Under `validate`, races are among its validation messages."""
    root = install.unpack("layer", "amd64", "vulkan-validationlayers", "mesa-vulkan-drivers")
    libraries = install.libraries(root)
    variables = {
        "VK_DRIVER_FILES": root / "usr/share/vulkan/icd.d/lvp_icd.json",
        "VK_LAYER_PATH": root / "usr/share/vulkan/explicit_layer.d",
        "VK_LAYER_GPUAV_ENABLE": 1,
        **{f"VK_LAYER_{check}": 0 for check in _OTHER_CHECKS},
    }
    settings = [f"{name}={value}" for name, value in variables.items()]
    # The layer needs a newer C library than the host's, so the runner starts through that one's dynamic linker.
    start = [next(libraries.glob("ld-linux-*.so.?")), "--library-path", libraries, runner.executable()]
    path.write_text(f'#!/bin/sh\nexec env {shlex.join([*settings, *map(str, start)])} "$@"\n')
    path.chmod(0o755)
