"""A published repository with its own ONNX file."""

import sys

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from tests.support.hub import model_file, repository

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TEXTS = ["A cat sleeps on the sofa.", "The kitten takes a nap, on the couch.", "Interest rates rose."]


def with_onnxruntime(texts):
    tokenizer = Tokenizer.from_file(str(model_file(REPOSITORY, "tokenizer.json")))
    tokenizer.no_padding()
    peer = onnxruntime.InferenceSession(model_file(REPOSITORY, "onnx/model.onnx"))
    for text in texts:
        ids = np.int64([tokenizer.encode(text).ids])
        (states,) = peer.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids})
        yield states[0].sum(0) / np.linalg.norm(states[0].sum(0))


def test_minilm_embeds_a_csv(backend, command, tmp_path, monkeypatch):
    for package in ("torch", "transformers", "sentence_transformers"):
        monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / "in.csv").write_text("url,text\n" + "".join(f'00{n},"{text}"\n' for n, text in enumerate(TEXTS)))
    flags = "--input-column", "text", "--keep-columns", "url", "--pooling", "mean", "--normalize"
    assert command(repository(REPOSITORY)[0], "in.csv", "out", *flags).exit_code == 0
    table = pq.read_table(tmp_path / "out").sort_by("id")
    cat, kitten, rates = found = np.array(table["embedding"].to_pylist())
    assert table["url"].to_pylist() == ["000", "001", "002"]
    np.testing.assert_allclose(found, list(with_onnxruntime(TEXTS)), rtol=0, atol=1e-5)
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates


def test_quantized_minilm_embeds_a_csv_and_says_that_rows_affect_each_other(backend, command, tmp_path):
    (tmp_path / "in.csv").write_text("text\n" + "".join(f'"{text}"\n' for text in TEXTS))
    model, flags = "onnx/model_quantized.onnx", ("--input-column", "text", "--pooling", "mean", "--normalize")
    model_file(REPOSITORY, model)
    ended = command(f"{repository(REPOSITORY)[0]}/{model}", "in.csv", "out", *flags)
    assert ended.exit_code == 0
    assert "is dynamically quantized" in " ".join(ended.output.split())
    found = np.array(pq.read_table(tmp_path / "out").sort_by("id")["embedding"].to_pylist())
    assert (found * list(with_onnxruntime(TEXTS))).sum(1).min() > 0.98
