"""The hooks by which gemm_staging.glsl fetches its tiles."""

from __future__ import annotations

import torch

from ..access import loads_whole_texels, vector_dimension
from ..codegen.emitter import ZERO, Emitter, Run
from ..codegen.shader import Shader
from ..expr import FLOAT, Choose, Expr, Load
from ..index import as_index
from ..term import substitute
from .base import Counter, axes_by_name, bind, signature


def staging_hook(
    shader: Shader, name: str, value: Expr, count: int | None, *, half: bool = False, **counters: Counter
) -> None:
    """A hook that returns an array of `count` texels, or just one; with `half`, each as four packed halves."""
    texel = "uvec2" if half else "vec4"
    result = texel if count is None else f"{texel}[{count}]"
    bound, runs = bind(value, *counters.values())
    with shader.hook(signature(result, name, counters), **axes_by_name(counters)) as hook:
        texels = _stored_halves(hook, bound, runs) if half else None
        if texels is None:
            values = hook.values(bound, *runs, fill=ZERO)
            texels = [hook.quad(FLOAT, values[i : i + 4]) for i in range(0, len(values), 4)]
            texels = [f"encode_float16(saturate_float16({quad}))" if half else quad for quad in texels]
        hook.line(f"return {result}({', '.join(texels)});")


def _stored_halves(hook: Emitter, value: Expr, runs: list[Run]) -> list[str] | None:
    """The texels' own bits, if the value is an fp16 buffer read whole, perhaps with zeros around it."""
    is_padded = isinstance(value, Choose) and value.otherwise is ZERO
    load, inside = (value.then, value.condition) if isinstance(value, Choose) and is_padded else (value, as_index(1))
    *outer, along = runs
    if not isinstance(load, Load) or any(run.axis.extent % 4 != 0 for run in runs):
        return None
    layout = hook.shader.context.layouts[load.tensor]
    is_whole = loads_whole_texels(value, along.axis) and vector_dimension(load.index, along.axis) == layout.packed
    is_plain = layout.is_buffer and layout.dtype is torch.float16 and layout.is_aligned(load.tensor.shape)
    if not (is_whole and is_plain) or any(run.axis in inside.axes for run in outer):
        return None
    if inside != 1:
        zeros = "uvec2[4](uvec2(0), uvec2(0), uvec2(0), uvec2(0))" if outer else "uvec2(0)"
        hook.line(f"if (!({hook.condition(substitute(inside, {along.axis: along.start}))})) return {zeros};")
    (texel,), _ = layout.locate(load.tensor.shape, load.index)
    points = [{run.axis: run.start + lane for run in outer} for lane in range(4 if outer else 1)]
    accessor = hook.shader.accessor(load.tensor)
    return [accessor.read_bits(hook.index(substitute(texel, {**point, along.axis: along.start}))) for point in points]
