"""What a precision's name means to the engines that take torch tensors."""

from collections.abc import Iterable

import torch

DTYPES = {"fp32": torch.float32, "fp16": torch.float16}


def cast(tensors: Iterable[torch.Tensor], precision: str) -> tuple[torch.Tensor, ...]:
    return tuple(x.to(DTYPES[precision]) if x.is_floating_point() else x for x in tensors)
