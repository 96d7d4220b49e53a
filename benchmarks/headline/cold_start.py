"""Measures ResNet-50 in a new process, host array to host array: the time to its first result, and its memory."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.headline import runners
from benchmarks.headline.report import print_table
from clserve.bench.results import OWN


def empty_caches(folder: str) -> dict[str, str]:
    """Environment variables that point every library's compile and tuning cache at an empty folder."""
    variables = "CLSERVE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"
    return {variable: str(Path(folder, variable.lower())) for variable in variables}


def in_new_process(side: str, device: str, model: Path, threads: int = 0) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.headline.cold_start", side, device, str(model), str(threads)]
    with tempfile.TemporaryDirectory() as scratch:
        said = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=os.environ | empty_caches(scratch))
    return json.loads(said.splitlines()[-1])


def print_memory(found: dict[str, dict[str, float]]) -> None:
    titles = {"host": "Peak host memory", "device": "Device memory, by nvidia-smi", "tensors": "Of that, tensors"}
    kinds = [kind for kind in titles if f"{kind} 1" in found[OWN]]
    cells = (
        [side, *(f"{it[f'{kind} 1']:,.0f} / {it[f'{kind} 10']:,.0f}" for kind in kinds)] for side, it in found.items()
    )
    print_table(("MB, after 3 / 30 batches", *(titles[kind] for kind in kinds)), cells)


def _peak_host_megabytes() -> float:
    """Falls back to the current size, since some sandboxes report no peak."""
    sizes = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text())
    return max(map(int, sizes)) * 1024 / 1e6


def _device_megabytes() -> float:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) * 2**20 / 1e6


def _prepare(
    side: str, device: str, model: Path, threads: int, x: np.ndarray
) -> tuple[runners.Runner, Callable[[], int]]:
    """Two functions: one runs a batch, and one gives the bytes of the side's tensors on the device."""
    if side == OWN:
        import clserve
        from clserve.runtime.session import engine_of

        session, op = clserve.Session(device, "fp16" if device == "gpu" else "fp32"), clserve.load(model)
        layout = "NHWC" if device == "gpu" else "NCHW"
        return lambda x: session.run(op, x, layout), lambda: engine_of(session).memory_bytes
    if device == "cpu":
        run = runners.openvino(model, threads, x) if side == "OpenVINO" else runners.onnx_runtime(model, threads)
        return run, lambda: 0
    import torch

    module = runners.pytorch(torch.load(model.with_suffix(".pt"), weights_only=False), "fp16", "compile" in side)
    return (
        lambda x: module(torch.from_numpy(x).cuda().permute(0, 3, 1, 2)).cpu().numpy(),
        torch.cuda.max_memory_allocated,
    )


def _main(side: str, device: str, model: Path, threads: int) -> None:
    shape, dtype = ((128, 224, 224, 3), np.float16) if device == "gpu" else ((16, 3, 224, 224), np.float32)
    x = np.resize(np.random.default_rng(0).standard_normal(shape[1:]).astype(dtype), shape)
    idle = _device_megabytes() if device == "gpu" else 0
    if "orch" in side:
        import torchvision  # noqa: F401  (imported before the timer starts)
    started = time.perf_counter()
    run, tensor_bytes = _prepare(side, device, model, threads, x)
    run(x)
    found = {"first": time.perf_counter() - started}
    if torch := sys.modules.get("torch"):  # leave out the memory of cuDNN's autotuning
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    for times, batches in ((1, 2), (10, 27)):
        for _ in range(batches):
            run(x)
        found[f"host {times}"] = _peak_host_megabytes()
        if device == "gpu":
            found |= {f"device {times}": _device_megabytes() - idle, f"tensors {times}": tensor_bytes() / 1e6}
    print(json.dumps(found))


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
