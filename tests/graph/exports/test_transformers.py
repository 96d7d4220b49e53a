"""Models as both of PyTorch's exporters write them, against PyTorch."""

import importlib
import tempfile
from pathlib import Path

import numpy as np
import pytest

import clserve
from clserve.graph.model import model_inputs
from clserve.graph.passes import optimize
from clserve.graph.primitives import MatMul
from clserve.graph.tracing import graph_of
from clserve.ops.spec import Spec
from tests.support.graphs import relative_error
from tests.support.guarded import session
from tests.support.hub import model_file
from tests.support.needs import library

pytestmark = pytest.mark.full

LIMIT = 1e-4
EXPORTERS = "dynamo", "script"
TRAINED = "vit_b16", "dinov2_small", "minilm", "detr"
SEEDED = (
    *("bert_with_eager_attention", "roberta", "clip_text", "clip_vision", "t5_encoder", "whisper_encoder"),
    *("segformer", "swin", "convnext", "rt_detr", "yolo_head"),
)
# As MiniLM's tokenizer gives them.
SENTENCES = {
    "A cat sleeps on the sofa.": [101, 1037, 4937, 25126, 2006, 1996, 10682, 1012, 102],
    "The kitten is taking a nap on the couch.": [
        101,
        1996,
        18401,
        2003,
        2635,
        1037,
        18996,
        2006,
        1996,
        6411,
        1012,
        102,
    ],
    "Interest rates rose for the third time this year.": [
        101,
        3037,
        6165,
        3123,
        2005,
        1996,
        2353,
        2051,
        2023,
        2095,
        1012,
        102,
    ],
    "Hello": [101, 7592, 102],
}


def helper(name):
    """Imported only by the tests that run, since PyTorch is slow to import and `make test` lacks it."""
    for package in ("onnxscript", "torch", "transformers"):
        library(package)
    return importlib.import_module(f"tests.graph.exports.{name}")


def load_exported(model, exporter):
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep hundreds of MB in `tmp_path`
        return clserve.load(helper("exporting").export(model, exporter, Path(folder, "model.onnx")))


def unfused_products(model, inputs):
    """The layers that multiply two activations outside the attention kernel."""
    specs = {spec.name: Spec.of(inputs[spec.name]) for spec in model_inputs(model)}
    graph = graph_of(model, specs if len(specs) > 1 else specs.popitem()[1])
    nodes = optimize(graph, session()._engine.target).nodes
    return [node.layers for node in nodes if isinstance(node.primitive, MatMul)]


def row_errors(result, expected):
    return [relative_error(row, right) for row, right in zip(result, expected, strict=True)]


@pytest.fixture(scope="module", params=TRAINED + SEEDED)
def example(request):
    """A model, inputs of another batch size and length than it is exported with, and PyTorch's outputs."""
    model = getattr(helper("models"), request.param)()
    inputs = model.inputs(3, 21)
    return model, inputs, helper("exporting").run_torch(model, inputs)


def test_every_input_matters_far_more_than_the_limit(example):
    """So a model that ignored an input, or mixed up its rows, could not match."""
    model, inputs, expected = example
    for name, x in inputs.items():
        changed = helper("exporting").run_torch(model, inputs | {name: np.roll(x, 1, axis=0)})
        for output in expected:
            assert max(row_errors(changed[output], expected[output])) > 30 * LIMIT, (name, output)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_it_matches_pytorch_with_independent_rows_and_fused_attention(example, exporter):
    model, inputs, expected = example
    loaded = load_exported(model, exporter)
    results = session().run(loaded, inputs)
    for name, right in expected.items():
        result = results[name] if len(expected) > 1 else results
        assert max(row_errors(result, right)) < LIMIT, name
        assert np.abs(result - right).max() <= LIMIT * np.abs(right).max(), name
    assert loaded.rows_independent
    assert not unfused_products(loaded, inputs)


def sentence_embeddings(runner, model):
    length = max(map(len, SENTENCES.values()))
    ids = np.array([tokens + [0] * (length - len(tokens)) for tokens in SENTENCES.values()])
    inputs = {"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": np.zeros_like(ids)}
    result = runner.run(model, {spec.name: inputs[spec.name] for spec in model_inputs(model)})
    tokens = result["last_hidden_state"] if isinstance(result, dict) else result
    sums = (tokens.astype(np.float64) * (ids > 0)[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def published_minilm():
    return clserve.load(model_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def test_a_published_export_of_minilm_finds_the_similar_sentence():
    model = published_minilm()
    cat, kitten, rates, _ = sentence_embeddings(session(), model)
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates
    assert model.rows_independent


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["published", *EXPORTERS])
def test_minilms_embeddings_in_fp16_are_close_to_those_in_fp32(source):
    model = published_minilm() if source == "published" else load_exported(helper("models").minilm(), source)
    exact, rough = (sentence_embeddings(clserve.Session("gpu", precision), model) for precision in ("fp32", "fp16"))
    assert (exact * rough).sum(axis=1).min() >= 0.999
    assert exact[0] @ exact[2] < 0.2, "different sentences must have different embeddings"
