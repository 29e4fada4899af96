"""Turns a user's .npy and .npz files into exactly the arrays that a method takes."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from executorch_vulkan.cli.errors import UsageError
from executorch_vulkan.cli.model_file import Argument, Method

_NUMBER_KINDS = "biuf"


def load_inputs(paths: Sequence[Path], method: Method) -> list[np.ndarray]:
    """One array per input, in order. An .npz gives all its arrays, in the order in which they were saved."""
    named = [entry for path in paths for entry in _load(path)]
    if len(named) != len(method.inputs):
        expected = ", ".join(map(str, method.inputs))
        raise UsageError(f"{method.name} takes {len(method.inputs)} input(s) ({expected}), but {len(named)} were given")
    return [
        _conform(array, argument, f"input {index} ({name})")
        for index, ((name, array), argument) in enumerate(zip(named, method.inputs, strict=True))
    ]


def example_inputs(method: Method) -> list[np.ndarray]:
    """Inputs at the upper bounds, for timing: normal floats, and zeros for integers, which may be indices."""
    generator = np.random.default_rng(0)

    def example(index: int, argument: Argument) -> np.ndarray:
        dtype = _numpy_dtype(argument, f"input {index}")
        if argument.scalar is not None:
            return np.asarray(argument.scalar, dtype)
        if dtype.kind == "f":
            return np.asarray(generator.standard_normal(argument.shape), dtype)
        return np.full(argument.shape, dtype.kind == "b", dtype)

    return [example(index, argument) for index, argument in enumerate(method.inputs)]


def _load(path: Path) -> list[tuple[str, np.ndarray]]:
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise UsageError(f"{path} is not a NumPy file (.npy or .npz)")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return [(str(path), loaded)]
            named = [(f"{name!r} in {path}", loaded[name]) for name in loaded.files]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    for name, array in named:
        if not isinstance(array, np.ndarray):
            raise UsageError(f"{name} is not a NumPy array")
    return named


def _numpy_dtype(argument: Argument, what: str) -> np.dtype:
    try:
        dtype = np.dtype(argument.dtype)
    except TypeError:
        dtype = None
    if dtype is None or dtype.kind not in _NUMBER_KINDS:
        raise UsageError(f"{what} is {argument.dtype}, which cannot be passed as a NumPy file")
    return dtype


def _conform(array: np.ndarray, argument: Argument, what: str) -> np.ndarray:
    dtype = _numpy_dtype(argument, what)
    if argument.dynamic and array.ndim == len(argument.shape):
        fits = all(size <= bound for size, bound in zip(array.shape, argument.shape, strict=True))
    else:
        fits = array.shape == argument.shape
    if not fits:
        raise UsageError(f"{what} has shape {list(array.shape)}, but the model takes {argument}")
    if array.dtype.kind not in _NUMBER_KINDS:
        raise UsageError(f"{what} has dtype {array.dtype}, but the model takes {argument}")

    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        # The round trip catches rounding, and the direct comparison catches an integer that wrapped both ways.
        exact = (converted.astype(array.dtype) == array) & (converted == array)
    exact |= (converted != converted) & (array != array)
    if not exact.all():
        raise UsageError(
            f"{what} is {array.dtype.name} and the model takes {dtype.name}, which cannot hold "
            f"{array[~exact].flat[0]} exactly; convert it yourself with .astype('{dtype.name}')"
        )
    return converted
