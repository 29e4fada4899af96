"""A disassembly as a tree of loops, each with counts of its own instructions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import networkx

from lab.isa import InstructionSet


@dataclass(frozen=True, eq=False)
class MachineLoop:
    """A loop, or the whole program. Its lines and counts leave out inner loops, and take in both sides of a branch."""

    lines: tuple[str, ...]
    counts: Counter[str]  # "instructions", and the kinds of the instruction set
    inner: tuple[MachineLoop, ...]

    @property
    def multiplications(self) -> int:
        """Scalar ones, fused with an addition or not."""
        return self.counts["fp32"] + self.counts["fp16"] + self.counts["int8"]

    @property
    def loads(self) -> int:
        return self.counts["loads"] + self.counts["shared_loads"]

    def walk(self) -> Iterator[MachineLoop]:
        yield self
        for loop in self.inner:
            yield from loop.walk()


def read_loops(isa: InstructionSet, report: str) -> MachineLoop:
    lines = isa.lines(report)
    graph = _control_flow(isa, lines)

    def build(blocks: set[int], loops: list[set[int]]) -> MachineLoop:
        outermost = sorted((loop for loop in loops if not any(loop < other for other in loops)), key=min)
        own = [line for start in sorted(blocks.difference(*outermost)) for line in graph.nodes[start]["lines"]]
        inner = tuple(build(loop, [other for other in loops if other < loop]) for loop in outermost)
        return MachineLoop(tuple(own), _count(isa, own), inner)

    return build(set(graph), _natural_loops(graph))


def _control_flow(isa: InstructionSet, lines: list[str]) -> networkx.DiGraph:
    """The reachable basic blocks, each named by its first line."""
    labels = {found[1]: position for position, line in enumerate(lines) if (found := re.search(isa.label, line))}
    branches = {
        position: isa.destination(lines, position, found[1], labels)
        for position, line in enumerate(lines)
        if (found := re.search(isa.branch, line))
    }
    ends = {position for position, line in enumerate(lines) if re.search(isa.ends_block, line)}
    starts = sorted({0, len(lines), *branches.values(), *(position + 1 for position in {*branches, *ends})})
    graph = networkx.DiGraph()
    graph.add_nodes_from(starts, lines=())
    for start, end in pairwise(starts):
        graph.nodes[start]["lines"] = lines[start:end]
        if end - 1 in branches:
            graph.add_edge(start, branches[end - 1])
        if end - 1 not in ends:
            graph.add_edge(start, end)
    return graph.subgraph({0, *networkx.descendants(graph, 0)}).copy()


def _natural_loops(graph: networkx.DiGraph) -> list[set[int]]:
    """For each block that dominates a branch to it, the blocks that reach such a branch without passing it."""
    dominators = networkx.immediate_dominators(graph, 0)

    def dominates(header: int, block: int) -> bool:
        while block not in (header, 0):
            block = dominators[block]
        return block == header

    loops = []
    for header in graph:
        pending = [block for block in graph.predecessors(header) if dominates(header, block)]
        if not pending:
            continue
        loop = {header}
        while pending:
            if (block := pending.pop()) not in loop:
                loop.add(block)
                pending += graph.predecessors(block)
        loops.append(loop)
    return loops


def _count(isa: InstructionSet, lines: list[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    kinds = [(re.compile(pattern), kind) for pattern, kind in isa.kinds.items()]
    for line in filter(re.compile(isa.instruction).search, lines):
        repeats = isa.repeats(line)
        counts["instructions"] += repeats
        for pattern, (kind, weight) in kinds:
            if pattern.search(line):
                counts[kind] += weight * repeats
                break
    return counts
