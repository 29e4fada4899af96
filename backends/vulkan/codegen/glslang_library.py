"""glslang in this process, where its shared library lies beside the program.

The program spends 0.2 s on each shader building its table of built-ins; the library builds that once.
"""

from __future__ import annotations

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

_OLDEST_VERSION = 15  # with the structures below
_GLSL, _COMPUTE, _VULKAN, _SPIRV, _NO_PROFILE = 1, 5, 1, 1, 1
_VULKAN_1_1, _SPIRV_1_3 = 1 << 22 | 1 << 12, 1 << 16 | 3 << 8
_SPIRV_AND_VULKAN_RULES = 8 | 16
# glslang_spv_options_t: no debug information, strip names, no optimiser; every later field is off.
_OPTIONS = bytes([0, 1, 1]).ljust(256, b"\0")

_SIGNATURES = {
    "shader_create": (c_void_p, [c_void_p]),
    "shader_preprocess": (c_int, [c_void_p, c_void_p]),
    "shader_parse": (c_int, [c_void_p, c_void_p]),
    "shader_delete": (None, [c_void_p]),
    "program_create": (c_void_p, []),
    "program_add_shader": (None, [c_void_p, c_void_p]),
    "program_link": (c_int, [c_void_p, c_int]),
    "program_SPIRV_generate_with_options": (None, [c_void_p, c_int, c_char_p]),
    "program_SPIRV_get_size": (c_size_t, [c_void_p]),
    "program_SPIRV_get_ptr": (POINTER(ctypes.c_uint32), [c_void_p]),
    "program_delete": (None, [c_void_p]),
}


class _Input(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("language", "stage", "client", "client_version", "target", "target_version")),
        ("code", c_char_p),
        *((name, c_int) for name in ("default_version", "profile", "force_profile", "forward_compatible", "messages")),
        ("resource", c_void_p),
        ("include_callbacks", c_void_p * 4),
    )


class Library:
    def __init__(self, library: ctypes.CDLL, limits: int) -> None:
        self._library, self._limits = library, limits
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(library, f"glslang_{name}")
            function.restype, function.argtypes = result, arguments
        library.glslang_initialize_process()

    def compile(self, text: str) -> bytes | None:
        """SPIR-V 1.3 for a compute shader without includes; None if it has errors."""
        api, code = self._library, text.encode()
        target = (_GLSL, _COMPUTE, _VULKAN, _VULKAN_1_1, _SPIRV, _SPIRV_1_3)
        source = ctypes.byref(_Input(*target, code, 450, _NO_PROFILE, 0, 0, _SPIRV_AND_VULKAN_RULES, self._limits))
        shader, program = api.glslang_shader_create(source), api.glslang_program_create()
        try:
            if not (api.glslang_shader_preprocess(shader, source) and api.glslang_shader_parse(shader, source)):
                return None
            api.glslang_program_add_shader(program, shader)
            if not api.glslang_program_link(program, _SPIRV_AND_VULKAN_RULES):
                return None
            api.glslang_program_SPIRV_generate_with_options(program, _COMPUTE, _OPTIONS)
            size = 4 * api.glslang_program_SPIRV_get_size(program)
            return ctypes.string_at(api.glslang_program_SPIRV_get_ptr(program), size)
        finally:
            api.glslang_program_delete(program)
            api.glslang_shader_delete(shader)


@functools.cache
def library_beside(program: str) -> Library | None:
    folder = Path(program).resolve().parents[1] / "lib"
    for suffix in ("so", "dylib"):
        try:
            library = ctypes.CDLL(str(folder / f"libglslang.{suffix}"))
            limits = ctypes.CDLL(str(folder / f"libglslang-default-resource-limits.{suffix}")).glslang_default_resource
            version = (c_int * 8)()
            library.glslang_get_version(version)
            limits.restype = c_void_p
            if version[0] >= _OLDEST_VERSION:
                return Library(library, limits())
        except (OSError, AttributeError):  # absent, too old, or built for a newer libstdc++ than torch has loaded
            continue
    return None
