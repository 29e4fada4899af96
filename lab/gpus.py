"""The lab's GPUs, and how to start a program that sees one. Mesa's drm-shim stands in for the kernel's driver."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lab import install, isa


@dataclass(frozen=True, eq=False)
class Gpu:
    name: str
    instruction_set: isa.InstructionSet
    driver: str
    shim: str
    variables: tuple[str, ...]  # NAME=VALUE: which chip the shim pretends to be
    architecture: str = "amd64"

    def run(
        self,
        command: Sequence[str | Path],
        *,
        text: str = "",
        variables: Mapping[str, str] | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Runs an ELF program of this GPU's architecture, with `text` as its input. Its children see no GPU."""
        root = install.drivers(self.architecture)
        own_libraries = install.libraries(root)
        # The drivers need a newer C library than the host's, so the program starts through their own dynamic linker.
        start: list[str | Path] = [next(own_libraries.glob("ld-linux-*.so.?"))]
        start += ["--library-path", own_libraries]
        start += ["--preload", own_libraries / f"lib{self.shim}_noop_drm_shim.so"]
        if self.architecture == "arm64":
            start = [install.emulator(), "-cpu", "cortex-a76", *start]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
        environment |= dict(variable.split("=") for variable in self.variables)
        environment |= {
            # Given VK_DRIVER_FILES instead, ncnn would open the driver itself, past any layer.
            "VK_ADD_DRIVER_FILES": str(root / f"usr/share/vulkan/icd.d/{self.driver}_icd.json"),
            "VK_LOADER_DRIVERS_SELECT": f"{self.driver}_icd.json",
            "XDG_DATA_DIRS": str(root / "tools"),  # hides the host's drivers and layers
            "MESA_SHADER_CACHE_DISABLE": "true",
            **(variables or {}),
        }
        return subprocess.run(
            [*start, *command], input=text, env=environment, capture_output=True, errors="replace", check=False
        )


def _adreno(model: int) -> Gpu:
    return Gpu(f"adreno{model}", isa.ADRENO, "freedreno", "freedreno", (f"FD_GPU_ID={model}",))


def _mali(model: str, identifier: str) -> Gpu:
    variables = (f"PAN_GPU_ID={identifier}", "PAN_I_WANT_A_BROKEN_VULKAN_DRIVER=1")
    # Debian builds this driver only for Arm.
    return Gpu(f"mali-{model}", isa.MALI, "panfrost", "panfrost", variables, architecture="arm64")


GPUS = {
    gpu.name: gpu
    for gpu in (
        *map(_adreno, (618, 660, 740, 750, 830)),
        _mali("g610", "a867"),
        _mali("g720", "c800:4"),
        _mali("g725", "d800:4"),
        # This driver gives its code only as a debug print.
        Gpu("apple-m1", isa.APPLE, "asahi", "asahi", ("AGX_MESA_DEBUG=shaders",)),
        Gpu("nvidia-ampere", isa.NVIDIA, "nouveau", "nouveau", ("NOUVEAU_CHIPSET=172",)),
        Gpu("nvidia-ada", isa.NVIDIA, "nouveau", "nouveau", ("NOUVEAU_CHIPSET=192",)),
        Gpu("amd-rdna2", isa.AMD, "radeon", "amdgpu", ("AMDGPU_GPU_ID=navi21",)),
        Gpu("amd-rdna3", isa.AMD, "radeon", "amdgpu", ("AMDGPU_GPU_ID=navi31",)),
    )
}
# Those that the benchmarks and the tests cover.
MAIN_GPUS = ("adreno660", "adreno750", "adreno830", "mali-g610", "apple-m1", "nvidia-ada", "amd-rdna3")
