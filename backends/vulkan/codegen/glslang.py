"""Runs glslang, behind a cache on disk that parallel exports can share."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.resources
import os
import re
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ..errors import ShaderCompilerError
from .glslang_library import library_beside

_ARGUMENTS = ("-V", "--target-env", "vulkan1.1", "-g0")  # SPIR-V 1.3
_DIGEST_BYTES = hashlib.sha256().digest_size
_HOW_TO_INSTALL = (
    "glslang, which compiles the shaders, was not found. Install it with `apt-get install glslang-tools`, "
    "`brew install glslang` or `conda install -c conda-forge glslang`, or set EXECUTORCH_VULKAN_GLSLANG to its path."
)


@dataclass(frozen=True)
class Source:
    file: str  # in shaders/
    defines: tuple[tuple[str, str], ...]
    hooks: str


def shader_folder() -> Path:
    return Path(str(importlib.resources.files("executorch_vulkan.shaders")))


def find_glslang() -> str:
    chosen = os.environ.get("EXECUTORCH_VULKAN_GLSLANG")
    for name in [chosen] if chosen else ["glslang", "glslangValidator"]:
        if path := shutil.which(name):
            return path
    raise ShaderCompilerError(_HOW_TO_INSTALL)


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "executorch-vulkan"
    return Path(os.environ.get("EXECUTORCH_VULKAN_CACHE") or default) / "spirv"


@functools.cache
def _fingerprint(glslang: str, file: str) -> bytes:
    """Everything besides the generated text that decides a shader's SPIR-V."""
    version = subprocess.run([glslang, "--version"], capture_output=True, check=False).stdout
    texts = [path.read_bytes() for path in (shader_folder() / file, *sorted(shader_folder().glob("*.glsl")))]
    return hashlib.sha256(b"\0".join([version, repr(_ARGUMENTS).encode(), *texts])).digest()


def _whole_text(source: Source) -> str:
    """The shader with its defines and includes written out."""

    def expand(name: str) -> str:
        text = source.hooks if name == "hooks.glsl" else (shader_folder() / name).read_text()
        return re.sub(r'^#include "(.+)"$', lambda match: expand(match[1]), text, flags=re.MULTILINE)

    version, _, rest = expand(source.file).partition("\n")
    rest = rest.replace("#extension GL_GOOGLE_include_directive : require", "")
    return "\n".join([version, *(f"#define {name} {value}" for name, value in source.defines), rest])


def _run(glslang: str, source: Source) -> bytes:
    library = library_beside(glslang)
    if library is not None and (spirv := library.compile(_whole_text(source))):
        return spirv
    # The program also words the errors, with the names of the files.
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "shader.spv")
        Path(folder, "hooks.glsl").write_text(source.hooks)
        defines = [f"-D{name}={value}" for name, value in source.defines]
        command = [glslang, *_ARGUMENTS, *defines, f"-I{folder}", "-o", str(output), str(shader_folder() / source.file)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            listing = "\n".join(f"{number:4} {line}" for number, line in enumerate(source.hooks.splitlines(), 1))
            raise ShaderCompilerError(f"glslang rejected {source.file}:\n{result.stdout}{result.stderr}\n{listing}")
        return output.read_bytes()


def compile_source(source: Source) -> bytes:
    glslang = find_glslang()
    key = hashlib.sha256(_fingerprint(glslang, source.file) + repr(source).encode()).hexdigest()
    entry = _cache_folder() / key
    with contextlib.suppress(OSError):
        cached = entry.read_bytes()
        if hashlib.sha256(cached[_DIGEST_BYTES:]).digest() == cached[:_DIGEST_BYTES]:
            return cached[_DIGEST_BYTES:]
    spirv = _run(glslang, source)
    with contextlib.suppress(OSError):  # an unwritable cache only costs time
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=entry.parent, delete=False) as partial:
            partial.write(hashlib.sha256(spirv).digest() + spirv)
        Path(partial.name).replace(entry)
    return spirv


def compile_sources(sources: Iterable[Source]) -> list[bytes]:
    library_beside(find_glslang())  # loaded once, before the threads start
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_source, sources))


@functools.cache
def _knows_extension(glslang: str, extension: str) -> bool:
    probe = f"#version 450\n#extension {extension} : require\nvoid main() {{}}\n"
    command = [glslang, *_ARGUMENTS, "--stdin", "-S", "comp", "-o", os.devnull]
    known = subprocess.run(command, input=probe, capture_output=True, text=True, check=False).returncode == 0
    if not known:
        warnings.warn(
            f"{glslang} is too old for {extension}, so the program gets none of the kernels that use it. "
            "It will run everywhere, but slower on GPUs that have the feature. "
            "conda-forge and Homebrew have a newer glslang.",
            stacklevel=2,
        )
    return known


def knows_extension(extension: str) -> bool:
    """Warns once if it does not."""
    return _knows_extension(find_glslang(), extension)
