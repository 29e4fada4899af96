"""The dispatches that ncnn chooses for a model on one of the lab's GPUs. They are cached in the lab's folder."""

import hashlib
import sys
from importlib.metadata import version
from pathlib import Path

from lab import capture, install
from lab.gpus import Gpu

_SCRIPT = Path(__file__).with_name("ncnn_once.py")


def recording(gpu: Gpu, name: str, precision: str, definition: str) -> Path:
    """The folder that holds it, if it has been made. `definition` is any text that changes when the model does."""
    inputs = [definition, version("ncnn"), version("pnnx"), _SCRIPT.read_text()]
    inputs.append((install.SOURCES / "capture.cpp").read_text())
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
    parent = install.drivers(gpu.architecture) / "tools" / "ncnn" / gpu.name
    parent.mkdir(parents=True, exist_ok=True)
    return parent / f"{name.replace(' ', '_')}-{precision}-{digest}"


def record(gpu: Gpu, converted: Path, precision: str, input_shape: tuple[int, ...], folder: Path) -> None:
    """`converted` is where ncnn_vulkan.prepare wrote."""
    python, variables = _arm64_python() if gpu.architecture == "arm64" else (Path(sys.executable), {})
    shape = "x".join(map(str, input_shape[1:]))  # ncnn has no batch dimension
    # With -P, this folder's files cannot shadow a package.
    capture.record(gpu, [python, "-P", _SCRIPT, converted, precision, shape], folder, variables)


def _arm64_python() -> tuple[Path, dict[str, str]]:
    """Debian's, with the variables that let it find the same release of ncnn as this process has."""
    root = install.unpack("python-arm64", "arm64", "python3")
    python = (root / "usr/bin/python3").resolve()
    packages = root / f"ncnn-{version('ncnn')}"
    with install.locked():
        if not packages.exists():
            command = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:", "--no-compile"]
            command += ["--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64"]
            command += [f"--python-version={python.name.removeprefix('python')}", f"--target={packages}"]
            install.run_step("Fetching ncnn for arm64", [*command, f"ncnn=={version('ncnn')}"])
    return python, {"PYTHONHOME": str(root / "usr"), "PYTHONPATH": str(packages)}
