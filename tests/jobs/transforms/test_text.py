"""Text jobs: each row gets the result that it would get alone."""

import json
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clserve import InputError
from clserve.jobs.transforms.batching import ReadRequest
from clserve.jobs.transforms.text import IDS, MASK, TextBatcher
from tests.jobs.samples import assert_results, failures, results, saved, snapshot
from tests.jobs.texts import WIDTH, WORDS, encoder, hidden_states, sentences, table, tokenizer, write_tokenizer
from tests.support.text import parse

TEXTS = sentences([3, 50, 1, 17, 38, 6, 2, 39, 9])


@pytest.fixture
def embed(run, tmp_path):
    def embed(texts=TEXTS, model=None, **fields):
        source = table(tmp_path / "in.parquet", **texts if isinstance(texts, dict) else {"text": texts})
        fields = {"tokenizer": fields.get("tokenizer") or write_tokenizer(tmp_path / "tokenizer")} | fields
        return run(saved(model or encoder(), tmp_path / "m.onnx"), source, **fields)

    return embed


def assert_rows(out, column, rows):
    assert_results(results(out, column), rows if isinstance(rows, dict) else dict(enumerate(rows)), 1e-5)


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize(("pooling", "pool"), [("mean", lambda y: y.mean(0)), ("cls", lambda y: y[0])])
def test_a_pooled_row_does_not_depend_on_its_neighbours(embed, out, pooling, pool, batch_size):
    embed(pooling=pooling, batch_size=batch_size)
    assert_rows(out, "embedding", [pool(hidden_states(text)) for text in TEXTS])


def test_a_mask_of_another_name_never_lets_padding_into_a_mean(embed, out):
    model, ones = encoder(mask="input_mask"), [[1, 1, 0]]
    for source in (TEXTS, {"input_ids": ones, "input_mask": ones, "token_type_ids": ones}):
        with pytest.raises(InputError, match="would take in the padding, since the model's mask is named 'input_mask'"):
            embed(source, model, pooling="mean", **{} if source is TEXTS else {"tokenizer": None})
    embed(model=model, postprocess=lambda outputs, _: {"mean": outputs["last_hidden_state"].mean(0)})
    assert_rows(out, "mean", [hidden_states(text).mean(0) for text in TEXTS])


@pytest.mark.parametrize(("batch_size", "said"), [(None, "by the texts' lengths"), (3, "3")])
def test_a_dry_run_says_what_the_batches_are(embed, capsys, batch_size, said):
    embed(batch_size=batch_size, dry_run=True)
    assert f"Batch size: {said}\n" in capsys.readouterr().out


def test_a_result_for_each_token_has_no_padding(embed, out):
    embed(fixed_size=True)
    assert_rows(out, "last_hidden_state", map(hidden_states, TEXTS))
    assert pq.read_table(out)["last_hidden_state"].type == pa.list_(pa.list_(pa.float32(), WIDTH))


def test_a_model_of_one_shape_gets_full_batches(embed, out):
    embed(model=encoder("4, 12"))
    assert_rows(out, "last_hidden_state", [hidden_states(text, 12) for text in TEXTS])


@pytest.mark.parametrize("side", ["right", "left"])
def test_truncation_keeps_the_special_tokens(embed, out, tmp_path, side):
    embed(pooling="mean", max_length=7, tokenizer=write_tokenizer(tmp_path / "t", truncation_side=side))
    assert_rows(out, "embedding", [hidden_states(text, 7, side).mean(0) for text in TEXTS])


def test_two_columns_are_a_pair(embed, out):
    embed({"query": TEXTS, "passage": TEXTS[::-1]}, input_column="query,passage", pooling="cls")
    assert_rows(out, "embedding", [hidden_states(pair)[0] for pair in zip(TEXTS, TEXTS[::-1], strict=True)])


def test_an_empty_text_fails_alone_and_the_others_keep_their_columns(embed, out):
    texts = ["", *TEXTS, None]
    summary = embed({"text": texts, "n": range(len(texts))}, pooling="mean", keep_columns="n,text")
    assert (summary.done, failures(out).keys()) == (len(TEXTS), {0, len(texts) - 1})
    assert "empty" in failures(out)[0]
    assert_rows(out, "embedding", {n: hidden_states(text).mean(0) for n, text in enumerate(texts) if text})
    assert results(out, "n") == {n: n for n, text in enumerate(texts) if text}
    assert results(out, "text") == dict(enumerate(TEXTS, 1))


def test_a_blank_text_from_a_hook_fails_alone(embed, out):
    embed(["a cat", "dog"], preprocess=lambda row: row["text"].replace("dog", " \n"), pooling="cls")
    assert (list(results(out, "embedding")), failures(out)) == ([0], {1: "the text is empty"})


def test_a_hook_that_returns_nothing_is_told_to_return_text(embed, out):
    embed(["a cat", "dog"], preprocess=lambda row: row["text"] if row["id"] else None, pooling="cls")
    assert failures(out)[0].startswith("--preprocess must return text or a dict with the keys")


def test_a_token_that_the_model_lacks_fails_its_row_alone(embed, out, tmp_path):
    embed([*TEXTS, "the zebra"], pooling="cls", tokenizer=write_tokenizer(tmp_path / "t", [*WORDS, "zebra"]))
    assert failures(out).keys() == {len(TEXTS)}
    assert_rows(out, "embedding", [hidden_states(text)[0] for text in TEXTS])


def test_rows_that_a_task_has_no_room_for_are_read_again(embed, out, monkeypatch):
    monkeypatch.setattr("clserve.jobs.transforms.text._MAX_BATCHES", 2)
    embed(pooling="cls", batch_size=2)
    assert_rows(out, "embedding", [hidden_states(text)[0] for text in TEXTS])


def test_hooks_give_text_and_get_each_row_at_its_own_length(embed, out):
    embed(preprocess=lambda row: f"the {row['text']}", postprocess=lambda y, row: {"last": y["last_hidden_state"][-1]})
    assert_rows(out, "last", [hidden_states(f"the {text}")[-1] for text in TEXTS])


def test_a_changed_tokenizer_is_refused_and_a_moved_one_is_not(embed, out, tmp_path):
    embed(TEXTS[:4])
    before = snapshot(out)
    with pytest.raises(InputError, match="the tokenizer is not the same"):
        embed(tokenizer=write_tokenizer(tmp_path / "other", WORDS[::-1]))
    with pytest.raises(InputError, match="max_length was 40, and is 8"):
        embed(max_length=8)
    assert snapshot(out) == before
    file = write_tokenizer(tmp_path / "moved") / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=7))
    assert embed(tokenizer=file).already_done == 4


UNMASKED = "(int64[N, L] input_ids) => (float[N, L] y) { y = Cast <to = 1> (input_ids) }"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_length": 41}, "Give a --max-length below 41"),
        ({"max_length": 2}, "no room for text beside the 2 special tokens"),
        ({"model": encoder("N, 12"), "max_length": 13}, "takes exactly 12 tokens"),
        ({"model": parse(UNMASKED)}, "has no input 'attention_mask'"),
        ({"tokenizer": "missing.json"}, "missing.json cannot be read"),
        ({"top_k": 1}, "--top-k would take in the padding"),
        ({"resize": 8}, "--resize are for images, but the input is text"),
        ({"mean": 0.5}, "--mean are for images or arrays, but the input is text"),
    ],
)
def test_a_mistake(embed, out, fields, message):
    with pytest.raises(InputError, match=message):
        embed(**fields)
    assert not out.exists()


@pytest.mark.parametrize(("on_gpu", "count", "shapes", "waste"), [(False, 8_000, 25, 0.15), (True, 16_000, 10, 0.6)])
def test_batches_have_few_shapes_and_little_padding(on_gpu, count, shapes, waste):
    lengths = np.random.default_rng(0).lognormal(np.log(16), 0.65, count).astype(int) + 1
    (made := tokenizer()).enable_truncation(256)
    batcher = TextBatcher(made, {role: (role, np.dtype(np.int64)) for role in (IDS, MASK)}, 1, 256, False)
    left, masks = {n: "cat " * length for n, length in enumerate(lengths)}, []
    while left:
        for positions, batch, own in batcher(left.items(), ReadRequest(partial(iter, ()), 64, on_gpu=on_gpu), {}):
            assert own.tolist() == [min(len(left.pop(n)) // 4 + 2, 256) for n in positions]
            masks.append(batch[MASK])
    assert len({mask.shape for mask in masks}) <= shapes
    assert sum(mask.size for mask in masks) <= (1 + waste) * (lengths + 2).sum()
