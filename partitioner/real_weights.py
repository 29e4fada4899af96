"""The values of a program's weights, while it is partitioned."""

from __future__ import annotations

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram


def real_weights(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """A partitioner is given fake weights, whose converter remembers what it made them from."""
    real: dict[int, torch.Tensor] = {}
    for mode in {weight.fake_mode for weight in program.state_dict.values() if isinstance(weight, FakeTensor)}:
        converter = mode.fake_tensor_converter.meta_converter
        for tensor, number in converter.describer.lookup_tensor.items():
            if (fake := converter.tensor_memo.get(number)) is not None:
                real[id(fake)] = tensor
    return {name: real[id(w)] if isinstance(w, FakeTensor) else w for name, w in program.state_dict.items()}
