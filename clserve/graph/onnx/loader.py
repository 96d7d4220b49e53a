"""Reads an ONNX model, and says what is wrong with a file that is damaged or of another kind."""

import contextlib
import copy
import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, SparseTensorProto, TensorProto, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from pydantic import ValidationError

from clserve.errors import InputError, SpecError, UnsupportedModel
from clserve.graph.onnx.functions import every_node, inline_functions
from clserve.graph.onnx.validation import check_text

_EXTERNAL_DATA_KEY = b"\x0a\x08location"  # as protobuf encodes the key that names a tensor's external file

_LFS = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, not the file that it stands for. Run `git lfs pull`"
_MOST_SPARSE_ELEMENTS = 2**31  # as for any tensor on a device
_TORCH_ADVICE = "is a PyTorch checkpoint, not an ONNX model. Export the model with torch.onnx.export"


@contextlib.contextmanager
def read_onnx(source: Path | bytes | ModelProto) -> Iterator[tuple[bytes, dict[str, np.ndarray]]]:
    """Gives the model without its weights, and the weights. An error that the block raises then names the file."""
    path = source if isinstance(source, Path) else None
    proto = _parse(source) if isinstance(source, Path | bytes) else copy.deepcopy(source)
    try:
        yield _take_apart(proto, path)
    except ValidationError as error:
        raise SpecError(f"{path or 'the model'}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    except InputError as error:
        raise SpecError(f"{path or 'the model'}: {error}") from error.__cause__
    except UnsupportedModel as error:
        raise UnsupportedModel(f"{path}: {error}" if path else str(error), error.operators) from None


def as_proto(structure: bytes, weights: tuple[tuple[str, np.ndarray], ...]) -> ModelProto:
    proto: ModelProto = ModelProto.FromString(structure)
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights)
    proto.ir_version = max(proto.ir_version, 4)  # before which initializers had to be inputs too
    return proto


def external_files(content: bytes) -> set[str]:
    """The files that hold a model's weights, as paths from its folder."""
    if _EXTERNAL_DATA_KEY in content:  # so that a model that holds its own weights is parsed only once
        with contextlib.suppress(DecodeError):  # loading it says what is wrong
            model = ModelProto.FromString(content)
            tensors = (tensor for body in (model.graph, *model.functions) for tensor in _tensors_in(body))
            return {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return set()


def _tensors_in(body: Any) -> Iterator[Any]:
    """The tensors of an ONNX graph or function, and of its subgraphs."""
    yield from getattr(body, "initializer", ())
    for attribute in (attribute for node in body.node for attribute in node.attribute):
        yield attribute.t
        for graph in (attribute.g, *attribute.graphs):
            yield from _tensors_in(graph)


def _parse(source: Path | bytes) -> ModelProto:
    path = source if isinstance(source, Path) else "the model"
    try:
        data = source.read_bytes() if isinstance(source, Path) else source
    except OSError as error:
        raise SpecError(f"{path}: cannot be read: {error.strerror}") from error
    if mistake := _other_kind_of_file(data):
        raise SpecError(f"{path}: it {mistake}")
    try:
        proto: ModelProto = ModelProto.FromString(data)
    except DecodeError:
        proto = ModelProto()
    # The operator sets come last in a file, so one that was cut between two fields has none.
    if not (proto.graph.output and proto.opset_import):
        if data[:1] == b"\x08":
            raise SpecError(f"{path}: it is truncated or damaged ({len(data):,} bytes). Copy or download it again")
        raise SpecError(f"{path}: it is not an ONNX model, nor a layer spec, whose name ends in .json, .yaml or .yml")
    return proto


def _other_kind_of_file(data: bytes) -> str | None:
    if not data:
        return "is empty. Copy or download it again"
    if data.startswith(_LFS):
        return _LFS_ADVICE
    if data[:1] == b"\x80" or (data[:2] == b"PK" and b"data.pkl" in data[:4096] + data[-65536:]):
        return _TORCH_ADVICE
    if data[:2] == b"\x1f\x8b" or (data[:2] == b"PK" and zipfile.is_zipfile(io.BytesIO(data))):
        return "is an archive, not an ONNX model. Unpack it first"
    if data[8:10] == b'{"':
        return "holds only weights (safetensors), not an ONNX model. Export the model, or name them in a layer spec"
    if data[:256].lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "is a web page, not an ONNX model. Download the raw file"
    return None


def _take_apart(proto: ModelProto, path: Path | None) -> tuple[bytes, dict[str, np.ndarray]]:
    check_text(proto)
    weights = _take_initializers(proto.graph, path)
    for node in every_node(node for body in (proto.graph, *proto.functions) for node in body.node):
        node.ClearField("metadata_props")  # an exporter's stack traces, often larger than the graph
    proto = inline_functions(proto) if proto.functions else proto
    weights |= _take_constants(proto.graph, path)
    for attribute in (attribute for node in every_node(proto.graph.node) for attribute in node.attribute):
        if attribute.HasField("g"):  # a branch keeps its tensors, but as dense initializers with their data
            held = _take_initializers(attribute.g, path) | _take_constants(attribute.g, path)
            attribute.g.initializer.extend(numpy_helper.from_array(array, name) for name, array in held.items())
    proto.graph.ClearField("value_info")  # shapes are worked out afresh for each batch
    return proto.SerializeToString(), weights


def _take_initializers(graph: GraphProto, path: Path | None) -> dict[str, np.ndarray]:
    arrays = {tensor.name: _array(tensor, path) for tensor in graph.initializer}
    arrays |= {sparse.values.name: _dense(sparse, path) for sparse in graph.sparse_initializer}
    graph.ClearField("initializer")
    graph.ClearField("sparse_initializer")
    return arrays


def _take_constants(graph: GraphProto, path: Path | None) -> dict[str, np.ndarray]:
    arrays = {}
    for index, node in reversed(list(enumerate(graph.node))):
        names = [attribute.name for attribute in node.attribute]
        if node.op_type == "Constant" and len(node.output) == 1 and names in (["value"], ["sparse_value"]):
            (held,) = node.attribute
            arrays[node.output[0]] = _array(held.t, path) if held.name == "value" else _dense(held.sparse_tensor, path)
            del graph.node[index]
    return arrays


def _dense(sparse: SparseTensorProto, path: Path | None) -> np.ndarray:
    values, indices, name = _array(sparse.values, path), _array(sparse.indices, path), sparse.values.name
    if math.prod(sparse.dims) > _MOST_SPARSE_ELEMENTS:
        raise InputError(f"the sparse tensor {name!r} has over {_MOST_SPARSE_ELEMENTS:,} elements, which is the limit")
    try:
        array = np.zeros(sparse.dims, values.dtype)
        # An index is flat, or has a position for each axis.
        places = np.unravel_index(indices, array.shape) if indices.ndim == 1 else tuple(indices.T)
        array.reshape(-1)[np.ravel_multi_index(places, array.shape)] = values.reshape(len(indices))
    except (ValueError, TypeError) as error:
        raise InputError(f"it is damaged: the indices of the sparse tensor {name!r} do not fit it") from error
    return array


def _array(tensor: TensorProto, path: Path | None) -> np.ndarray:
    if uses_external_data(tensor):
        tensor.raw_data = _external_bytes(tensor, path)
        tensor.data_location = TensorProto.DEFAULT
    if tensor.data_type == onnx.TensorProto.STRING:
        return np.array(list(tensor.string_data), np.bytes_).reshape(tensor.dims)
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise SpecError(f"{path or 'the model'} is damaged: the tensor {tensor.name!r} is not whole") from error


def _external_bytes(tensor: TensorProto, path: Path | None) -> bytes:
    try:
        info = ExternalDataInfo(tensor)
    except ValueError as error:
        raise SpecError(f"{path or 'the model'} is damaged: {error}") from error
    if path is None:
        raise SpecError(f"the model's weights are in the external file {info.location!r}. Load it by its path")
    file, where = path.parent / info.location, f"{path} keeps weights in the external file {info.location!r}, which"
    # A hub's cache links the model and its data into one folder of blobs, so the model's real folder counts too.
    homes = [path.parent.resolve(), path.resolve().parent]
    # Newer clients link some blobs on into a store that all repositories share.
    for snapshots in (folder for folder in homes[0].parents if folder.name == "snapshots"):
        homes += [folder / "blobs" for folder in snapshots.parents[:2]]
    if Path(info.location).is_absolute() or not any(file.resolve().is_relative_to(home) for home in homes):
        raise SpecError(f"{where} is outside the model's folder. Save the model again with its data beside it")
    if not file.is_file():
        raise SpecError(f"{where} is missing. Copy it into the model's folder")
    try:
        with file.open("rb") as opened:
            if opened.read(len(_LFS)) == _LFS:
                raise SpecError(f"{where} {_LFS_ADVICE}")
            start = info.offset or 0
            if start + (info.length or 0) > file.stat().st_size:
                raise SpecError(f"{where} is truncated. Copy or download it again")
            opened.seek(start)
            return opened.read(-1 if info.length is None else info.length)
    except OSError as error:
        raise SpecError(f"{where} cannot be read: {error.strerror}") from error
