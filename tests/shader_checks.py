"""Checks every shader that the tests generate, also the alternatives that this device never loads."""

import shutil
import subprocess

import pytest

from executorch_vulkan.backend.codegen import glslang

VALIDATE = ["spirv-val", "--target-env", "vulkan1.1"]
TO_METAL = ["spirv-cross", "--msl", "--msl-version", "20300", "--output", "/dev/null"]
# It lacks the first, and reports that it does not accelerate the second, so the runtime gives it neither.
NOT_FOR_MOLTENVK = (b"SPV_KHR_cooperative_matrix", b"SPV_KHR_integer_dot_product")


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
            reaches_metal = not any(extension in spirv for extension in NOT_FOR_MOLTENVK)
            for command in [VALIDATE, TO_METAL] if reaches_metal else [VALIDATE]:
                result = subprocess.run([*command, path], capture_output=True, text=True, check=False)
                assert result.returncode == 0, f"{command[0]} rejects {path}: {result.stderr}"
            path.unlink()
        return spirv

    return compile_and_check
