"""The pixels and tokens that a repository's configuration gives a model, against those of transformers and timm."""

import pytest
from PIL import Image
from tokenizers import Tokenizer

from clserve.models.defaults.tokenizer import tokenizer_file
from clserve.models.repository import FolderRepository
from tests.jobs.samples import assert_results, results, write
from tests.models.repositories import as_files, for_images
from tests.support.hub import model_file
from tests.support.needs import library
from tests.support.photos import photo

pytestmark = pytest.mark.full

KINDS = "ViT", "DeiT", "CLIP", "Siglip", "Bit", "ConvNext", "Segformer", "Detr"
BOX = {"height": 45, "width": 38}
CONFIGURED = [
    ("ViT", {"size": 40, "resample": 0, "do_rescale": False, "do_normalize": False}),
    ("ViT", {"size": [40, 31], "rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1}),
    ("ViT", {"do_resize": False, "do_normalize": None}),
    ("DeiT", {"size": 51, "crop_size": 44, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.1]}),
    ("DeiT", {"size": BOX, "do_center_crop": False}),
    ("CLIP", {"size": 47, "crop_size": 44}),
    ("CLIP", {"size": {"shortest_edge": 47}, "crop_size": BOX, "resample": 2}),
    ("CLIP", {"size": 30, "use_square_size": True}),
    ("Siglip", {"size": BOX, "do_convert_rgb": None}),
    ("Bit", {"size": {"shortest_edge": 35}, "crop_size": 42}),  # which pads
    ("Bit", {"size": {"shortest_edge": 40, "longest_edge": 55}, "do_center_crop": False}),
    ("ConvNext", {"size": 224, "crop_pct": 0.875}),
    ("ConvNext", {"size": {"shortest_edge": 45}, "crop_pct": 0.9, "do_center_crop": True, "crop_size": 45}),
    ("Segformer", {"size": 48, "reduce_labels": True}),
    ("Detr", {"size": 50, "max_size": 71}),
    ("Detr", {"size": {"shortest_edge": 63, "longest_edge": 90}}),
    ("Detr", {"size": BOX}),
]


@pytest.fixture
def check(run, tmp_path, out):
    def compare(folder, transform, count=3):
        images = {"tall.png": photo("astronaut")[:203, 200:311], "wide.png": photo("chelsea")[100:217, 50:231]}
        images = dict([*images.items(), ("small.png", photo("coffee")[:37, :41])][:count])
        run(folder, write(tmp_path / "in", images))
        assert_results(results(out), {name: transform(Image.fromarray(x)) for name, x in images.items()}, 2e-6)

    return compare


def processor_of(folder):
    processor = library("transformers").AutoImageProcessor.from_pretrained(folder, backend="pil")
    return lambda image: processor(image, return_tensors="np")["pixel_values"][0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_processors_own_defaults(check, tmp_path, kind):
    folder = write(tmp_path / "model", for_images({"image_processor_type": f"{kind}ImageProcessor"}))
    check(folder, processor_of(folder), count=1)


@pytest.mark.parametrize(("kind", "config"), CONFIGURED, ids=lambda value: value if isinstance(value, str) else "")
def test_a_configured_processor(check, tmp_path, kind, config):
    folder = write(tmp_path / "model", for_images({"feature_extractor_type": f"{kind}FeatureExtractor"} | config))
    check(folder, processor_of(folder))


@pytest.mark.parametrize("model_type", ["resnet", "dinov2", "swin", "segformer", "table-transformer"])
def test_the_processor_of_a_model_type(check, tmp_path, model_type):
    folder = write(tmp_path / "model", for_images({"size": 41}, **{"config.json": {"model_type": model_type}}))
    check(folder, processor_of(folder))


def test_a_processor_that_was_saved_with_a_tokenizer(check, tmp_path):
    nested = {"image_processor": {"image_processor_type": "CLIPImageProcessor", "size": 47, "crop_size": 44}}
    folder = write(tmp_path / "model", for_images(None, **{"processor_config.json": nested}))
    check(folder, processor_of(folder))


@pytest.mark.parametrize(
    "config",
    [
        {"num_classes": 2},
        {"input_size": [3, 44, 44], "crop_pct": 0.93, "interpolation": "bilinear", "mean": [0, 0, 0], "std": [1, 1, 1]},
        {"input_size": [3, 40, 33], "crop_pct": 0.9, "crop_mode": "squash", "interpolation": "nearest"},
        {"input_size": [3, 44, 44], "crop_pct": 1.15},  # which pads
    ],
)
def test_a_configuration_of_timm(check, tmp_path, config):
    data = library("timm").data
    files = for_images(None, **{"config.json": {"architecture": "resnet18", "pretrained_cfg": config}})
    check(write(tmp_path / "model", files), data.create_transform(**data.resolve_data_config(pretrained_cfg=config)))


@pytest.mark.parametrize(
    "config",
    [{}, {"do_lower_case": False, "tokenize_chinese_chars": False}, {"strip_accents": False, "unk_token": "[unused1]"}],
)
def test_a_tokenizer_that_is_only_a_vocabulary(tmp_path, config):
    vocabulary = model_file("Xenova/all-MiniLM-L6-v2", "vocab.txt").read_bytes()
    files = {"vocab.txt": vocabulary, "tokenizer_config.json": config, "config.json": {"model_type": "bert"}}
    folder, pair = write(tmp_path, as_files(files)), ("Café's 東京 [MASK] unaffable 😀", "A\tsecond one.")
    found = Tokenizer.from_file(str(tokenizer_file(FolderRepository(folder)))).encode(*pair)
    expected = library("transformers").AutoTokenizer.from_pretrained(folder)(*pair)
    assert (found.ids, found.type_ids) == (expected["input_ids"], expected["token_type_ids"])
