import subprocess

import pytest

from executorch_vulkan.backend.codegen.glslang import find_glslang
from lab import install


@pytest.fixture(scope="session")
def spirv_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glsl")

    def compile_glsl(text):
        (folder / "a.comp").write_text(text)
        command = [find_glslang(), "-V", "--target-env", "vulkan1.1", "a.comp", "-o", "a.spv"]
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stdout
        return (folder / "a.spv").read_bytes()

    return compile_glsl


@pytest.fixture(scope="session")
def the_lab():
    """It installs itself on first use."""
    if reason := install.unavailable():
        pytest.skip(reason)
