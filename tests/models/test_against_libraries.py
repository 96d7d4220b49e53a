"""Published models, by name and with no preprocessing flags, against their own libraries."""

import csv
import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.jobs.samples import encoded, results, write
from tests.support.hub import repository
from tests.support.needs import library
from tests.support.photos import photo

pytestmark = pytest.mark.full

LIMIT = 1e-3


def odd_photos():
    """Wide and tall, with odd sides, and one in grey."""
    return {
        "cat.jpg": encoded(photo("chelsea")[:299], "JPEG"),
        "coffee.png": encoded(photo("coffee")[:397, 101:452]),
        "rocket.jpg": encoded(photo("rocket")[:, :637], "JPEG"),
        "camera.png": encoded(photo("camera")[:333, :511]),
    }


def opened(content):
    return Image.open(io.BytesIO(content)).convert("RGB")


def with_transformers(model_class, source, images):
    """The processor, and each image's outputs."""
    transformers = library("transformers")
    processor = transformers.AutoImageProcessor.from_pretrained(source, backend="pil")
    model = getattr(transformers, model_class).from_pretrained(source)
    with library("torch").no_grad():
        return processor, {name: model(**processor(opened(data), return_tensors="pt")) for name, data in images.items()}


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, right in expected.items():
        np.testing.assert_allclose(found[name], right, rtol=0, atol=LIMIT, err_msg=str(name))


def test_vit_gives_the_probabilities_of_transformers(export_here, run, tmp_path, out):
    name, source = repository("google/vit-base-patch16-224")
    run(name, write(tmp_path / "photos", odd_photos()), softmax=True)
    _, outputs = with_transformers("AutoModelForImageClassification", source, odd_photos())
    assert_close(results(out, "logits"), {key: y.logits[0].softmax(0) for key, y in outputs.items()})
    assert pq.read_table(out).schema.field("logits").type == pa.list_(pa.float32(), 1000)


def test_resnet_gives_the_probabilities_of_timm_and_its_labels(run, tmp_path, out):
    (name, source), timm = repository("timm/resnet18.a1_in1k"), library("timm")
    run(name, write(tmp_path / "photos", odd_photos()), softmax=True)
    model = timm.create_model(f"local-dir:{source}" if name == source else f"hf-hub:{source}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    outputs = {key: model(transform(opened(data))[None]).detach() for key, data in odd_photos().items()}
    assert_close(results(out, "logits"), {key: y[0].softmax(0) for key, y in outputs.items()})

    run(name, tmp_path / "photos", output=tmp_path / "best", top_k=1)
    assert results(tmp_path / "best", "top_labels")["coffee.png"] == ["espresso"]


def test_dinov2_embeds_shards_as_transformers_does(export_here, backend, command, tmp_path):
    name, source = repository("facebook/dinov2-small")
    with tarfile.open(write(tmp_path / "shards", {"00000.tar": b""}) / "00000.tar", "w") as shard:
        for file in sorted(write(tmp_path / "photos", odd_photos()).iterdir()):
            shard.add(file, file.name)
    assert command(name, "shards/", "embeddings/", "--outputs", "pooler_output", "--normalize").exit_code == 0
    _, outputs = with_transformers("AutoModel", source, odd_photos())
    expected = {f"00000.tar/{key[:-4]}": y.pooler_output[0] / y.pooler_output.norm() for key, y in outputs.items()}
    assert_close(results(tmp_path / "embeddings", "pooler_output"), expected)


def test_detr_finds_the_boxes_of_transformers(export_here, backend, command, tmp_path):
    name, source = repository("facebook/detr-resnet-50")
    # The second is so narrow that its longer side decides its size.
    images = {
        "coffee.jpg": encoded(photo("coffee")[:399, 57:500], "JPEG"),
        "person.png": photo("astronaut")[:509, 90:301],
    }
    write(tmp_path / "photos", images)
    assert command(name, "photos/", "objects/", "--threshold", "0.9").exit_code == 0
    images = {key: (tmp_path / "photos" / key).read_bytes() for key in images}
    processor, outputs = with_transformers("AutoModelForObjectDetection", source, images)
    rows = pq.read_table(tmp_path / "objects").to_pylist()
    assert {row["id"]: row["labels"][0] for row in rows} == {"coffee.jpg": "cup", "person.png": "person"}
    for row in rows:
        size = opened(images[row["id"]]).size[::-1]
        (right,) = processor.post_process_object_detection(outputs[row["id"]], 0.9, [size])
        order = right["scores"].argsort(descending=True)
        assert row["classes"] == right["labels"][order].tolist()
        np.testing.assert_allclose(row["scores"], right["scores"][order], rtol=0, atol=LIMIT)
        np.testing.assert_allclose(row["boxes"], right["boxes"][order], rtol=0, atol=1)


def test_minilm_gives_the_embeddings_of_sentence_transformers_at_every_length(export_here, backend, command, tmp_path):
    name, source = repository("sentence-transformers/all-MiniLM-L6-v2")
    peer = library("sentence_transformers").SentenceTransformer(source, device="cpu")
    words = np.random.default_rng(0).choice(
        ["the", "cat", "sleeps", "on", "a", "warm", "sofa", "while", "rain", "falls"], 600
    )
    texts = [" ".join(words[count : 2 * count]) for count in (*range(1, 257), 300)] + [' Café, "東京"\nTokyo! ']
    lengths = {len(ids) for ids in peer.tokenizer(texts)["input_ids"]}
    assert lengths > set(range(3, peer.max_seq_length + 2)), "each length that fits, and some that are truncated"
    with (tmp_path / "reviews.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("url", "text"), *((f"{n:03}", text) for n, text in enumerate(texts))])
    assert command(name, "reviews.csv", "vectors/", "--input-column", "text", "--keep-columns", "url").exit_code == 0
    table = pq.read_table(tmp_path / "vectors").sort_by("url")
    assert table.column_names == ["id", "url", "embedding"]
    assert table["embedding"].type == pa.list_(pa.float32(), 384)
    np.testing.assert_allclose(table["embedding"].to_pylist(), peer.encode(texts), rtol=0, atol=1e-5)
