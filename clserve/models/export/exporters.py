"""PyTorch's two ONNX exporters, and the checks that an export holds for inputs other than its example."""

import contextlib
import logging
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch

from clserve.errors import Error, UnsupportedModel
from clserve.graph.model import model_from_onnx
from clserve.models.export.cache import INSTALL_EXTRA, MODEL

Tensors = dict[str, Any]

_OPSET = 18
# Rounding may reorder near ties in a top-k, so a few elements may differ. A constant from the example changes many.
_TOLERANCE, _MOST_DIFFERENT = 2e-3, 0.02


class Probe(NamedTuple):
    inputs: Tensors
    outputs: Tensors  # PyTorch's


class Exportable(torch.nn.Module):  # type: ignore[misc]
    """Gives the exporters a module that takes and returns tuples of tensors."""

    def __init__(self, module: Any, call: Callable[[Tensors], Tensors], inputs: Sequence[str]) -> None:
        super().__init__()
        self.module, self._call, self._inputs = module, call, inputs
        self.eval()

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self._call(dict(zip(self._inputs, tensors, strict=True))).values())

    def probe(self, inputs: Tensors) -> Probe:
        with torch.no_grad():
            return Probe(inputs, self._call({name: x.clone() for name, x in inputs.items()}))


class Attempt(NamedTuple):
    exporter: Callable[[Exportable, "Attempt", Path], None]
    axes: dict[str, dict[int, str]]  # the names of each input's free axes
    probes: list[Probe]  # the example, then inputs that differ from it along each free axis


def export(module: Exportable, attempts: Sequence[Attempt], folder: Path) -> None:
    """Fills the folder with the first export that clserve can run, or else with the first that is correct."""
    failures, correct = list[Exception](), list[Path]()
    for number, attempt in enumerate(attempts):
        file = folder / str(number) / MODEL
        file.parent.mkdir()
        try:
            with _quiet(), torch.no_grad():
                attempt.exporter(module, attempt, file)
            _declare_outputs(file, attempt)
        except OSError:
            raise
        except Exception as error:  # the exporters raise errors of many types
            if attempt.exporter is capture and "data-dependent" in str(error):
                # Tracing would succeed, and silently keep the branch that the example took.
                failures = [Exception("its control flow or its shapes depend on the data. Use torch.where instead")]
                break
            failures.append(error)
            continue
        correct.append(file.parent)
        with contextlib.suppress(Error):
            model_from_onnx(file)
            correct = [file.parent]
            break
    if not correct:
        raise UnsupportedModel("; ".join(dict.fromkeys(map(summary, failures))))
    for file in correct[0].iterdir():
        file.rename(folder / file.name)
    for number in range(len(attempts)):
        shutil.rmtree(folder / str(number), ignore_errors=True)


def summary(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    text = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"{text.partition('. ')[0]}. {INSTALL_EXTRA}" if isinstance(error, ImportError) else text


def capture(module: Exportable, attempt: Attempt, file: Path) -> None:
    """With `torch.export`, which is slow, but refuses a model that does not hold for the free axes."""
    inputs, outputs = attempt.probes[0]
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        file,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=(tuple(attempt.axes[name] or None for name in inputs),),
        dynamo=True,
        verbose=False,
    )


def trace(module: Exportable, attempt: Attempt, file: Path) -> None:
    """With TorchScript, which is quick, but may keep a size or a branch of the example. So the result is run."""
    import onnxruntime

    inputs, outputs = attempt.probes[0]
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        str(file),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes=attempt.axes,
        dynamo=False,
        opset_version=_OPSET,
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    for inputs, outputs in attempt.probes[1:]:
        results = session.run(None, {each.name: inputs[each.name].numpy(force=True) for each in session.get_inputs()})
        for (name, expected), result in zip(outputs.items(), results, strict=True):
            if not _agree(result.astype(np.float64), expected.double().numpy(force=True)):
                raise ValueError(f"its traced {name!r} differs from PyTorch's for inputs of another shape")


def _agree(result: np.ndarray, expected: np.ndarray) -> bool:
    if result.shape != expected.shape:
        return False
    limit = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool((~np.isclose(result, expected, 0, limit, equal_nan=True)).sum() <= _MOST_DIFFERENT * expected.size)


def _declare_outputs(file: Path, attempt: Attempt) -> None:
    """The exporters make up a name for each axis that they cannot follow, even one that is fixed."""
    free = {
        tuple(probe.inputs[name].shape[axis] for probe in attempt.probes): label
        for name, axes in attempt.axes.items()
        for axis, label in axes.items()
    }
    proto = onnx.load(file, load_external_data=False)
    for output, name in zip(proto.graph.output, attempt.probes[0].outputs, strict=True):
        shape = output.type.tensor_type.shape
        shape.Clear()
        for sizes in zip(*(probe.outputs[name].shape for probe in attempt.probes), strict=True):
            shape.dim.add(**{"dim_value": sizes[0]} if len(set(sizes)) == 1 else {"dim_param": free.get(sizes)})
    file.write_bytes(proto.SerializeToString())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of much that the checks here cover."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
