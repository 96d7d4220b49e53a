"""Model files as users bring them."""

import contextlib
import gzip
import itertools
import pickle
import zipfile

import numpy as np
import onnx
import pytest

import clserve
from clserve import InputError, SpecError, UnsupportedModel
from clserve.ops.batches import as_batch, check_batch
from tests.support.guarded import session
from tests.support.text import parse

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def convolution():
    return parse("(float[N,4,H,W] x) => (float[] y) {y = Conv(x, w)}", w=(16, 4, 3, 3))


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "models" / "net.onnx"
    path.parent.mkdir()
    onnx.save(convolution(), path, save_as_external_data=True, location="net.data")
    return path


def relocate(path, location):
    proto = onnx.load(path, load_external_data=False)
    next(entry for entry in proto.graph.initializer[0].external_data if entry.key == "location").value = location
    path.write_bytes(proto.SerializeToString())


@pytest.mark.parametrize("name", ["modèle 1.ONNX", "model.pb", "model"])
def test_a_model_is_named_after_its_file(name, tmp_path):
    (tmp_path / name).write_bytes(convolution().SerializeToString())
    model = clserve.load(str(tmp_path / name))
    assert model.label == name.partition(".")[0]
    assert model.model_copy(update={"name": None}) == clserve.load(convolution())


def test_external_data_loads_also_through_a_hubs_links(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("net.onnx", "net.data"):
        (tmp_path / "snapshot" / name).symlink_to(external.parent / name)
    for path in (external, tmp_path / "snapshot/net.onnx"):
        assert clserve.load(path) == clserve.load(convolution()).model_copy(update={"name": "net"})


@pytest.mark.parametrize(("content", "cause"), [(None, "is missing"), (b"\0" * 100, "truncated"), (LFS, "Git LFS")])
def test_external_data_that_is_not_whole(external, content, cause):
    data = external.with_suffix(".data")
    data.write_bytes(content) if content else data.unlink()
    with pytest.raises(SpecError, match=rf"external file 'net\.data'.*{cause}"):
        clserve.load(external)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_models_folder(external, way, tmp_path):
    moved = external.with_suffix(".data").rename(tmp_path / "net.data")
    if way == "link":
        external.with_suffix(".data").symlink_to(moved)
    else:
        relocate(external, "../net.data" if way == "relative" else str(moved))
    with pytest.raises(SpecError, match="outside the model's folder"):
        clserve.load(external)


def test_a_proto_without_its_external_data(external):
    with pytest.raises(SpecError, match="Load it by its path"):
        clserve.load(onnx.load(external, load_external_data=False))


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    whole = parse("(float[N] x) => (float[] y) {y = Add(x, w)}", w=(8,)).SerializeToString()
    for size in range(1, len(whole)):
        (tmp_path / "net.onnx").write_bytes(whole[:size])
        with pytest.raises(SpecError, match="truncated"):
            clserve.load(tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (LFS, "git lfs pull"),
        (pickle.dumps(0, 2), "PyTorch checkpoint"),
        (gzip.compress(b"x", mtime=0), "archive"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"plain words", "not an ONNX model"),
    ],
)
def test_another_kind_of_file_is_named(content, cause, tmp_path):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(SpecError, match=cause):
        clserve.load(tmp_path / "net.onnx")


def test_a_zipped_pytorch_checkpoint(tmp_path):
    with zipfile.ZipFile(tmp_path / "net.pt", "w") as archive:
        archive.writestr("net/data.pkl", b"")
    with pytest.raises(SpecError, match=r"PyTorch checkpoint.*torch\.onnx\.export"):
        clserve.load(tmp_path / "net.pt")


def test_every_unsupported_node_is_named_at_load():
    body = """a = NonZero(x) b = Det(x) c = Det(b) d = my.Thing(c) t = Tanh(x) e = Conv(d, t) y = Add(e, a)
              unused = Atan(x)"""
    with pytest.raises(UnsupportedModel) as caught:
        clserve.load(parse(f"(float[N,4,H,W] x) => (float[] y) {{{body}}}"))
    assert [line.partition(". ")[0] for line in str(caught.value).splitlines()[1:]] == [
        "- the operator NonZero is not supported: NonZero 'a' (1 node)",
        "- the operator Det is not supported: Det 'b', Det 'c' (2 nodes)",
        "- the operator my.Thing is not supported: my.Thing 'd' (1 node)",
        "- a weight or a shape depends on a batch's data: Conv 'e' (1 node)",
    ]


def test_any_standard_operator_may_work_on_shapes():
    body = "s = Shape(x) c = CumSum(s, zero) f = Cast<to=1>(c) y = Add(x, f)"
    model = clserve.load(parse(f"(float[N,2] x) => (float[] y) {{{body}}}", zero=np.int64(0)))
    assert clserve.Session().run(model, np.zeros((1, 2))).tolist() == [[1, 3]]


@pytest.mark.parametrize(("body", "cause"), [("y = Relu(z)", "reads 'z'"), ("y = MaxPool(x)", "kernel_shape")])
def test_a_model_that_is_not_valid(body, cause):
    with pytest.raises(SpecError, match=f"not valid ONNX.*{cause}"):
        clserve.load(parse(f"(float[N,4,H,W] x) => (float[] y) {{{body}}}"))


def test_one_flipped_bit_gives_a_model_or_an_error_that_names_the_file(tmp_path):
    body = "c = Conv<strides=[1,1]>(x, w) k = Constant<value=float[1]{2}>() m = Mul(c, k) y = Cast<to=10>(m)"
    whole = parse(f"(float[N,1,H,W] x) => (float16[] y) {{{body}}}", w=(1, 1, 1, 1)).SerializeToString()
    path, refused = tmp_path / "net.onnx", []
    for place, bit in itertools.product(range(len(whole)), range(8)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        try:
            model = clserve.load(path)
        except (SpecError, UnsupportedModel) as error:
            refused.append(str(error))
            continue
        with contextlib.suppress(InputError):
            check_batch(model, as_batch(model, np.ones((2, 1, 3, 3), np.float32)), "NCHW")
    assert len(refused) > 4 * len(whole)
    assert all(message.startswith(str(path)) for message in refused)
    assert any("is not text" in message for message in refused)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("holder", ["initializer", "node"])
def test_a_sparse_tensor(holder, indices):
    proto = parse("(float[N,2] x) => (float[] y) {y = MatMul(x, w)}")
    parts = onnx.numpy_helper.from_array(np.float32([3, 4]), "w"), onnx.numpy_helper.from_array(np.int64(indices))
    sparse = onnx.helper.make_sparse_tensor(*parts, [2, 3])
    if holder == "node":
        proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        proto.graph.sparse_initializer.append(sparse)
    assert session().run(clserve.load(proto), np.float32([[1, 2]])).tolist() == [[0, 3, 8]]
