"""The edits that turn a shader's SPIR-V into that of one pipeline."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence

_HEADER_WORDS = 5
_EXTENSION = 10
_ENTRY_POINT = 15
_EXECUTION_MODE = 16
_CAPABILITY = 17
_SPEC_TRUE = 48
_SPEC_FALSE = 49
_SPEC_CONSTANT = 50
_DECORATE = 71
_SPEC_ID = 1
_PRESERVE_CAPABILITY = 4466
_PRESERVE_MODE = 4461

Instruction = tuple[int, list[int]]  # the opcode and its operands


def _instructions(code: bytes) -> Iterator[Instruction]:
    words = list(memoryview(code).cast("I"))
    start = _HEADER_WORDS
    while start < len(words):
        end = start + max(words[start] >> 16, 1)
        yield words[start] & 0xFFFF, words[start + 1 : end]
        start = end


def _with_instructions(code: bytes, instructions: Sequence[Instruction]) -> bytes:
    words = [word for opcode, operands in instructions for word in ((len(operands) + 1) << 16 | opcode, *operands)]
    return code[: 4 * _HEADER_WORDS] + struct.pack(f"<{len(words)}I", *words)


def specialized(code: bytes, values: Mapping[int, int]) -> bytes:
    """With these values, by constant_id, as the defaults of its specialization constants."""
    by_result: dict[int, int] = {}
    instructions = []
    for opcode, operands in _instructions(code):
        if opcode == _DECORATE and operands[1] == _SPEC_ID and operands[2] in values:
            by_result[operands[0]] = values[operands[2]]
        elif opcode == _SPEC_CONSTANT and operands[1] in by_result:
            operands[2] = by_result[operands[1]]
        elif opcode in (_SPEC_TRUE, _SPEC_FALSE) and operands[1] in by_result:
            opcode = _SPEC_TRUE if by_result[operands[1]] else _SPEC_FALSE
        instructions.append((opcode, operands))
    return _with_instructions(code, instructions)


def preserving_nan_and_infinity(code: bytes) -> bytes:
    """With the request that runtime/core/spirv.cpp adds. It costs instructions, so the counts must include it."""
    instructions = list(_instructions(code))
    opcodes = [opcode for opcode, _ in instructions]
    entry = opcodes.index(_ENTRY_POINT)
    function = instructions[entry][1][1]
    instructions.insert(entry + 1, (_EXECUTION_MODE, [function, _PRESERVE_MODE, 32]))
    name = list(memoryview(b"SPV_KHR_float_controls\0\0").cast("I"))
    after_capabilities = opcodes.count(_CAPABILITY)
    instructions[after_capabilities:after_capabilities] = [(_CAPABILITY, [_PRESERVE_CAPABILITY]), (_EXTENSION, name)]
    return _with_instructions(code, instructions)


def without_extensions(code: bytes) -> bytes:
    """For analysis only. Several of spirv-opt's passes do nothing if they meet an extension that they do not know."""
    return _with_instructions(code, [found for found in _instructions(code) if found[0] != _EXTENSION])
