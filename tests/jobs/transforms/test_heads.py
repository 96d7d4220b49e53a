"""Pooling, softmax, normalisation and argmax, which follow the model on the device."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clserve
from clserve import InputError
from clserve.graph.head import WithHead
from tests.jobs.samples import CONV, COPY, assert_results, classifier, photos, results, saved, write
from tests.support.text import parse

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.standard_normal((4, 7, 6)).astype(np.float32)
MASK = (np.arange(7) < np.array([7, 3, 1, 0])[:, None]).astype(np.int64)
ENCODER = """(float[N, T, 6] x, int64[N, T] attention_mask) => (float[N, T, 6] other, float[N, T, 6] last_hidden_state)
{ other = Neg(x) last_hidden_state = Identity(x) }"""


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def unit(x, axis=-1):
    return x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), 1e-12)


def stacked(out, column):
    return np.array([value for _, value in sorted(results(out, column).items())])


@pytest.fixture
def tokens(tmp_path):
    pq.write_table(pa.table({"x": TOKENS.tolist(), "attention_mask": MASK.tolist()}), tmp_path / "in.parquet")
    return saved(parse(ENCODER), tmp_path / "encoder.onnx"), tmp_path / "in.parquet"


@pytest.fixture
def images(tmp_path):
    return write(tmp_path / "in", photos(3))


def features():
    return CONV.reference(np.stack(list(photos(3).values())).transpose(0, 3, 1, 2) / 255)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_pooling_leaves_out_masked_tokens(run, tokens, out, pooling, normalize):
    run(*tokens, pooling=pooling, normalize=normalize)
    means = np.stack([TOKENS[0].mean(0), TOKENS[1, :3].mean(0), TOKENS[2, 0], np.zeros(6)])
    expected = means if pooling == "mean" else TOKENS[:, 0]
    assert pq.read_table(out).column_names == ["id", "embedding"]
    np.testing.assert_allclose(stacked(out, "embedding"), unit(expected) if normalize else expected, atol=1e-6)


def test_outputs_chooses_what_is_pooled_and_is_part_of_the_job(run, tokens, out):
    run(*tokens, pooling="cls", outputs="other")
    np.testing.assert_array_equal(stacked(out, "embedding"), -TOKENS[:, 0])
    with pytest.raises(InputError, match="another job"):
        run(*tokens, pooling="cls")


def test_a_float16_model_is_pooled_in_float32(job_session):
    model = clserve.load(parse("(float16[N, T, 2] x) => (float16[N, T, 2] y) { y = Identity(x) }"))
    x = np.tile(np.float16([[60000, 1], [60000, 1 + 2**-10]]), (1, 1500, 1))
    result = job_session.run(WithHead(op=model, outputs=("y",), pooling="mean"), x)["embedding"]
    np.testing.assert_allclose(result, [[60000, 1 + 2**-11]], rtol=1e-6)


def test_softmax_comes_before_top_k(run, tmp_path, images, out):
    run(saved(classifier(), tmp_path / "m.onnx"), images, outputs="logits", softmax=True, top_k=2)
    expected = -np.sort(-softmax(features().mean((2, 3)), 1))[:, :2]
    np.testing.assert_allclose(stacked(out, "top_scores"), expected, atol=1e-5)


def test_of_several_outputs_softmax_takes_the_logits(run, tmp_path, images, out):
    run(saved(classifier(), tmp_path / "m.onnx"), images, softmax=True)
    np.testing.assert_allclose(stacked(out, "logits"), softmax(features().mean((2, 3)), 1), atol=1e-5)
    np.testing.assert_allclose(stacked(out, "features"), features(), atol=1e-5)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("step", ["softmax", "normalize", "argmax"])
def test_steps_on_images_in_both_layouts(run, images, out, layout, step):
    run(CONV, images, model_layout=layout, **{step: True})
    stored, classes = (features(), 1) if layout == "NCHW" else (features().transpose(0, 2, 3, 1), 3)
    expected = {"softmax": softmax(stored, classes), "normalize": unit(stored), "argmax": stored.argmax(classes)}
    np.testing.assert_allclose(stacked(out, "output"), expected[step], atol=1e-5)


def test_a_vector_with_trailing_axes_of_one_is_normalised_along_its_length(run, images, out):
    run(clserve.ops.Sequential(CONV, clserve.ops.GlobalAvgPool()), images, normalize=True)
    np.testing.assert_allclose(stacked(out, "output"), unit(features().mean((2, 3), keepdims=True), 1), atol=1e-5)


def test_a_model_without_a_batch_axis_in_its_output(run, tmp_path, out):
    model = saved(parse("(float[1, 5] x) => (float[5] y) { y = Squeeze(x) }"), tmp_path / "m.onnx")
    np.save(tmp_path / "in.npy", rows := TOKENS[:, 0, :5])
    run(model, tmp_path / "in.npy", softmax=True)
    assert_results(results(out, "y"), dict(enumerate(softmax(rows, 1))), 1e-6)


@pytest.mark.parametrize(("classes", "dtype"), [(2, np.uint8), (256, np.uint8), (257, np.uint16)])
def test_argmax_has_the_smallest_dtype(job_session, classes, dtype):
    scores = np.eye(classes, dtype=np.float32)[None, :, None]
    result = job_session.run(WithHead(op=COPY, outputs=("y",), argmax=True), scores)["y"]
    np.testing.assert_array_equal(result, np.arange(classes, dtype=dtype)[None, None], strict=True)


def test_outputs_that_are_not_kept_are_not_computed(job_session):
    op = WithHead(op=clserve.load(classifier()), outputs=("features",))
    x = np.ones((1, 3, 4, 4), np.float32)
    assert list(job_session.run(op, x)) == ["features"]
    assert len(job_session.profile(op, x)) < len(job_session.profile(op.op, x))


def test_outputs_alone_leaves_the_manifest_as_it_was(run, tmp_path, images, out):
    run(saved(classifier(), tmp_path / "m.onnx"), images, outputs="logits")
    assert json.loads((out / "_job.json").read_text())["settings"].keys() == {"model", "inputs", "id_type", "outputs"}


def test_it_is_an_op_like_any_other(job_session):
    op = WithHead(
        op=clserve.load(parse(ENCODER)), outputs=("other",), pooling="mean", softmax=("other",), normalize=True
    )
    assert pickle.loads(pickle.dumps(op)) == op != op.model_copy(update={"normalize": False})
    assert op.rows_independent
    batch = {"x": TOKENS, "attention_mask": MASK}
    np.testing.assert_allclose(job_session.run(op, batch)["embedding"], op.reference(batch)["embedding"], atol=1e-6)


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        (CONV, {"pooling": "mean"}, "--pooling needs a vector for each token, but a row of 'output' is float32 of"),
        (COPY, {"softmax": True}, "need floats, but a row of 'output' is uint8"),
        (clserve.ops.Conv(weight=np.ones((1, 3, 1, 1))), {"softmax": True}, "two or more classes"),
        (clserve.ops.Conv(weight=np.ones((1, 3, 1, 1))), {"argmax": True}, "two or more classes"),
    ],
)
def test_a_step_that_does_not_fit_is_refused(run, images, out, model, fields, message):
    with pytest.raises(InputError, match=message):
        run(model, images, **fields)
    assert not out.exists()
