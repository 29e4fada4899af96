"""Depthwise convolution: each invocation slides the window over a few neighbouring outputs of four channels."""

from __future__ import annotations

from dataclasses import dataclass

from ..codegen.shader import Context, Shader
from ..index import Axis, ceil_div, extents, product
from ..ir import Call
from ..targets import DESKTOPS, TARGETS, Target
from .base import Alternative, Counter, Dispatch, load_hook, store_hook

_THREADS = 64
_BUSY_TEXELS = 1 << 17  # with fewer outputs, wide tiles leave a large GPU idle


@dataclass(frozen=True)
class Depthwise:
    lines: tuple[Axis, ...]  # the output's dimensions, less the last and the channel
    across: Axis
    channel: Axis
    window: tuple[Axis, ...]
    column: Axis  # of the padded input: across * stride + tap * dilation
    stride: int
    dilation: int


def depthwise_alternatives(node: Call, context: Context) -> list[Alternative]:
    loops: Depthwise = node.attributes
    line, across, channel = Counter.of(loops.lines), Counter.of([loops.across]), Counter.of([loops.channel], 4)
    tap_row, tap, column = Counter.of(loops.window[:-1]), Counter.of(loops.window[-1:]), Counter.of([loops.column])
    flops = 2 * node.output.numel * product(extents(loops.window)).high

    def tiled(tile: int, suits: tuple[Target, ...]) -> Alternative:
        shader = Shader("depthwise.comp", context, node.origin)
        source, weight = node.operands["input"].value, node.operands["weight"].value
        load_hook(shader, "load_input", source, line=line, tap_row=tap_row, column=column, channel=channel)
        load_hook(shader, "load_weight", weight, tap_row=tap_row, tap=tap, channel=channel)
        store_hook(shader, node, line=line, across=across, channel=channel)
        shader.define(THREADS=_THREADS, TILE=tile, TAPS=int(tap.count), STRIDE=loops.stride, DILATION=loops.dilation)
        shader.sizes(LINES=line.count, WIDTH=across.count, CHANNELS=channel.count, TAP_ROWS=tap_row.count)
        tiles = line.count * ceil_div(across.count, tile) * channel.count
        return Alternative(
            f"depthwise_x{tile}", [Dispatch(shader, ceil_div(tiles, _THREADS), _THREADS, flops=flops)], suits
        )

    is_small = node.output.numel < 4 * _BUSY_TEXELS
    return [tiled(1, DESKTOPS if is_small else ()), tiled(4, TARGETS)]
