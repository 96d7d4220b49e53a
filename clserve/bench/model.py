"""Benchmarks a whole model on random inputs: its profile, and its output and speed against ONNX Runtime's."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from clserve.bench.results import MODEL_PEER, OWN, ModelResult
from clserve.bench.runner import choose_device, default_batch_size
from clserve.bench.sides import QUICK, THOROUGH, Side, interleaved_medians, relative_error, time_on_host
from clserve.errors import InputError
from clserve.graph.model import Model, model_inputs, model_outputs
from clserve.graph.target import Precision
from clserve.ops.base import Op
from clserve.ops.batches import Batch, as_batch, each
from clserve.ops.interface import infer
from clserve.ops.spec import FLOAT16, Spec, is_float
from clserve.runtime.session import Session
from clserve.specs.files import load

# Errors add up over a model's layers.
_LIMIT, _REDUCED_LIMIT = 1e-3, 5e-2
_MAX_CHANNELS = 4097


def bench_model(
    path: Path, device: str, precision: Precision, batch_size: int | None, size: int, threads: int | None, quick: bool
) -> ModelResult:
    model = load(path)
    if not isinstance(model, Model):
        raise InputError(f"{path} is a layer spec, which has no input shape. Use Session.profile for it")
    session, effort = Session(choose_device(device, threads), precision), QUICK if quick else THOROUGH
    batch = _random_batch(model, batch_size, default_batch_size(session.device), size)
    try:
        results = each(session.run(model, batch))
    except InputError:  # an embedding table may have one row, as RoBERTa's of token types does
        batch = {name: x if is_float(x.dtype) else np.zeros_like(x) for name, x in batch.items()}
        results = each(session.run(model, batch))
    sides = {OWN: Side(results[0], lambda: time_on_host(lambda: session.run(model, batch), effort))}

    errors, absent = {}, None
    try:
        from clserve.bench.peers.onnx_runtime import OnnxRuntime

        cpu_threads = session.device.compute_units if session.device.kind == "cpu" else threads or 0
        run_peer = OnnxRuntime(cpu_threads, effort).whole_model(path, batch)
        expected = run_peer()
    except ModuleNotFoundError as error:
        absent = f"{error.name} is not installed (pip install 'clserve[bench]')"
    except Exception as error:  # ONNX Runtime's errors have no common base
        absent = f"it cannot run this batch ({' '.join(str(error).split())})"
    else:
        for name, y in zip(model_outputs(model), results, strict=True):
            errors[name] = relative_error(y, expected[name])
        sides[MODEL_PEER] = Side(results[0], lambda: time_on_host(run_peer, effort))

    is_reduced = precision != "fp32" or any(x.dtype == FLOAT16 for x in (*batch.values(), *results))
    return ModelResult(
        model=model.label,
        device=session.device.name,
        precision=precision,
        inputs={name: x.shape for name, x in batch.items()},
        profile=session.profile(model, batch),
        seconds=interleaved_medians(sides, effort.rounds),
        errors=errors,
        agrees=all(error <= (_REDUCED_LIMIT if is_reduced else _LIMIT) for error in errors.values()),
        peer_absent=absent,
    )


def example_batch(op: Op, rows: int | None, default_rows: int, size: int) -> Batch:
    """A random batch for the op, in a model's own layout. A layer spec gets 3 channels, or the fewest that fit."""
    if isinstance(op, Model):
        return as_batch(op, _random_batch(op, rows, default_rows, size))
    for channels, dtype in itertools.product((3, *range(1, _MAX_CHANNELS)), (np.float32, np.uint8, np.int8)):
        shape = rows or default_rows, channels, size, size
        with contextlib.suppress(InputError):
            infer(op, Spec(shape, np.dtype(dtype)))
            break
    else:
        raise InputError(f"{op.label} takes no batch of images of {size}x{size}. Give another --size")
    with _allocating(shape):
        return np.random.default_rng(0).integers(0, 4, shape, np.uint8).astype(dtype)


@contextlib.contextmanager
def _allocating(shape: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError) as error:  # NumPy raises the second for sizes past 64 bits
        message = f"a batch of shape {shape} does not fit in memory. Give a smaller --batch-size or --size"
        raise InputError(message) from error


def _random_batch(model: Model, rows: int | None, default_rows: int, size: int) -> dict[str, np.ndarray]:
    random, batch = np.random.default_rng(0), {}
    for spec in model_inputs(model):
        if spec.sizes is None or (spec.is_parameter and not is_float(spec.dtype)):
            raise InputError(f"no random value can stand for the input {spec!r}. Use Session.profile with your own")
        shape = tuple(n or (size if axis else default_rows) for axis, n in enumerate(spec.sizes))
        if rows and shape and not spec.is_parameter:
            shape = rows, *shape[1:]
        top = 256 if spec.dtype == np.uint8 else 2  # pixels, or else indices and masks
        with _allocating(shape):
            floats = is_float(spec.dtype)
            drawn = random.standard_normal(shape, np.float32) if floats else random.integers(0, top, shape)
            batch[spec.name] = np.asarray(drawn, spec.dtype)
    return batch
