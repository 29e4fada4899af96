"""Keeps other packages' chatter out of a command's output."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_imports() -> Iterator[None]:
    """Importing ExecuTorch's exporter warns of torchao's CUDA libraries and of torch's own deprecations."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # raised later, whenever it copies a graph
