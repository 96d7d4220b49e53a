"""Transformers in fp32 on the CPU, host array to host array, against ONNX Runtime and OpenVINO.

    pip install '.[headline]'
    python -m benchmarks.transformers_on_cpu [--rounds N]

Weights are seeded. ONNX Runtime also runs the file that its optimiser for transformers makes from an export with eager
attention, which is the form in which it fuses attention.
"""

import argparse
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from onnxruntime.transformers.optimizer import optimize_model

import clserve
from benchmarks.headline import report, runners
from benchmarks.headline.cpu import OPENVINO, ORT, seconds_per_call
from benchmarks.transformer_models import export, pooled, random_batch
from clserve.bench.results import OWN
from clserve.bench.sides import relative_error
from clserve.bench.timing import run_interleaved

# The batch's shape, and the optimiser's name for the architecture.
WORK = {"DINOv2-small": ((8, 3, 224, 224), "vit"), "MiniLM": ((32, 128), "bert")}


def measure(name: str, session: clserve.Session, folder: Path, rounds: int) -> list[list[str]]:
    (shape, architecture), module, threads = WORK[name], pooled(name), session.device.compute_units
    batch = random_batch(shape, np.float32)
    file = export(module, batch, folder / "model.onnx")
    module.model.set_attn_implementation("eager")
    optimised = str(export(module, batch, folder / "optimised.onnx"))
    optimize_model(optimised, architecture, module.model.config.num_attention_heads, 384).save_model_to_file(optimised)
    sides = {
        OWN: partial(session.run, clserve.load(file)),
        ORT: runners.onnx_runtime(file, threads),
        f"{ORT}, optimised file": runners.onnx_runtime(Path(optimised), threads),
        OPENVINO: runners.openvino(file, threads, batch),
    }
    x = batch if len(batch) > 1 else batch["x"]
    expected = sides[ORT](x)
    report.check(name, {side: relative_error(run(x), expected) for side, run in sides.items() if side != ORT}, 1e-4)
    timers = {side: partial(seconds_per_call, run, x) for side, run in sides.items()}
    return report.rows(name, run_interleaved(timers, rounds, warm_up=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=11)
    rounds, session = parser.parse_args().rounds, clserve.Session("cpu")
    print(f"{session.device}, ONNX Runtime {version('onnxruntime')}, OpenVINO {version('openvino')}")
    with tempfile.TemporaryDirectory() as folder:
        report.print_speeds([row for name in WORK for row in measure(name, session, Path(folder), rounds)])


if __name__ == "__main__":
    main()
