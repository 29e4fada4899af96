"""The GLSL for each primitive operation. Functions that GLSL lacks are in `shaders/math.glsl` and `shaders/long.glsl`."""

from __future__ import annotations

import math
import struct

import numpy as np
import torch

from ..errors import Unsupported
from ..expr import BOOL, FLOAT, INT, LONG, Const, dtype_name

SCALAR_TYPES = {FLOAT: "float", INT: "int", LONG: "uvec2", BOOL: "bool"}
QUAD_TYPES = {FLOAT: "vec4", INT: "ivec4", LONG: "uvec2[4]", BOOL: "bvec4"}

_ARITHMETIC = {
    **{"add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "negate": "-{0}", "abs": "abs({0})"},
    **{"less": "{0} < {1}", "less_equal": "{0} <= {1}", "equal": "{0} == {1}"},
}
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}
_TEMPLATES: dict[torch.dtype, dict[str, str]] = {
    FLOAT: {
        **_ARITHMETIC,
        **{"divide": "{0} / {1}", "maximum": "maximum({0}, {1})", "minimum": "minimum({0}, {1})"},
        **{"exp": "exp({0})", "log": "log({0})", "sqrt": "sqrt({0})", "rsqrt": "inversesqrt({0})"},
        **{"sigmoid": "sigmoid({0})", "isnan": "is_nan({0})", "isinf": "is_inf({0})"},
        **{"round_float16": "round_float16({0})", "round_bfloat16": "round_bfloat16({0})"},
    },
    INT: {
        **_ARITHMETIC,
        **_BITWISE,
        **{"maximum": "max({0}, {1})", "minimum": "min({0}, {1})"},
        **{"wrap_int8": "bitfieldExtract({0}, 0, 8)", "wrap_int16": "bitfieldExtract({0}, 0, 16)"},
        "wrap_uint8": "{0} & 255",
    },
    LONG: {
        **_BITWISE,
        **{
            name: f"long_{name}({{0}}, {{1}})" for name in ("add", "subtract", "multiply", "less", "maximum", "minimum")
        },
        **{"negate": "long_negate({0})", "less_equal": "!long_less({1}, {0})", "equal": "{0} == {1}"},
    },
    BOOL: {
        **dict.fromkeys(("add", "or", "maximum"), "{0} || {1}"),
        **dict.fromkeys(("multiply", "and", "minimum"), "{0} && {1}"),
        **{
            "xor": "{0} != {1}",
            "not": "!{0}",
            "equal": "{0} == {1}",
            "less": "!{0} && {1}",
            "less_equal": "!{0} || {1}",
        },
    },
}
# The rest cost about one instruction. Fusion will not repeat these.
COSTLY = frozenset(("divide", "exp", "log", "sqrt", "rsqrt", "sigmoid"))


def template(name: str, kind: torch.dtype) -> str:
    """For arguments of a kind."""
    if name == "where":
        return "{0} ? {1} : {2}"
    if name not in _TEMPLATES[kind]:
        raise Unsupported(f"{name} of {dtype_name(kind)} is not supported")
    return _TEMPLATES[kind][name]


def conversion(text: str, source: torch.dtype, target: torch.dtype) -> str:
    if source is target:
        return text
    if target is LONG:
        return f"to_long({text})"
    if source is LONG:
        return {FLOAT: "long_to_float({0})", INT: "int({0}.x)", BOOL: "({0} != uvec2(0u))"}[target].format(text)
    if (source, target) == (FLOAT, BOOL):
        return f"((floatBitsToUint({text}) << 1) != 0u)"  # true for NaN, which a comparison may not be
    return f"{SCALAR_TYPES[target]}({text})"


def literal(constant: Const) -> str:
    value = constant.value
    if constant.kind is BOOL:
        return "true" if value else "false"
    if constant.kind is LONG:
        return f"uvec2({int(value) & 0xFFFFFFFF}u, {int(value) >> 32 & 0xFFFFFFFF}u)"
    if constant.kind is INT:
        return str(value) if value >= 0 else f"int({int(value) & 0xFFFFFFFF}u)"
    with np.errstate(over="ignore"):
        value = float(np.float32(value))
    if not math.isfinite(value):
        return f"uintBitsToFloat({struct.unpack('<I', struct.pack('<f', value))[0]:#x}u)"
    return f"({value:.9e})" if math.copysign(1, value) < 0 else f"{value:.9e}"
