"""A product of quantized activations and quantized weights, from int8 dot products."""

from __future__ import annotations

import math

import torch

from ..access import is_uniform, vector_dimension
from ..codegen.emitter import ZERO
from ..codegen.glslang import knows_extension
from ..codegen.shader import Context, Shader
from ..expr import INT, Choose, Const, Expr, Load, Op, cast, constant, dequantized, dtype_name, without_casts
from ..index import Axis, Index, Quotient, as_index, ceil_div, new_axis
from ..ir import Call
from ..targets import ADRENO_6XX, ADRENO_7XX, MALI, Target
from ..term import substitute
from .base import (
    Alternative,
    Counter,
    Dispatch,
    axes_by_name,
    bind,
    first_element,
    load_hook,
    store_hook,
)

_THREADS = 64
_TILES = ((4, 2), (3, 1), (2, 1))  # rows, and texels of columns
# Like the float kernel with a tile of registers, it leaves a large GPU idle; there a tuning file may choose it.
_PHONES = (ADRENO_6XX, ADRENO_7XX, MALI)
_LONGEST_GROUP = 1 << 15  # a longer sum of bytes times bytes could overflow


def _is_of(zero: Expr, dtype: torch.dtype) -> bool:
    """Whether a zero point is sure to be a value of the dtype, so that it can stand for padding."""
    zero = without_casts(zero)
    if isinstance(zero, Const):
        return zero.value == constant(zero.value, dtype).value
    is_wrapped = isinstance(zero, Op) and zero.name == f"wrap_{dtype_name(dtype)}"
    return is_wrapped or (isinstance(zero, Load) and zero.tensor.dtype is dtype)


def _group_texels(depth: Axis, *parameters: Expr) -> int | None:
    """The texels of depth in which the weights' scale and zero point stay the same."""
    divisors = [
        atom.right.static or 1 for part in parameters for atom in part.walk(Quotient) if atom.left == depth.index
    ]
    texels = math.gcd(*divisors) // 4 if divisors else ceil_div(depth.extent, 4).high
    if not 0 < 4 * texels <= _LONGEST_GROUP:
        return None
    inside = new_axis(4 * texels)
    point = {depth: new_axis(ceil_div(depth.extent, 4 * texels)).index * 4 * texels + inside.index}
    return None if any(inside in substitute(part, point).axes for part in parameters) else texels


def integer_alternatives(node: Call, context: Context) -> list[Alternative]:
    """Nothing, unless the activations are whole texels of bytes and the weights are packed along the depth."""
    loops, a, inside = node.attributes, node.operands["a"].value, as_index(1)
    while isinstance(a, Choose) and a.otherwise is ZERO:
        inside, a = inside & a.condition, a.then
    left, right = dequantized(a), dequantized(node.operands["b"].value)
    if left is None or right is None:
        return []
    (load, zero_a, scale_a), (field, zero_b, scale_b) = left, right
    if not (isinstance(load, Load) and isinstance(field, Op) and field.name == "signed_bits"):
        return []
    (word, first_bit, width), layout, depth = field.args, context.layouts[load.tensor], loops.depth
    bits = int(width.value) if isinstance(width, Const) else 0
    has_bytes = (
        layout.dtype.itemsize == 1
        and layout.is_aligned(load.tensor.shape)
        and layout.packed is not None
        and vector_dimension(load.index, depth) == layout.packed
        and is_uniform([inside], depth)
        and scale_a is constant(1, scale_a.kind)
        and _is_of(zero_a, layout.dtype)
        and zero_a.axes <= {*loops.batch, *loops.rows}
    )
    has_words = (
        bits in (4, 8)
        and first_bit is cast(depth.index % (32 // bits) * bits, INT)
        and isinstance(word, Load)
        and is_uniform(word.index, depth)
    )
    group = _group_texels(depth, zero_b, scale_b) if has_bytes and has_words else None
    if group is None or not knows_extension("GL_EXT_integer_dot_product"):
        return []

    def dispatch(rows: int, columns: int) -> Dispatch:
        shader = Shader("gemm_integer.comp", context, node.origin)
        batch, row, tap = Counter.of(loops.batch), Counter.of(loops.rows), Counter.of(loops.window)
        texel, column = Counter.of([new_axis(ceil_div(depth.extent, 4))]), Counter.of([loops.column], 4)
        start = {depth: texel.over[0].index * 4}
        _bytes_hook(shader, substitute(load, start), substitute(inside, start), texel, batch=batch, row=row, tap=tap)
        _words_hook(shader, substitute(word, start), texel, batch=batch, tap=tap, column=column)
        with shader.hook("int load_zero_a(int batch, int row)", batch=batch.axis, row=row.axis) as hook:
            hook.line(f"return int({hook.scalar(bind(zero_a, batch, row)[0])});")
        for name, value in (("load_zero_b", zero_b), ("load_scale_b", scale_b)):
            load_hook(shader, name, substitute(value, start), None, batch=batch, tap=tap, depth=texel, column=column)
        store_hook(shader, node, batch=batch, row=row, column=column)
        shader.define(THREADS=_THREADS, TILE_ROWS=rows, TILE_COLUMNS=columns, BITS=bits)
        shader.define(UNSIGNED=layout.dtype is torch.uint8, HAS_ZERO_B=zero_b is not ZERO)
        shader.define(HAS_TAIL=depth.extent % 4 != 0)
        shader.sizes(BATCHES=batch.count, ROWS=row.count, COLUMNS=column.count, TAPS=tap.count)
        shader.sizes(LENGTH=depth.extent, GROUP=group)
        shader.iterations = 3 * (tap.count * texel.count).high
        tiles = batch.count * ceil_div(row.count, rows) * ceil_div(column.count, columns)
        flops = 8 * node.output.numel * (tap.count * texel.count).high
        return Dispatch(shader, ceil_div(tiles, _THREADS), _THREADS, flops=flops)

    phones = [target for target in context.targets if target in _PHONES]
    chosen = {target: _tile(target, has_window=bool(loops.window), has_zero_b=zero_b is not ZERO) for target in phones}
    return [
        Alternative(
            "gemm_integer",
            [dispatch(*tile)],
            suits=tuple(target for target in phones if chosen[target] == tile),
            features=("IntegerDot",),
            configuration=f"{tile[0]}x{4 * tile[1]}",
        )
        for tile in dict.fromkeys(chosen.values() or _TILES[:1])
    ]


def _tile(target: Target, *, has_window: bool, has_zero_b: bool) -> tuple[int, int]:
    """The largest that the target's registers hold, by counts that follow what Mali's compiler reports."""

    def registers(rows: int, columns: int) -> int:
        sums = 8 * rows * columns  # in floats, and in integers for the current group
        row_state = 4 + 2 * has_zero_b + 2 * has_window
        return sums + 8 * columns + rows * row_state + 10

    return next((tile for tile in _TILES if registers(*tile) <= target.registers), _TILES[-1])


def _bytes_hook(shader: Shader, load: Load, inside: Index, depth: Counter, **outer: Counter) -> None:
    """A texel's four bytes as they are stored."""
    layout, accessor = shader.context.layouts[load.tensor], shader.accessor(load.tensor)
    place, _ = layout.locate(load.tensor.shape, load.index)
    condition, *texel = first_element((inside, *place), depth, *outer.values())
    with (
        shader.scope("PlaceA", "locate_a", **axes_by_name(outer)) as scope,
        shader.hook("uint load_a(PlaceA outer, int depth, uint padding)", scope, depth=depth.axis) as hook,
    ):
        coordinates = [hook.index(coordinate) for coordinate in texel]
        if condition == 1:
            hook.line(f"return {accessor.read_bytes(coordinates)};")
        else:
            # On padding it reads the first texel, which costs less than a branch.
            is_inside = hook.condition(condition)
            word = accessor.read_bytes([f"mix(0, {coordinate}, {is_inside})" for coordinate in coordinates])
            hook.line(f"return mix(padding, {word}, {is_inside});")


def _words_hook(shader: Shader, word: Expr, depth: Counter, **outer: Counter) -> None:
    bound, runs = bind(word, depth, *outer.values())
    with (
        shader.scope("PlaceB", "locate_b", **axes_by_name(outer)) as scope,
        shader.hook("ivec4 load_b(PlaceB outer, int depth)", scope, depth=depth.axis) as hook,
    ):
        hook.line(f"return {hook.quad(INT, hook.values(bound, *runs))};")
