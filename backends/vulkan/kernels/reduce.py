"""Maps with folds over rows: sums, softmax, norms. A team computes each row's folds, then its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..access import row_folds, vector_dimension
from ..codegen.emitter import Emitter, lanes_of
from ..codegen.folds import combine, start_values
from ..codegen.primitives import SCALAR_TYPES, literal
from ..codegen.shader import Context, Shader
from ..expr import BOOL, FLOAT, INT, LONG, Expr, Fold, Load, Slot, cast
from ..index import Axis, ceil_div, extents, flatten, indices, product
from ..ir import Map
from ..targets import DESKTOPS, SOFTWARE
from ..term import Term, replace
from .base import Alternative, Counter, Dispatch, bind, first_element, power_of_two_above
from .movement import axes_in_memory

_THREADS = 128
_SHORTEST_FOLD = 32  # below this, a loop in each invocation is quicker than a team
_BUSY_THREADS = 1 << 16  # about what a large GPU holds; more rows than this need no teams
_FEWEST_ROWS = 256  # with fewer, as in decoding, a whole workgroup for each row is quickest
_LONGEST_SERIAL_ROW = 4096  # steps; a software driver's barriers cost more than a row this long
_SHUFFLE_TEAMS = ((32, DESKTOPS), (8, ()))  # the largest team of each shuffle kernel, and who takes it by default

_TO_WORDS = {FLOAT: ["floatBitsToUint({})"], INT: ["uint({})"], BOOL: ["uint({})"], LONG: ["{}.x", "{}.y"]}
_FROM_WORDS = {FLOAT: "uintBitsToFloat({})", INT: "int({})", BOOL: "bool({})", LONG: "uvec2({}, {})"}


@dataclass(frozen=True)
class _Stage:
    fold: Fold  # with earlier stages replaced by their slots
    step: Counter

    @property
    def kinds(self) -> list[torch.dtype]:
        return [part.kind for part in start_values(self.fold)]


def reduce_alternatives(node: Map, context: Context) -> list[Alternative]:
    """Nothing, if the map has no fold that is worth a team or shared by a row."""
    folds = row_folds(node.value, node.axes)
    axes = axes_in_memory(node, context.layouts[node.output])
    row_axes = [axis for axis in axes if any(axis in fold.axes for fold in folds)]
    column_axes = [axis for axis in axes if axis not in row_axes]
    longest = max((product(extents(fold.over)).high for fold in folds), default=0)
    if not folds or longest * min(product(extents(column_axes)).high, _SHORTEST_FOLD) < _SHORTEST_FOLD:
        return []

    rows_are_packed = axes[-1] in row_axes
    row = Counter.of(row_axes, 4 if rows_are_packed else 1)
    column = Counter.of(column_axes, 1 if rows_are_packed else 4)
    stages, value = _stages(node, folds, row, context)
    steps = max(counter.count.high for counter in (column, *(stage.step for stage in stages)))
    # Neighbouring invocations should read neighbouring texels: of one row, or else of neighbouring rows.
    along_memory = any(stage.step.lanes > 1 for stage in stages) or not rows_are_packed
    wanted = max(power_of_two_above(_BUSY_THREADS // max(row.count.high, 1)), 32 if along_memory else 1)
    team = min(wanted, power_of_two_above(steps if along_memory else steps // 4), _THREADS)
    words = row.lanes * max(sum(len(_TO_WORDS[kind]) for kind in stage.kinds) for stage in stages)

    def dispatch(team: int, *, shuffles: bool = False) -> list[Dispatch]:
        shader = Shader("reduce.comp", context, node.origin)
        shader.define(THREADS=_THREADS, TEAM=team, WORDS=words, STAGES=len(stages))
        shader.define(SHUFFLE=shuffles, ROWS_INTERLEAVED=not along_memory)
        shader.sizes(ROWS=row.count, COLUMNS=column.count)
        shader.iterations = (len(stages) + 1) * steps // team
        _stage_hooks(shader, stages, row, words)
        with shader.hook("void store_out(int row, int column)", row=row.axis, column=column.axis) as hook:
            bound, runs = bind(value, row, column)
            index = first_element(indices(node.axes), row, column)
            hook.store(node.output, index, context.layouts[node.output].packed, hook.values(bound, *runs))
        shared = 0 if team == 1 else 4 * words * _THREADS
        flops = row.count.high * row.lanes * longest * len(stages)
        return [Dispatch(shader, ceil_div(row.count, _THREADS // team), _THREADS, shared_bytes=shared, flops=flops)]

    found = []
    if along_memory and steps > _THREADS // 2 and row.count.low < _FEWEST_ROWS:
        found.append(Alternative("reduce_wide", dispatch(_THREADS), DESKTOPS, guard=row.count < _FEWEST_ROWS))
    if team > 1 and along_memory and steps <= _LONGEST_SERIAL_ROW // 8:
        for size, suits in _SHUFFLE_TEAMS:
            dispatches = dispatch(min(team, size), shuffles=True)
            found.append(Alternative(f"reduce_shuffle{size}", dispatches, suits, ("SubgroupShuffle",)))
    if team > 1 and steps <= _LONGEST_SERIAL_ROW:
        found.append(Alternative("reduce_serial", dispatch(1), (SOFTWARE,)))
    return [*found, Alternative("reduce", dispatch(team))]


def _stages(node: Map, folds: Sequence[Fold], row: Counter, context: Context) -> tuple[list[_Stage], Expr]:
    """The folds in order, and the map's value in terms of their results."""
    lane = (row.over[-1].index % row.lanes,)
    slots: dict[Term, Term] = {}
    stages = []
    for number, original in enumerate(folds):
        # An inner fold is replaced first, so an outer one is met in its rewritten form.
        fold = Fold(original.operation, original.over, replace(original.body, slots.get))
        slots[fold] = Slot(f"stage{number}", fold.kind, lane)
        stages.append(_Stage(fold, _step_counter(fold, context)))
    return stages, replace(node.value, slots.get)


def _step_counter(fold: Fold, context: Context) -> Counter:
    """Steps of a whole texel if the fold's largest input is packed along one of its axes."""
    load = max(fold.body.walk(Load), key=lambda load: load.tensor.numel, default=None)
    packed: Axis | None = None
    if load is not None and (dim := context.layouts[load.tensor].packed) is not None:
        packed = next((axis for axis in fold.over if vector_dimension(load.index, axis) == dim), None)
    return Counter.of(sorted(fold.over, key=lambda axis: axis is packed), 1 if packed is None else 4)


def _unpack(hook: Emitter, name: str, stage: _Stage, lanes: int) -> list[list[str]]:
    words = (f"{name}[{word}]" for word in range(lanes * 3))
    return [
        [hook.let(SCALAR_TYPES[k], _FROM_WORDS[k].format(*[next(words) for _ in _TO_WORDS[k]])) for k in stage.kinds]
        for _ in range(lanes)
    ]


def _return_packed(hook: Emitter, partials: Sequence[Sequence[str]], stage: _Stage, words: int) -> None:
    parts = (pair for partial in partials for pair in zip(partial, stage.kinds, strict=True))
    packed = [form.format(value) for value, kind in parts for form in _TO_WORDS[kind]]
    hook.line(f"return uint[WORDS]({', '.join(packed + ['0u'] * (words - len(packed)))});")


def _stage_hooks(shader: Shader, stages: Sequence[_Stage], row: Counter, words: int) -> None:
    for number, stage in enumerate(stages):
        shader.declare(f"{SCALAR_TYPES[stage.fold.kind]} stage{number}[{row.lanes}];")
    cases = [("" if stage is stages[-1] else f"if (stage == {number})", stage) for number, stage in enumerate(stages)]
    with shader.hook("int step_count(int stage)") as hook:
        hook.line(*(f"{case} return {shader.parameter(stage.step.count, structural=False)};" for case, stage in cases))
    with shader.hook("uint[WORDS] start(int stage)") as hook:
        for case, stage in cases:
            with hook.block(case):
                _return_packed(hook, [[*map(literal, start_values(stage.fold))]] * row.lanes, stage, words)
    with shader.hook("uint[WORDS] merge(int stage, uint[WORDS] a, uint[WORDS] b)") as hook:
        for case, stage in cases:
            with hook.block(case):
                pairs = zip(_unpack(hook, "a", stage, row.lanes), _unpack(hook, "b", stage, row.lanes), strict=True)
                _return_packed(hook, [combine(hook, stage.fold, a, b) for a, b in pairs], stage, words)
    with shader.hook("void publish(int stage, uint[WORDS] total)") as hook:
        for number, stage in enumerate(stages):
            with hook.block(f"if (stage == {number})"):
                totals = [partial[-1] for partial in _unpack(hook, "total", stage, row.lanes)]
                hook.assign([f"stage{number}[{lane}]" for lane in range(row.lanes)], totals)
    for number, stage in enumerate(stages):
        with shader.hook(f"uint[WORDS] load{number}(int row, int step)", row=row.axis, step=stage.step.axis) as hook:
            _return_packed(hook, _load_step(hook, stage, row), stage, words)
    with shader.hook("uint[WORDS] load_step(int stage, int row, int step)") as hook:
        hook.line(*(f"{case} return load{number}(row, step);" for number, (case, _) in enumerate(cases)))


def _load_step(hook: Emitter, stage: _Stage, row: Counter) -> list[list[str]]:
    """For each row lane, the partial result of one step's elements."""
    fold = stage.fold
    parts = [fold.body, cast(flatten(indices(fold.over), extents(fold.over)), INT)]
    columns = []
    for part, start in zip(parts, start_values(fold), strict=False):
        bound, runs = bind(part, row, stage.step)
        columns.append(hook.values(bound, *runs, fill=start))
    elements, count = [list(element) for element in zip(*columns, strict=True)], len(lanes_of(stage.step.runs))
    partials = []
    for lane in range(row.lanes):
        partial, *others = elements[lane * count : (lane + 1) * count]
        for other in others:
            partial = combine(hook, fold, partial, other)
        partials.append(partial)
    return partials
