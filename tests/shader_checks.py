"""Checks every shader that the tests generate, also the alternatives that this device never loads."""

import shutil
import subprocess

import pytest

from executorch_vulkan.backend.codegen import glslang

VALIDATE = ["spirv-val", "--target-env", "vulkan1.1"]
TO_METAL = ["spirv-cross", "--msl", "--msl-version", "20300", "--output", "/dev/null"]
NOT_FOR_MOLTENVK = b"SPV_KHR_cooperative_matrix"


def check_shaders_as_they_compile(folder):
    for program in (VALIDATE[0], TO_METAL[0]):
        if shutil.which(program) is None:
            raise pytest.UsageError(f"--check-shaders needs {program}")
    compile_source, seen = glslang.compile_source, set()

    def compile_and_check(source):
        spirv = compile_source(source)
        if (key := hash(spirv)) not in seen:
            seen.add(key)
            (path := folder / f"{source.file}{key}.spv").write_bytes(spirv)
            for command in [VALIDATE] if NOT_FOR_MOLTENVK in spirv else [VALIDATE, TO_METAL]:
                result = subprocess.run([*command, path], capture_output=True, text=True, check=False)
                assert result.returncode == 0, f"{command[0]} rejects {path}: {result.stderr}"
            path.unlink()
        return spirv

    return compile_and_check
