"""What each dispatch costs a GPU, by count."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lab import LabError, driver
from lab.driver import Pipeline, Refusal
from lab.gpus import Gpu
from lab.machine_code import MachineLoop, read_loops
from lab.matching import match_loops
from lab.shader import read_shader
from lab.trips import Launch, SourceLoop, count_trips

# Beyond this ratio between the multiplications of the source's loops and of the machine's, they may be paired wrongly.
_DOUBTFUL_RATIO = 1.5
_FEW_MULTIPLICATIONS = 16  # for each invocation


@dataclass(frozen=True)
class Dispatch:
    step: str
    kernel: str
    pipeline: Pipeline
    launch: Launch
    configuration: str = ""
    shader: str = ""
    module: str = ""
    multiply_adds: int = 0  # the useful ones; 0 if unknown
    bytes: int | None = None


@dataclass(frozen=True)
class HotLoop:
    """One iteration of the loop that multiplies most, without its inner loops."""

    is_loop: bool  # False if most multiplications lie outside every loop; that code is then counted
    instructions: int
    multiply_adds: int
    fp32: int
    fp16: int
    int8: int
    loads: int
    shared_loads: int
    stack: int

    @property
    def per_multiply_add(self) -> float:
        return self.instructions / self.multiply_adds


@dataclass(frozen=True)
class Counts:
    dispatch: Dispatch
    registers: int
    occupancy: int
    spills: int
    subgroup_size: int
    workgroups: int
    invocations: int
    hot_loop: HotLoop | None
    instructions: int  # over all lanes
    multiplications: int  # scalar ones, over all lanes
    doubt: str  # why `instructions` may be far off


def count(gpu: Gpu, dispatches: Sequence[Dispatch], keep: Path | None = None) -> list[Counts]:
    """With `keep`, leaves each pipeline's SPIR-V, disassembly and loops in that folder."""
    reports = driver.compile_all(gpu, (dispatch.pipeline for dispatch in dispatches))
    found = []
    for dispatch in dispatches:
        report = reports[dispatch.pipeline]
        if keep:
            (keep / f"{dispatch.pipeline.key}.spv").write_bytes(dispatch.pipeline.spirv)
        if isinstance(report, Refusal):
            raise LabError(f"{gpu.name} refused {dispatch.kernel} of step {dispatch.step} ({report.reason})")
        found.append(count_report(gpu, dispatch, report, keep))
    return found


@functools.lru_cache(maxsize=256)
def _machine_loops(gpu: Gpu, report: str) -> MachineLoop:
    return read_loops(gpu.instruction_set, report)


def count_report(gpu: Gpu, dispatch: Dispatch, report: str, keep: Path | None = None) -> Counts:
    isa = gpu.instruction_set
    statistics = isa.statistics(report)
    subgroup_size = int(statistics["Subgroup size"])
    shader = read_shader(dispatch.pipeline.spirv)
    source = count_trips(shader, dispatch.launch, subgroup_size)
    machine = _machine_loops(gpu, report)
    if not machine.counts["instructions"]:
        raise LabError(f"cannot read {gpu.name}'s disassembly of {dispatch.kernel}: its format may have changed")
    matched = match_loops(source, machine)
    iterations = _with_strays(machine, matched)
    hottest = max(iterations, key=lambda loop: loop.multiplications * iterations[loop])
    if keep:
        (keep / f"{dispatch.pipeline.key}.txt").write_text(report)
        (keep / f"{dispatch.pipeline.key}.loops").write_text(_listing(machine, iterations, source.iterations))
    workgroups = math.prod(dispatch.launch.grid)
    return Counts(
        dispatch=dispatch,
        registers=int(statistics[isa.registers]),
        occupancy=int(statistics[isa.occupancy]),
        spills=int(statistics[isa.spills]),
        subgroup_size=subgroup_size,
        workgroups=workgroups,
        invocations=workgroups * math.prod(shader.workgroup_size),
        hot_loop=_hot_loop(hottest, is_loop=hottest is not machine) if hottest.multiplications else None,
        instructions=round(subgroup_size * sum(loop.counts["instructions"] * n for loop, n in iterations.items())),
        multiplications=round(subgroup_size * sum(loop.multiplications * n for loop, n in iterations.items())),
        doubt=_doubt(source, iterations, has_strays=len(matched) < len(iterations)),
    )


def _with_strays(machine: MachineLoop, matched: dict[MachineLoop, float]) -> dict[MachineLoop, float]:
    """A loop that the compiler made up counts once for each iteration of the loop around it."""
    iterations = dict(matched)
    for loop in machine.walk():
        for inner in loop.inner:
            iterations.setdefault(inner, iterations[loop])
    return iterations


def _hot_loop(loop: MachineLoop, *, is_loop: bool) -> HotLoop:
    kinds = ("instructions", "fp32", "fp16", "int8", "loads", "shared_loads", "stack")
    return HotLoop(is_loop, multiply_adds=loop.multiplications, **{kind: loop.counts[kind] for kind in kinds})


def _doubt(source: SourceLoop, iterations: dict[MachineLoop, float], *, has_strays: bool) -> str:
    if len(iterations) == 1:
        return ""
    if any(loop.depends_on_data for loop in source.walk()):
        return "values in memory steer its loops"
    if has_strays:
        return "a loop of the machine code has none in the source"
    slack = _FEW_MULTIPLICATIONS * source.iterations
    written = slack + sum(loop.multiplications * loop.iterations for loop in source.walk())
    compiled = slack + sum(loop.multiplications * count for loop, count in iterations.items())
    if not 1 / _DOUBTFUL_RATIO <= compiled / written <= _DOUBTFUL_RATIO:
        return f"the machine code multiplies {compiled / written:.2f} times as often as the source"
    return ""


def _listing(machine: MachineLoop, iterations: dict[MachineLoop, float], subgroups: float, name: str = "top") -> str:
    counts = ", ".join(f"{count} {kind}" for kind, count in machine.counts.items())
    heading = f"=== {name}: runs {iterations[machine] / subgroups:.4g} times a subgroup; {counts}"
    inner = (_listing(loop, iterations, subgroups, f"{name}.{i}") for i, loop in enumerate(machine.inner, 1))
    return "\n".join([heading, *machine.lines, "", *inner])
