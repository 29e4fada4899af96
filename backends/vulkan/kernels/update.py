"""Scatters, in place. The passes have made the output share its memory with a base that nobody reads again."""

from __future__ import annotations

from ..access import is_uniform, vector_dimension
from ..codegen.primitives import QUAD_TYPES, SCALAR_TYPES
from ..codegen.shader import Context, Shader
from ..expr import Slot
from ..index import Axis, ceil_div
from ..ir import Update
from ..layout import Layout
from ..term import replace
from .base import Alternative, Counter, Dispatch, bind, first_element
from .movement import THREADS

# Estimates, for the budget of a submission.
_BUSY_INVOCATIONS = 4096
_FLOPS_PER_STEP = 16  # a load of the index, and a dependent load and store


def _texel_axis(node: Update, layout: Layout) -> Axis | None:
    """A parallel axis along which the update writes whole texels."""
    if layout.packed is None or not layout.is_aligned(node.output.shape):
        return None
    whole = (axis for axis in node.parallel if axis.extent % 4 == 0 and is_uniform([node.condition], axis))
    return next((axis for axis in whole if vector_dimension(node.index, axis) == layout.packed), None)


def update_alternatives(node: Update, context: Context) -> list[Alternative]:
    shader, layout, kind = Shader("update.comp", context, node.origin), context.layouts[node.output], node.value.kind
    packed = _texel_axis(node, layout)
    point = Counter.of(sorted(node.parallel, key=lambda axis: axis is packed), 1 if packed is None else 4)
    step = Counter.of(node.serial)
    *index, condition = first_element((*node.index, node.condition), point, step)
    previous, value = Update.previous(kind), node.value
    if packed is not None:
        value = replace(value, {previous: Slot("previous", kind, (packed.index % 4,))}.get)

    with shader.hook("void update(int point, int step)", point=point.axis, step=step.axis) as hook:
        if condition != 1:
            hook.line(f"if (!({hook.condition(condition)})) return;")
        accessor, ((texel,), lane) = shader.accessor(node.output), layout.locate(node.output.shape, tuple(index))
        if previous in set(node.value.walk(Slot)):
            if packed is None:
                hook.line(
                    f"{SCALAR_TYPES[kind]} previous = {accessor.read_element(hook.index(texel), hook.index(lane))};"
                )
            else:
                hook.line(f"{QUAD_TYPES[kind]} previous = {accessor.read_texel([hook.index(texel)])};")
        bound, runs = bind(value, point, step)
        values = hook.values(bound, *runs)
        for coordinate in index:
            hook.index(coordinate)  # checks the looked-up ones
        with hook.block("if (!faulted)"):
            if packed is None:
                hook.store_element(node.output, tuple(index), values[0])
            else:
                hook.store_texel(node.output, (texel,), values)
    shader.define(THREADS=THREADS)
    shader.sizes(POINTS=point.count, STEPS=step.count)
    shader.iterations = 2 * step.count.high  # a store of part of a word is a loop too
    # Steps run one after another, so they take as long with few points as with enough to fill the GPU.
    width = max(point.count.high, _BUSY_INVOCATIONS) if node.serial else point.count.high
    work = width * step.count.high * _FLOPS_PER_STEP
    return [Alternative("update", [Dispatch(shader, ceil_div(point.count, THREADS), THREADS, flops=work)])]
