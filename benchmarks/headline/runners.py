"""Each peer with its fastest settings, as a function from a batch to its result. Imports are lazy."""

import copy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Batch = np.ndarray | dict[str, np.ndarray]
Runner = Callable[[Batch], np.ndarray]


def _named(batch: Batch) -> dict[str, np.ndarray]:
    return batch if isinstance(batch, dict) else {"x": batch}


def onnx_runtime(model: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, _named(x))[0]


def openvino(model: Path, threads: int, example: Batch) -> Runner:
    sys.modules["openvino_telemetry"] = None  # blocks its telemetry
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({name: list(x.shape) for name, x in _named(example).items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(network, "CPU", settings | {"ENABLE_CPU_PINNING": False}).create_infer_request()
    return lambda x: request.infer(_named(x), share_inputs=True)[0]


def pytorch(module: Any, precision: str, compiled: bool = False) -> Any:
    """On the GPU, with batch norm folded and channels last."""
    import torch
    from torch.fx.experimental.optimization import fuse

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
    dtype = torch.float16 if precision == "fp16" else torch.float32
    folded = fuse(copy.deepcopy(module)).to("cuda", dtype, memory_format=torch.channels_last).requires_grad_(False)
    return torch.compile(folded, dynamic=False) if compiled else folded
