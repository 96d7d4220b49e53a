"""Folders that transformers saved, which are exported once."""

import json

import numpy as np
import pytest
from PIL import Image

import clserve
from clserve import SpecError, UnsupportedModel
from tests.jobs.samples import results, write
from tests.support.guarded import session
from tests.support.needs import library
from tests.support.photos import photo

pytestmark = pytest.mark.full

ENCODER = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
VISION, TEXT = ENCODER | {"image_size": 32, "patch_size": 16}, ENCODER | {"vocab_size": 50}
STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
SEGFORMER = {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "mlp_ratios": [2, 2], "decoder_hidden_size": 16}
SEGFORMER |= STAGES | {"patch_sizes": [7, 3], "strides": [4, 2], "sr_ratios": [4, 1]}


def saved(folder, class_name="ViTModel", config=VISION, seed=0, **options):
    torch, model_class = library("torch"), getattr(library("transformers"), class_name)
    torch.manual_seed(seed)
    module = model_class(model_class.config_class(**config)).eval().requires_grad_(False)
    for weight in module.parameters():  # the initial ones let the signal fade
        weight += torch.randn_like(weight) * (weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1)
    module.save_pretrained(folder, **options)
    return module


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize(
    ("class_name", "config", "size", "output"),
    [
        ("DeiTForImageClassificationWithTeacher", VISION, (32, 32), "logits"),
        ("CLIPModel", {"vision_config": VISION, "text_config": TEXT}, (32, 32), "image_embeds"),
        ("SiglipModel", {"vision_config": VISION, "text_config": TEXT}, (32, 32), "image_embeds"),
        ("ConvNextForImageClassification", STAGES | {"num_stages": 2}, (37, 50), "logits"),
        ("ResNetForImageClassification", STAGES | {"embedding_size": 16}, (37, 50), "logits"),
        ("SegformerForSemanticSegmentation", SEGFORMER, (37, 50), "logits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_model_matches_transformers(export_here, tmp_path, class_name, config, size, output):
    module, torch = saved(tmp_path, class_name, config), library("torch")
    model, x = clserve.load(tmp_path), torch.randn(5, 3, *size)
    assert (list(model.inputs), list(model.outputs)) == (["pixel_values"], [output])
    text = {"input_ids": torch.ones(1, 3).long()} if output == "image_embeds" else {}
    assert_close(session().run(model, x.numpy()), module(pixel_values=x, **text)[output])
    assert model.rows_independent


def test_segformer_writes_masks_from_its_folder(export_here, run, tmp_path, out):
    module = saved(folder := tmp_path / "model", "SegformerForSemanticSegmentation", SEGFORMER | {"num_labels": 5})
    processor = library("transformers").SegformerImageProcessorPil(size=64)
    processor.save_pretrained(folder)
    run(folder, write(tmp_path / "in", {"cat.png": photo("chelsea")}), argmax=True, images="png")
    (expected,) = processor.post_process_semantic_segmentation(
        module(**processor(photo("chelsea"), return_tensors="pt"))
    )
    assert len(expected.unique()) > 1
    np.testing.assert_array_equal(Image.open(out / results(out, "image")["cat.png"]), expected)


def test_a_masked_language_model_in_shards_also_gives_its_tokens_states(export_here, tmp_path):
    module, torch = saved(tmp_path, "BertForMaskedLM", TEXT, max_shard_size="20KB"), library("torch")
    assert (tmp_path / "model.safetensors.index.json").exists()
    ids = torch.randint(50, (4, 11))
    inputs = {"input_ids": ids, "attention_mask": (ids > 9).long(), "token_type_ids": ids % 2}
    found = session().run(clserve.load(tmp_path), {name: x.numpy() for name, x in inputs.items()})
    assert_close(found["logits"], module(**inputs).logits)
    assert_close(found["last_hidden_state"], module.bert(**inputs).last_hidden_state)


def test_an_export_is_kept_until_the_weights_change_and_then_needs_no_pytorch(
    export_here, tmp_path, monkeypatch, capsys
):
    saved(tmp_path, seed=1)
    first = clserve.load(tmp_path)
    assert f"Exporting {tmp_path} to ONNX" in capsys.readouterr().err
    monkeypatch.setattr("clserve.models.export.cache.find_spec", lambda _: None)
    assert clserve.load(tmp_path) == first
    saved(tmp_path, seed=2)
    with pytest.raises(SpecError, match="needs torch"):
        clserve.load(tmp_path)


@pytest.mark.parametrize("class_name", ["ViTModel", "OwnModel"])
def test_a_repositorys_code_is_never_run(request, tmp_path, class_name):
    saved(folder := tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, architectures=[class_name], auto_map=dict.fromkeys(("AutoConfig", "AutoModel"), "own.OwnModel"))
    if class_name == "ViTModel":
        request.getfixturevalue("export_here")
        assert list(clserve.load(folder).outputs) == ["last_hidden_state", "pooler_output"]
    else:
        with pytest.raises(UnsupportedModel, match=r"has no OwnModel.*own code is never run"):
            clserve.load(folder)
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_refused_and_not_made_up(export_here, tmp_path, monkeypatch):
    monkeypatch.setattr("clserve.models.export.cache.cache_folder", lambda: tmp_path / "cache")
    saved(tmp_path)
    edit_config(tmp_path, architectures=["ViTForImageClassification"])
    with pytest.raises(UnsupportedModel, match=r"its weights lack classifier\.bias"):
        clserve.load(tmp_path)
    assert [list(entry.iterdir()) for entry in tmp_path.glob("cache/models/*")] == [[]]


def test_weights_that_were_cut_short_are_refused(tmp_path):
    saved(tmp_path)
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:-100])
    with pytest.raises(SpecError, match=r"model\.safetensors is damaged"):
        clserve.load(tmp_path)
