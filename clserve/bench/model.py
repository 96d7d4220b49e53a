"""A whole model: its profile, and its output and speed beside ONNX Runtime's."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clserve.bench.results import OWN
from clserve.bench.runner import choose_device, default_batch_size
from clserve.bench.sides import QUICK, THOROUGH, Side, interleaved_medians, time_on_host
from clserve.errors import InputError
from clserve.graph.model import Model
from clserve.kernels.target import Precision
from clserve.ops.base import Batch, Op, each
from clserve.ops.batches import as_batch
from clserve.ops.spec import FLOAT16, Spec, is_float
from clserve.runtime.profile import Profile
from clserve.runtime.session import Session
from clserve.specs.files import load

PEER = "ONNX Runtime"
# Errors add up over a model's layers.
_LIMIT, _REDUCED_LIMIT = 1e-3, 5e-2
_MOST_CHANNELS = 4097


@dataclass(frozen=True)
class ModelResult:
    model: str
    device: str
    precision: str
    inputs: dict[str, tuple[int, ...]]
    profile: Profile
    seconds: dict[str, float]  # medians, host array to host array
    errors: dict[str, float]  # relative L2 against the peer, for each output
    agrees: bool
    peer_absent: str | None  # why

    @property
    def speed_ratio(self) -> float | None:
        return self.seconds[PEER] / self.seconds[OWN] if PEER in self.seconds and self.agrees else None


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
        errors = {name: _error(y, expected[name]) for name, y in zip(model._network.outputs, results, strict=True)}
        sides[PEER] = Side(results[0], lambda: time_on_host(run_peer, effort))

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


def example_batch(op: Op, rows: int | None, usual_rows: int, size: int) -> Batch:
    """One that the op takes, in a model's own layout. A layer spec gets the fewest channels that fit, if 3 do not."""
    if isinstance(op, Model):
        return as_batch(op, _random_batch(op, rows, usual_rows, size))
    for channels, dtype in itertools.product((3, *range(1, _MOST_CHANNELS)), (np.float32, np.uint8, np.int8)):
        shape = rows or usual_rows, channels, size, size
        with contextlib.suppress(InputError):
            op._infer(Spec(shape, np.dtype(dtype)))
            break
    else:
        raise InputError(f"{op.label} takes no batch of images of {size}x{size}. Give another --size")
    with _room_for(shape):
        return np.random.default_rng(0).integers(0, 4, shape, np.uint8).astype(dtype)


@contextlib.contextmanager
def _room_for(shape: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError) as error:  # NumPy raises the second for sizes past 64 bits
        message = f"a batch of shape {shape} does not fit in memory. Give a smaller --batch-size or --size"
        raise InputError(message) from error


def _random_batch(model: Model, rows: int | None, usual_rows: int, size: int) -> dict[str, np.ndarray]:
    random, batch = np.random.default_rng(0), {}
    for port in model._ports:
        if port.sizes is None or (port.is_parameter and not is_float(port.dtype)):
            raise InputError(f"no random value can stand for the input {port!r}. Use Session.profile with your own")
        first = (port.sizes[0] or usual_rows,) if port.sizes else ()
        shape = (
            *((rows,) if rows and first and not port.is_parameter else first),
            *(n or size for n in port.sizes[1:]),
        )
        top = 256 if port.dtype == np.uint8 else 2  # pixels, or else indices and masks
        with _room_for(shape):
            drawn = (
                random.standard_normal(shape, np.float32) if is_float(port.dtype) else random.integers(0, top, shape)
            )
            batch[port.name] = np.asarray(drawn, port.dtype)
    return batch


def _error(result: np.ndarray, expected: np.ndarray) -> float:
    if result.shape != expected.shape:
        return math.inf
    wide = expected.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        difference = np.square(np.where(result == wide, 0, result - wide)).sum()
        return float(np.sqrt(difference / np.square(wide[np.isfinite(wide)]).sum())) if difference else 0.0
