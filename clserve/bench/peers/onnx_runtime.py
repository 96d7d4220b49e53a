"""ONNX Runtime on a CPU. Its optimiser folds batch norm, fuses activations and packs the weights."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

from clserve.bench.as_onnx import INPUT, NoOnnxForm, as_onnx
from clserve.bench.sides import Effort, Side, Workload, host_side

_ERRORS_ONLY = 3


class OnnxRuntime:
    name = "ONNX Runtime"
    version: str = onnxruntime.__version__

    def __init__(self, threads: int, effort: Effort) -> None:
        self._effort = effort
        self._options = onnxruntime.SessionOptions()
        self._options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        self._options.intra_op_num_threads = threads
        self._options.log_severity_level = _ERRORS_ONLY

    def sides(self, work: Workload) -> dict[str, Side]:
        try:
            model = as_onnx(work.op, work.batch.shape, work.batch.dtype, work.layout)
        except NoOnnxForm:
            return {}
        session = onnxruntime.InferenceSession(model.SerializeToString(), self._options, ["CPUExecutionProvider"])
        inputs = {INPUT: work.batch}
        return {self.name: host_side(lambda: session.run(None, inputs)[0], work, self._effort)}

    def whole_model(self, path: Path, inputs: dict[str, np.ndarray]) -> Callable[[], dict[str, np.ndarray]]:
        session = onnxruntime.InferenceSession(str(path.expanduser()), self._options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda: dict(zip(names, session.run(None, inputs), strict=True))
