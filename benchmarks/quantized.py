"""Models that ONNX Runtime's tool has quantized to int8, against ONNX Runtime and against clserve in floats.

    pip install '.[headline]'
    python -m benchmarks.quantized cpu [--rounds N] [--minilm FILE]
    python -m benchmarks.quantized gpu

ResNet-50 is in QDQ form, with uint8 activations and int8 weights for each channel. MiniLM is the hub's dynamically
quantized file. A CPU is timed from host array to host array, and a GPU with the data on it.
"""

import argparse
import statistics
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

import clserve
from benchmarks.headline import networks, report, runners
from benchmarks.headline.cpu import ORT, seconds_per_call
from clserve.bench.results import OWN
from clserve.bench.sides import relative_error
from clserve.bench.timing import run_interleaved
from clserve.runtime.session import engine_of
from tests.support.graphs import run_onnx_runtime
from tests.support.hub import model_file
from tests.support.quantizing import quantized

RUNS = 12
MINILM_LIMIT = 0.2  # the float model's result is that far from the quantized one's, for these random tokens


def images(count: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((count, 3, 224, 224), np.float32)


def resnet(folder: Path) -> tuple[Path, Path]:
    """The float file and the quantized one."""
    floats, integers = networks.export(networks.network("ResNet-50"), folder / "float.onnx"), folder / "int8.onnx"
    onnx.save(quantized(onnx.load(floats), "QDQ", [images(2, seed) for seed in (1, 2)]), integers)
    return floats, integers


def check(title: str, result: np.ndarray, expected: np.ndarray, in_floats: np.ndarray) -> None:
    own, limit = relative_error(result, expected), relative_error(expected, in_floats)
    print(f"{title}: {own:.1e} from {ORT}'s result, which is {limit:.1e} from the float model's")
    if not own < limit:
        raise SystemExit("clserve's result is wrong.")


def exact(file: Path, x: np.ndarray) -> np.ndarray:
    """With its optimisations, ONNX Runtime saturates on a CPU without VNNI."""
    return run_onnx_runtime(onnx.load(file), x, optimised=False)[0]


def on_cpu(floats: Path, integers: Path, minilm: Path, rounds: int) -> list[list[str]]:
    session, x = clserve.Session("cpu"), images(16)
    threads, instructions = session.device.compute_units, engine_of(session).target.int8_instructions
    print(f"{session.device}, {threads} threads, {instructions}, {ORT} {version('onnxruntime')}")
    sides = {OWN: partial(session.run, clserve.load(integers)), ORT: runners.onnx_runtime(integers, threads)}
    sides["clserve in fp32"] = partial(session.run, clserve.load(floats))
    check("ResNet-50", sides[OWN](x)[:2], exact(integers, x[:2]), exact(floats, x[:2]))
    timers = {side: partial(seconds_per_call, run, x) for side, run in sides.items()}
    lines = report.rows("ResNet-50, int8, batch 16", run_interleaved(timers, rounds, warm_up=1))

    ids = np.random.default_rng(0).integers(1000, 30000, (32, 128))
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    sides = {OWN: partial(session.run, clserve.load(minilm)), ORT: runners.onnx_runtime(minilm, threads)}
    if not relative_error(sides[OWN](batch), sides[ORT](batch)) < MINILM_LIMIT:
        raise SystemExit("clserve's result is wrong.")
    timers = {side: partial(seconds_per_call, run, batch) for side, run in sides.items()}
    return lines + report.rows(
        "MiniLM, int8, 32 \N{MULTIPLICATION SIGN} 128 tokens", run_interleaved(timers, rounds, warm_up=1)
    )


def on_gpu(floats: Path, integers: Path, rounds: int) -> list[list[str]]:
    engine, x = engine_of(clserve.Session("gpu", "fp16")), images(256)
    print(engine.device)
    pixels = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    calls = {
        side: engine.prepare(clserve.load(file), pixels, "NHWC")
        for side, file in ((OWN, integers), ("clserve in fp16", floats))
    }
    check("ResNet-50", engine.execute(calls[OWN]).result[-2:], exact(integers, x[-2:]), exact(floats, x[-2:]))
    timers = {
        side: lambda call=call: statistics.median(engine.time_resident(call, RUNS)) for side, call in calls.items()
    }
    return report.rows("ResNet-50, int8, batch 256", run_interleaved(timers, rounds, warm_up=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--minilm", type=Path, help="a copy of the hub's file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = resnet(Path(folder))
        if options.device == "gpu":
            report.print_speeds(on_gpu(*files, options.rounds))
        else:
            minilm = options.minilm or model_file("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
            report.print_speeds(on_cpu(*files, minilm, options.rounds))


if __name__ == "__main__":
    main()
