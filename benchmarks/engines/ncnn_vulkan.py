"""ncnn's Vulkan path with its default options, converted by pnnx."""

import subprocess
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.engines import Budget, Measurement, measure_in_python

if TYPE_CHECKING:
    import torch

_PNNX_TYPES = {"torch.float32": "f32", "torch.int64": "i64"}


def unavailable() -> str | None:
    missing = [package for package in ("ncnn", "pnnx") if find_spec(package) is None]
    return f"{' and '.join(missing)} not installed" if missing else None


def prepare(module: "torch.nn.Module", inputs: "tuple[torch.Tensor, ...]", precision: str, folder: Path) -> None:
    import pnnx
    import torch

    torch.jit.trace(module, inputs, check_trace=False).save(str(folder / "model.pt"))
    shapes = ",".join(f"{list(x.shape)}{_PNNX_TYPES[str(x.dtype)]}".replace(" ", "") for x in inputs)
    command = [pnnx.EXEC_PATH, "model.pt", f"inputshape={shapes}", f"fp16={int(precision == 'fp16')}"]
    conversion = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if conversion.returncode != 0:
        raise RuntimeError(f"pnnx did not convert it: {conversion.stderr.strip()[-200:]}")


def measure(folder: Path, inputs: list[np.ndarray], precision: str, budget: Budget) -> Measurement:
    import ncnn

    # ncnn has no batch dimension, and its integers have 32 bits.
    arrays = [x[0].astype(np.int32 if x.dtype.kind == "i" else np.float32) for x in inputs]
    net = ncnn.Net()

    def load() -> Callable[[], np.ndarray]:
        if ncnn.get_gpu_count() == 0:  # ncnn would fall back to the CPU without a word
            raise RuntimeError("ncnn found no Vulkan device")
        net.opt.use_vulkan_compute = True
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = precision == "fp16"
        if net.load_param(str(folder / "model.ncnn.param")) or net.load_model(str(folder / "model.ncnn.bin")):
            raise RuntimeError("ncnn cannot load what pnnx converted")
        return call

    def call() -> np.ndarray:
        with net.create_extractor() as extractor:
            for index, array in enumerate(arrays):
                extractor.input(f"in{index}", ncnn.Mat(array))
            status, output = extractor.extract("out0")
            if status != 0:
                raise RuntimeError(f"ncnn failed with status {status}")
            return np.array(output)

    try:
        measurement = measure_in_python("", load, budget)
        return replace(measurement, device=ncnn.get_gpu_info(ncnn.get_default_gpu_index()).device_name())
    finally:
        net.clear()
