"""How to read each compiler's statistics and disassembly."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

_STATISTICS = "Statistics"


def _section(report: str, name: str) -> str:
    return f"\n{report}".partition(f"\n=== {name}\n")[2].partition("\n=== ")[0]


@dataclass(frozen=True)
class InstructionSet:
    """Every string but the first five is a regular expression for a line of the disassembly."""

    # The driver's names for its statistics, and what it counts in.
    registers: str
    occupancy: str
    spills: str
    units: str
    section: str  # of the report, with the disassembly
    instruction: str  # leaves out nops and waits
    label: str
    branch: str  # captures its destination
    ends_block: str  # control never reaches the next line
    kinds: Mapping[str, tuple[str, int]]  # the first match gives an instruction's kind, and how many it does of it

    def essentials(self, report: str) -> str:
        """The report of compile.cpp without the compiler's intermediate forms."""
        return f"=== {_STATISTICS}\n{_section(report, _STATISTICS)}\n=== {self.section}\n{self.code(report)}\n"

    def statistics(self, report: str) -> dict[str, float]:
        return {name: float(value) for name, value in re.findall(r"(.+): (\S+)", _section(report, _STATISTICS))}

    def code(self, report: str) -> str:
        return _section(report, self.section)

    def lines(self, report: str) -> list[str]:
        """The code that every invocation runs."""
        return self.code(report).splitlines()

    def destination(self, lines: list[str], position: int, operand: str, labels: Mapping[str, int]) -> int:
        return labels.get(operand, len(lines))

    def repeats(self, line: str) -> int:
        return 1


class _Adreno(InstructionSet):
    def lines(self, report: str) -> list[str]:
        # The preamble, up to shpe, runs once for the whole dispatch.
        return self.code(report).rpartition("shpe\n")[2].splitlines()

    def repeats(self, line: str) -> int:
        return 1 + int(found[1]) if (found := re.search(r"\(rpt(\d)\)", line)) else 1


class _Mali(InstructionSet):
    def lines(self, report: str) -> list[str]:
        return [line for line in super().lines(report) if line.strip()]

    def destination(self, lines: list[str], position: int, operand: str, labels: Mapping[str, int]) -> int:
        return position + 1 + int(operand)


class _Apple(InstructionSet):
    def code(self, report: str) -> str:
        # The preamble is a second listing.
        found = re.search(r"^ +0: .*? stop *$", _section(report, self.section), re.MULTILINE | re.DOTALL)
        return found[0] if found else ""

    def destination(self, lines: list[str], position: int, operand: str, labels: Mapping[str, int]) -> int:
        address = int(lines[position].partition(":")[0], 16) + int(operand)
        return labels.get(f"{address:x}", len(lines))


ADRENO = _Adreno(
    registers="Registers used",
    occupancy="Max Waves Per Core",
    spills="STP Count",
    units="registers are vec4s, of at most 48; occupancy is waves a core, of at most 16",
    section="IR3 Assembly",
    instruction=r"^(?:\(\w+\) ?)*(?!nop|l\d+:)[a-z]",
    label=r"^(l\d+):",
    branch=r"#(l\d+)",
    ends_block=r"\bjump #|\bend$",
    kinds={
        r"\b(mad\.f16|mul\.f h|mul\.f \S+ (\(\w+\))*h)": ("fp16", 1),
        r"\b(mad\.f32|mul\.f)": ("fp32", 1),
        r"\bdp4acc": ("int8", 4),
        r"\b(isam|sam|ldib|ldg|ldc)\b": ("loads", 1),
        r"\bldl": ("shared_loads", 1),
        r"\b(ldp|stp)\b": ("stack", 1),
    },
)
MALI = _Mali(
    registers="Registers used",
    occupancy="Threads",
    spills="Spills",
    units="registers have 32 bits, of at most 64; occupancy is 2 when full and 1 when half",
    section="Assembly",
    instruction=r"^ +(?!NOP)[A-Z]",
    label=r"^(\w+):",
    branch=r"BRANCH.* offset:(-?\d+)",
    ends_block=r"BRANCHZ\.eq\S* 0x0,",
    kinds={
        r"FMA\.v2f16": ("fp16", 2),
        r"FMA\.f32": ("fp32", 1),
        r"IDPADD": ("int8", 4),
        r"(LOAD|STORE)\S*\.force": ("stack", 1),
        r"\b(LOAD|LD_PKA|LD_TEX|LD_CVT|TEX_)": ("loads", 1),
    },
)
APPLE = _Apple(
    registers="GPRs",
    occupancy="Threads",
    spills="Spills",
    units="registers have 16 bits, of at most 256; occupancy is invocations a core, of at most 1024",
    section="Printed",
    instruction=r"^ *[0-9a-f]+: ",
    label=r"^ *([0-9a-f]+): ",
    branch=r"jmp_\w+ +(-?\d+)",
    ends_block=r" stop",
    kinds={
        r" h(fma|mul)\b": ("fp16", 1),
        r" f(fma|mul)\b": ("fp32", 1),
        r" (load|smp\w*|imgr\w*) ": ("loads", 1),
        r" (lload|ld_local)": ("shared_loads", 1),
        r" stack": ("stack", 1),
    },
)
NVIDIA = InstructionSet(
    registers="Number of GPRs",
    occupancy="Max warps/SM",
    spills="Spills to memory",
    units="registers have 32 bits, of at most 255; occupancy is warps a core, of at most 48",
    section="NAK assembly",
    instruction=r"^(?!\s*nop).*// delay",
    label=r"^block\S* \d+ (L\d+)",
    branch=r"bra \S+ (L\d+)",
    ends_block=r"^ +(bra pT|exit) ",
    kinds={
        r"= hmma\S*(16816|m16n8k16)": ("fp16", 64),
        r"= hmma": ("fp16", 32),
        r"= h(fma|mul)2": ("fp16", 2),
        r"= f(fma|mul)": ("fp32", 1),
        r"= idp4": ("int8", 4),
        r" (ld|st)\.local": ("stack", 1),
        r"= (ld\.shared|ldsm)": ("shared_loads", 1),
        r"= (ld\.global|tld|tex|suld)": ("loads", 1),
    },
)
AMD = InstructionSet(
    registers="VGPRs",
    occupancy="Subgroups per SIMD",
    spills="Spilled VGPRs",
    units="registers have 32 bits, of at most 256; occupancy is subgroups a SIMD",
    section="Assembly",
    instruction=r"^\t(?!s_delay|s_nop|s_clause|s_wait|s_code_end)",
    label=r"^(BB\d+):",
    branch=r"branch\w* (BB\d+)",
    ends_block=r"s_branch|s_endpgm",
    kinds={
        r"v_wmma": ("fp16", 128),
        r"v_pk_(fma|mul)\w*_f16|v_dot2": ("fp16", 2),
        r"v_(fma|mul)\w*_f16": ("fp16", 1),
        r"v_dual_(fma|mul).*v_dual_(fma|mul)": ("fp32", 2),
        r"v_(dual_)?(fma|mul)\w*_f32": ("fp32", 1),
        r"v_dot4": ("int8", 4),
        r"scratch_": ("stack", 1),
        r"(buffer|global|image)_(load|sample)": ("loads", 1),
        r"ds_(load|read)": ("shared_loads", 1),
    },
)
