"""Which of a repository's defaults a job takes, which its flags override, and which are refused."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import clserve
from clserve import InputError, JobSpec, SpecError, run_job
from tests.jobs.samples import classifier, pixels, results, write
from tests.models.repositories import VIT, for_images, for_sentences, modules, tokens
from tests.support.text import parse

PIXELS = pixels(0, 9, 14)
BIT = {"image_processor_type": "BitImageProcessor", "size": 7, "crop_size": 4, "image_mean": 0.25, "image_std": 0.5}
PROMPTED = {"config_sentence_transformers.json": {"prompts": {"q": "query "}, "default_prompt_name": "q"}}
DENSE = {"modules.json": modules("Transformer", "Pooling", "Dense", "Normalize")}


def prepared(size, resample=Image.Resampling.BILINEAR, mean=0.5, std=0.5):
    return (np.asarray(Image.fromarray(PIXELS).resize(size[::-1], resample)).transpose(2, 0, 1) / 255 - mean) / std


def unit(x):
    return x / np.linalg.norm(x)


@pytest.fixture
def on_image(run, tmp_path, out):
    def result(files, column="output", **fields):
        run(write(tmp_path / "model", files), write(tmp_path / "in", {"a.png": PIXELS}), **fields)
        return results(out, column)["a.png"]

    return result


@pytest.fixture
def on_text(run, tmp_path, out):
    def result(files, column="embedding", **fields):
        run(write(tmp_path / "model", files), write(tmp_path, {"in.csv": b"text\na b c a b\n"}) / "in.csv", **fields)
        return results(out, column)[0]

    return result


CROPPED = prepared((7, 10), Image.Resampling.BICUBIC, 0.25)[:, 1:5, 3:7]


@pytest.mark.parametrize(
    ("processor", "fields", "expected"),
    [
        (VIT, {}, prepared((6, 6))),
        (VIT, {"resize": None, "mean": None}, prepared((6, 6))),
        (VIT, {"resize": "4x5", "mean": 0}, prepared((4, 5), mean=0)),
        (VIT, {"tile": 16}, prepared((9, 14))),
        (VIT, {"preprocess": lambda row: Image.fromarray(PIXELS)}, prepared((6, 6))),
        (VIT, {"preprocess": lambda row: np.ones((3, 2, 2), np.float32)}, np.ones((3, 2, 2))),
        (BIT, {}, CROPPED),
        (BIT, {"interpolation": "bilinear", "crop_offset": "round"}, prepared((7, 10), mean=0.25)[:, 2:6, 3:7]),
        (VIT | {"resample": 1}, {"interpolation": "bilinear"}, prepared((6, 6))),
        (VIT | {"resample": 1}, {"preprocess": lambda row: Image.fromarray(PIXELS)}, prepared((9, 14))),
    ],
)
def test_an_image_gets_the_repositorys_steps_but_for_those_of_the_flags(on_image, processor, fields, expected):
    np.testing.assert_allclose(on_image(for_images(processor), **fields), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (for_images(VIT | {"resample": 1}), "Pillow's filter 1"),
        (for_images(VIT | {"size": {"max_height": 5, "max_width": 6}}), "it resizes to"),
        (for_images(VIT | {"do_pad": True, "pad_size": 8}), "pads images"),
        (for_images(VIT | {"auto_map": {"AutoImageProcessor": "own.Processor"}}), "not one that clserve knows"),
        (for_images({"image_processor_type": "DonutImageProcessor"}), "DonutImageProcessor is not one"),
        (for_images(None), "no preprocessor_config.json"),
        (for_images(None, **{"config.json": {"architecture": "a", "crop_mode": "border"}}), "crop mode 'border'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_image_preprocessing_that_cannot_be_reproduced_is_refused(on_image, out, files, cause):
    with pytest.raises(InputError, match=f"cannot reproduce the preprocessing of .*{cause}.*--preprocess"):
        on_image(files)
    assert not out.exists()
    assert on_image(files, preprocess=lambda row: np.ones((3, 1, 1), np.float32)) == [[[1]]] * 3


@pytest.mark.parametrize(
    ("fields", "other"),
    [({"resize": 3}, "crop"), ({"crop": "4x8"}, "resize"), ({"resize": 4}, None), ({"resize": 3, "crop": 4}, None)],
)
def test_one_size_that_does_not_fit_the_repositorys_other_is_warned_of(on_image, caplog, fields, other):
    on_image(for_images(BIT), **fields)
    advice = [message.partition("black. ")[2] for message in caplog.messages if "padded with black" in message]
    assert advice == [f"Give --{other} too."] * bool(other)


def test_a_hooks_image_is_not_left_without_its_normalisation(on_image):
    with pytest.raises(InputError, match="a function that returns an array, or give --mean"):
        on_image(for_images(None), preprocess=lambda row: Image.fromarray(PIXELS))


def test_an_onnx_file_without_a_configuration_is_given_plain_pixels(on_image):
    found = on_image(for_images(None, **{"config.json": None}))
    np.testing.assert_allclose(found, prepared((9, 14), mean=0, std=1), atol=1e-6)


def test_classes_have_the_repositorys_labels(on_image, run, tmp_path):
    config = {"model_type": "vit", "id2label": {"3": "d", "0": "a", "1": "b"}}
    files = for_images(**{"model.onnx": classifier().SerializeToString(), "config.json": config})
    labels = on_image(files, "top_labels", outputs="logits", top_k=4)
    assert labels == [["a", "b", "LABEL_2", "d"][n] for n in results(tmp_path / "out", "top_classes")["a.png"]]


def detector(model_type):
    """It finds one cat, in the whole image."""
    ports = "(float[N, 3, H, W] pixel_values) => (float[N, 1, 2] logits, float[N, 1, 4] pred_boxes)"
    body = "m = ReduceMax <keepdims = 0> (pixel_values, axes) z = Sub(m, m) u = Unsqueeze(z, new)"
    weights = {"axes": [1, 2, 3], "new": [1, 2], "scores": np.float32([9, 0]), "box": np.float32([0.5, 0.5, 1, 1])}
    model = parse(f"{ports} {{ {body} logits = Add(u, scores) pred_boxes = Add(u, box) }}", **weights)
    config = {"model_type": model_type, "id2label": {"0": "cat"}}
    return for_images(**{"model.onnx": model.SerializeToString(), "config.json": config})


@pytest.mark.parametrize(
    ("fields", "column", "expected"),
    [
        ({}, "labels", ["cat"]),
        ({"labels": ["dog"]}, "labels", ["dog"]),
        ({"outputs": "logits"}, "logits", [[9, 0]]),
        ({"postprocess": lambda outputs, row: {"best": outputs["logits"].max()}}, "best", 9),
    ],
)
def test_detr_detects_unless_its_own_outputs_are_asked_for(on_image, fields, column, expected):
    assert on_image(detector("detr"), column, **fields) == expected


def test_a_detector_that_scores_in_another_way_is_refused(on_image):
    with pytest.raises(InputError, match=r"rt_detr does not score boxes as DETR does.*--postprocess"):
        on_image(detector("rt_detr"))


@pytest.mark.parametrize(
    ("others", "fields", "expected"),
    [
        ({}, {}, unit(tokens("a b c").mean(0))),
        ({}, {"max_length": 2, "normalize": False}, tokens("a b").mean(0)),
        ({}, {"pooling": "cls"}, unit(tokens("a")[0])),
        (
            {},
            {"postprocess": lambda outputs, row: {"embedding": -outputs["embedding"]}},
            -unit(tokens("a b c").mean(0)),
        ),
        ({"1_Pooling/config.json": {"pooling_mode": "cls"}}, {}, unit(tokens("a")[0])),
        ({"modules.json": modules("Transformer", "Pooling")}, {}, tokens("a b c").mean(0)),
        ({"sentence_bert_config.json": None}, {}, unit(tokens("a b c a b").mean(0))),
        ({"sentence_bert_config.json": {"tokenizer_args": {"model_max_length": 1}}}, {}, unit(tokens("a")[0])),
        ({"tokenizer_config.json": {"truncation_side": "left"}}, {"max_length": 1}, unit(tokens("b")[0])),
        (PROMPTED, {"preprocess": lambda row: f"query {row['text']}"}, unit(tokens("query a b").mean(0))),
        (DENSE, {"postprocess": lambda outputs, row: {"embedding": outputs["last_hidden_state"][1]}}, tokens("b")[0]),
    ],
)
def test_a_text_gets_the_steps_of_sentence_transformers(on_text, others, fields, expected):
    np.testing.assert_allclose(on_text(for_sentences(**others), **fields), expected, atol=1e-6)


@pytest.mark.parametrize(("others", "fields"), [({}, {"outputs": "last_hidden_state"}), ({"modules.json": None}, {})])
def test_nothing_is_pooled_unless_the_repository_and_the_flags_allow(on_text, others, fields):
    np.testing.assert_array_equal(on_text(for_sentences(**others), "last_hidden_state", **fields), tokens("a b c"))


@pytest.mark.parametrize(
    ("others", "message"),
    [
        (PROMPTED, "the prompt 'query ' before each text.*--preprocess"),
        (DENSE, "its modules are Transformer, Pooling, Dense, Normalize.*--postprocess"),
        ({"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}, "pools with pooling_mode_max_tokens"),
        ({"tokenizer.json": None}, "no tokenizer.json.*--preprocess"),
        ({"tokenizer.json": None, "vocab.txt": b"[CLS]\n[SEP]\n", "added_tokens.json": {"new": 2}}, "adds tokens"),
        ({"tokenizer.json": None, "vocab.txt": b"a\n"}, "vocab.txt cannot be read"),
        ({"tokenizer_config.json": {"do_lower_case": True}}, "disagree about do_lower_case"),
        ({"sentence_bert_config.json": {"do_lower_case": True}}, "in lower case"),
    ],
)
def test_steps_for_text_that_cannot_be_reproduced_are_refused(on_text, others, message):
    with pytest.raises(InputError, match=f"cannot reproduce.*{message}"):
        on_text(for_sentences(**others))


def test_tokens_in_a_table_need_no_tokenizer(run, tmp_path, out):
    pq.write_table(pa.table({"input_ids": [[2, 3, 0]], "attention_mask": [[1, 1, 0]]}), tmp_path / "in.parquet")
    run(write(tmp_path / "model", for_sentences(**{"tokenizer.json": None})), tmp_path / "in.parquet")
    np.testing.assert_allclose(results(out, "embedding")[0], unit(tokens("a b").mean(0)), atol=1e-6)


@pytest.mark.parametrize(("fields", "size"), [({}, 4), ({"fixed_size": False}, -1)])
def test_lists_have_a_fixed_size_by_default(on_text, out, fields, size):
    on_text(for_sentences(), **fields)
    assert pq.read_table(out)["embedding"].type == pa.list_(pa.float32(), size)


@pytest.mark.parametrize(
    ("changed", "message"),
    [(for_images(factor=2), "the model is not the same"), (for_images(VIT | {"size": 5}), "resize was")],
    ids=["weights", "preprocessing"],
)
def test_a_changed_folder_is_another_job(on_image, changed, message):
    on_image(for_images())
    with pytest.raises(InputError, match=message):
        on_image(changed)


def test_a_loaded_repository_keeps_its_defaults_in_any_process(run, tmp_path, out):
    model = pickle.loads(pickle.dumps(clserve.load(write(tmp_path / "model", for_sentences()))))
    run(model, write(tmp_path, {"in.csv": b"text\na b c a b\n"}) / "in.csv")
    np.testing.assert_allclose(results(out, "embedding")[0], unit(tokens("a b c").mean(0)), atol=1e-6)


def test_a_spec_that_was_dumped_and_read_back_keeps_the_defaults(backend, tmp_path, out):
    model, folder = write(tmp_path / "model", for_images(BIT)), write(tmp_path / "in", {"a.png": PIXELS})
    run_job(JobSpec(**JobSpec(model=model, input=folder, output=out).model_dump()))
    np.testing.assert_allclose(results(out)["a.png"], CROPPED, atol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"{", "cannot be read as JSON"), (b"[]", "is not an object"), (VIT | {"size": "big"}, "is not valid")],
)
def test_a_damaged_configuration_is_named(on_image, content, message):
    with pytest.raises(SpecError, match=message):
        on_image(for_images(content))
