"""The lab's folder: Debian's drivers, unpacked and not installed, and the lab's own native tools."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from lab import LabError

SOURCES = Path(__file__).parent
# Mesa 25.0 has no shims for Adreno and Apple; 26.2 has them.
_DRIVER_SUITE = os.environ.get("GPU_LAB_SUITE", "sid")
_DRIVERS = ("mesa-vulkan-drivers", "mesa-drm-shim")


def folder() -> Path:
    return Path(os.environ.get("GPU_LAB") or SOURCES.parent / "build" / "lab").resolve()


def unavailable() -> str | None:
    """Why this machine cannot hold the lab."""
    if platform.machine() == "x86_64" and shutil.which("apt-get") and _system().get("ID") == "debian":
        return None
    return "the GPU lab needs Debian on x86-64, whose packages it unpacks"


def _system() -> dict[str, str]:
    return platform.freedesktop_os_release()


@contextlib.contextmanager
def locked() -> Iterator[None]:
    folder().mkdir(parents=True, exist_ok=True)
    with (folder() / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def run_step(description: str, command: list[str | Path], environment: dict[str, str] | None = None) -> None:
    print(f"==> {description}", file=sys.stderr, flush=True)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise LabError(f"{description} failed:\n{result.stdout}{result.stderr}")


def unpack(name: str, architecture: str, *packages: str, suite: str = _DRIVER_SUITE) -> Path:
    """The folder that holds these packages. They are fetched unless it has them all."""
    if reason := unavailable():
        raise LabError(reason)
    root = folder() / name
    stamp = root / ".packages"
    with locked():
        if stamp.exists() and {suite, *packages} <= set(stamp.read_text().split()):
            return root
        if stamp.exists():
            shutil.rmtree(root)
        description = f"Unpacking {', '.join(packages)} for {architecture} in {root}"
        run_step(description, ["bash", SOURCES / "unpack.sh", root, suite, architecture, *packages])
        stamp.write_text(" ".join([suite, *packages]))
    return root


@functools.cache
def drivers(architecture: str) -> Path:
    headers = ["libvulkan-dev"] if architecture == "amd64" else []
    return unpack(architecture, architecture, *_DRIVERS, *headers)


def libraries(root: Path) -> Path:
    return next(root.glob("usr/lib/*-linux-gnu"))


@functools.cache
def emulator() -> Path:
    return unpack("qemu", "amd64", "qemu-user") / "usr/bin/qemu-aarch64"


def _compiler(architecture: str) -> tuple[list[str | Path], dict[str, str]]:
    """The C++ compiler's command, and its environment."""
    if architecture == "amd64":
        return [os.environ.get("CXX", "c++")], dict(os.environ)
    root = unpack("cross", "amd64", "g++-aarch64-linux-gnu", suite=_system()["VERSION_CODENAME"])
    own_libraries = root / "usr/lib/x86_64-linux-gnu"
    for name in ("libc.so.6", "libm.so.6"):  # only the host's own match its dynamic linker
        (own_libraries / name).unlink(missing_ok=True)
    command: list[str | Path] = [root / "usr/bin/aarch64-linux-gnu-g++", f"--sysroot={root}"]
    return command, {**os.environ, "LD_LIBRARY_PATH": str(own_libraries)}


@functools.cache
def tool(source: str, architecture: str, *flags: str) -> Path:
    """One of the lab's C++ files, built. It lies with the drivers, under a name that changes with its text."""
    digest = hashlib.sha256((SOURCES / source).read_bytes()).hexdigest()[:12]
    path = drivers(architecture) / "tools" / f"{Path(source).stem}-{digest}"
    if path.exists():
        return path
    compiler, environment = _compiler(architecture)
    # A folder with Vulkan's headers alone: their neighbours belong to a newer C library.
    headers = path.with_name("include")
    all_headers = drivers("amd64") / "usr/include"
    with locked():
        for name in ("vulkan", "vk_video"):
            shutil.copytree(all_headers / name, headers / name, dirs_exist_ok=True)
        unfinished = path.with_suffix(".new")
        command = [*compiler, "-std=c++17", "-O1", *flags, "-I", headers, SOURCES / source, "-o", unfinished]
        run_step(f"Building {source} for {architecture}", command, environment)
        unfinished.replace(path)
    return path
