"""Single layers, with the most instructions a multiply-add that their hot loops should take in fp16."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from lab.counts import Counts, Dispatch

PRODUCT = {"adreno750": 1.4, "mali-g610": 1.0, "apple-m1": 1.4}
STRIDED = {"adreno750": 1.5, "mali-g610": 1.2, "apple-m1": 1.5}
LATE = {"adreno750": 1.8, "mali-g610": 1.5, "apple-m1": 1.8}


@dataclass(frozen=True)
class Layer:
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of its input
    goals: Mapping[str, float]  # by GPU


def convolution(
    inputs: int, outputs: int, side: int, window: int, stride: int = 1, *, goals: Mapping[str, float]
) -> Layer:
    return Layer(partial(nn.Conv2d, inputs, outputs, window, stride, window // 2), (1, inputs, side, side), goals)


def linear(rows: int, inputs: int, outputs: int) -> Layer:
    return Layer(partial(nn.Linear, inputs, outputs), (1, rows, inputs), PRODUCT)


LAYERS = {
    "1x1, 28x28, 256 to 256": convolution(256, 256, side=28, window=1, goals=PRODUCT),
    "linear, 197 rows, 384 to 1536": linear(197, 384, 1536),
    "3x3, 56x56, 64 to 64": convolution(64, 64, side=56, window=3, goals=PRODUCT),
    "3x3 at stride 2, 56x56, 64 to 128": convolution(64, 128, side=56, window=3, stride=2, goals=STRIDED),
    "late 1x1, 7x7, 960 to 160": convolution(960, 160, side=7, window=1, goals=LATE),
}


class InNetwork(nn.Module):
    """Each layer between two thin ones, so that it reads and writes inner tensors and not the host's."""

    _THIN = 4

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer.make() for layer in layers)
        self.before = nn.ModuleList()
        self.after = nn.ModuleList()
        inputs = []
        for layer, module in zip(layers, self.layers, strict=True):
            is_image = len(layer.shape) == 4
            channel_axis = 1 if is_image else -1
            thin = partial(nn.Conv2d, kernel_size=1) if is_image else nn.Linear
            self.before.append(thin(self._THIN, layer.shape[channel_axis]))
            self.after.append(thin(module(torch.zeros(layer.shape)).shape[channel_axis], self._THIN))
            shape = list(layer.shape)
            shape[channel_axis] = self._THIN
            inputs.append(torch.randn(shape))
        self.inputs = tuple(inputs)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        chains = zip(inputs, self.before, self.layers, self.after, strict=True)
        return [after(layer(before(x))) for x, before, layer, after in chains]


def dispatches_of(index: int, dispatches: Sequence[Dispatch]) -> list[Dispatch]:
    """Those of one of InNetwork's layers."""
    return [dispatch for dispatch in dispatches if dispatch.module == f"layers.{index}"]


def product_of(counts: Sequence[Counts]) -> Counts:
    """Of one layer's dispatches, the one that multiplies most: not a transform, nor the sum of a split."""
    return max(counts, key=lambda found: found.multiplications)
