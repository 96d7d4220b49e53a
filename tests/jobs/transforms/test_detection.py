"""`--detect`, with models whose outputs are constants, so that each box is known."""

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from clserve import Error, InputError
from clserve.jobs.transforms.detection import non_maximum_suppression
from tests.jobs.samples import encoded, failures, pixels, results, saved, write
from tests.support.text import parse

LABELS = ["cat", "dog"]
# Centre, size and each class's score, in a square of 64.
ANCHORS = [
    [32, 32, 32, 16, 0.8, 0.1],
    [33, 32, 32, 16, 0.7, 0.1],  # the first suppresses it
    [32, 32, 32, 16, 0.6, 0.9],  # the same box, of another class
    [60, 20, 16, 16, 0.55, 0.0],  # reaches past the image
    [10, 30, 4, 4, 0.5, 0.2],  # does not pass the threshold
]
PROBABILITIES = [[0.6, 0.1, 0.3], [0.05, 0.9, 0.05], [0.1, 0.2, 0.7]]
RELATIVE_BOXES = [[0.5, 0.5, 0.5, 0.25], [0.25, 0.75, 0.5, 0.5], [0.5, 0.5, 1, 1]]


def constant_model(path, **outputs):
    """Each row of each output is the given array."""
    declared = ", ".join(f"float[N, {len(y)}, {len(y[0])}] {name}" for name, y in outputs.items())
    body = "mean = ReduceMean(x, axes) flat = Reshape(mean, shape) zero = Sub(flat, flat) "
    body += " ".join(f"{name} = Add(zero, {name}_row)" for name in outputs)
    rows = {f"{name}_row": np.float32(y) for name, y in outputs.items()}
    graph = f"(float[N, 3, H, W] x) => ({declared}) {{ {body} }}"
    return saved(parse(graph, axes=[1, 2, 3], shape=[-1, 1, 1], **rows), path)


@pytest.fixture
def yolo(tmp_path):
    return constant_model(tmp_path / "yolo.onnx", output0=np.transpose(ANCHORS))


@pytest.fixture
def detr(tmp_path):
    return constant_model(tmp_path / "detr.onnx", pred_boxes=RELATIVE_BOXES, logits=np.log(PROBABILITIES))


@pytest.fixture
def wide(tmp_path):
    """Both are 128 wide and 64 high when upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return write(tmp_path / "in", {"a.png": pixels(0, 64, 128), "turned.png": encoded(pixels(1, 128, 64), exif=exif)})


def assert_each_row(out, **expected):
    for name, right in expected.items():
        found = results(out, name)
        assert len(found) == 2
        for row in found.values():
            if name == "labels":
                assert row == right
            else:
                np.testing.assert_allclose(row, right, atol=1e-4)


def test_yolo_undoes_the_letterbox_and_suppresses_within_a_class(run, yolo, wide, out):
    run(yolo, wide, detect="yolo", letterbox=64, labels=LABELS)
    boxes = [[32, 16, 96, 48], [32, 16, 96, 48], [104, 0, 128, 24]]
    assert_each_row(out, boxes=boxes, scores=[0.9, 0.8, 0.55], classes=[1, 0, 0], labels=["dog", "cat", "cat"])


def test_iou_and_threshold(run, yolo, wide, out):
    run(yolo, wide, detect="yolo", resize="64x64", iou=0.95, threshold=0.6)
    assert pq.read_table(out).column_names == ["id", "boxes", "scores", "classes"]
    assert_each_row(out, boxes=[[32, 24, 96, 40], [32, 24, 96, 40], [34, 24, 98, 40]], scores=[0.9, 0.8, 0.7])
    with pytest.raises(InputError, match=r"threshold was 0\.6, and is 0\.7"):
        run(yolo, wide, detect="yolo", resize="64x64", iou=0.95, threshold=0.7)


@pytest.mark.parametrize(
    ("geometry", "boxes"),
    [
        ({}, [[0, 32, 64, 64], [32, 24, 96, 40]]),
        ({"resize": 20, "max_side": 30}, [[0, 32, 64, 64], [32, 24, 96, 40]]),
        ({"resize": 32, "crop": 16}, [[48, 32, 64, 48], [56, 28, 72, 36]]),
        ({"letterbox": 32}, [[0, 32, 64, 96], [32, 16, 96, 48]]),
    ],
)
def test_detr_boxes_are_in_the_upright_original(run, detr, wide, out, geometry, boxes):
    run(detr, wide, detect="detr", labels=LABELS, **geometry)
    assert_each_row(out, boxes=boxes, scores=[0.9, 0.6], classes=[1, 0], labels=["dog", "cat"])


def test_no_object_is_never_a_class(run, detr, wide, out):
    run(detr, wide, detect="detr", threshold=0)
    assert_each_row(out, scores=[0.9, 0.6, 0.2], classes=[1, 0, 1])


@pytest.mark.parametrize("kind", ["detr", "yolo"])
def test_no_detections_are_empty_lists_of_the_usual_types(run, wide, out, request, kind):
    run(request.getfixturevalue(kind), wide, detect=kind, threshold=0.99, labels=LABELS, keep_columns="width")
    table = pq.read_table(out).drop_columns("id")
    assert table.to_pylist() == [{"width": 128, "boxes": [], "scores": [], "classes": [], "labels": []}] * 2
    assert table.schema.field("labels").type == pa.list_(pa.string())
    assert table.schema.field("boxes").type == pa.list_(pa.list_(pa.float32(), 4))


def test_the_job_supplies_a_pixel_mask_of_ones(run, tmp_path, wide, out):
    graph = """(float[N, 3, H, W] pixel_values, int64[N, H, W] pixel_mask) => (float[N] y)
    { mask = Cast <to = 1> (pixel_mask) y = ReduceSum <keepdims = 0> (mask, axes) }"""
    run(saved(parse(graph, axes=[1, 2]), tmp_path / "m.onnx"), wide, mean=0.5)
    assert_each_row(out, y=64 * 128)


def test_a_hook_gets_the_detections(run, detr, wide, out):
    def summarise(outputs, row):
        return {"labels": outputs["labels"][:1], "right": outputs["boxes"][:, 2].max() / row["width"]}

    run(detr, wide, detect="detr", labels=LABELS, postprocess=summarise)
    assert_each_row(out, labels=["dog"], right=0.75)


def test_detr_takes_a_hooks_array_to_show_the_whole_image(run, detr, wide, out):
    run(detr, write(wide, {"own.png": b"another format"}), detect="detr", preprocess=lambda row: np.ones((3, 8, 8)))
    assert_each_row(out, boxes=[[0, 32, 64, 64], [32, 24, 96, 40]])
    assert "not an image" in failures(out)["own.png"]


def test_nan_fails_its_row_and_is_not_read_as_no_objects(run, tmp_path, out):
    graph = """(float[N, 3, 5, 6] x) => (float[N, 5, 6] y)
    { mean = ReduceMean <keepdims = 0> (x, axes) y = Div(mean, mean) }"""
    files = {"black.png": np.zeros((5, 6, 3), np.uint8), "grey.png": np.full((5, 6, 3), 9, np.uint8)}
    run(saved(parse(graph, axes=[1]), tmp_path / "m.onnx"), write(tmp_path / "in", files), detect="yolo")
    assert results(out, "scores") == {"grey.png": [1]}
    assert "NaN" in failures(out)["black.png"]


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        ("yolo", {"detect": "detr"}, "needs two outputs"),
        ("detr", {"detect": "yolo"}, r"needs one output of \(4 \+ classes\) x anchors"),
        ("yolo", {"detect": "yolo", "labels": ["cat"]}, r"4 \+ 1 label\)"),
        ("detr", {"detect": "detr", "labels": [*LABELS, "bird"]}, "sigmoid"),
        ("detr", {"threshold": 0.9}, "--threshold is for --detect"),
        ("detr", {"detect": "detr", "iou": 0.5}, "--iou is for --detect yolo"),
        ("detr", {"detect": "detr", "softmax": True}, "detect and softmax do not go together"),
        ("yolo", {"detect": "yolo", "preprocess": lambda row: np.ones((3, 8, 8))}, "--detect needs images"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(run, wide, out, request, model, fields, message):
    with pytest.raises(ValueError, match=message):
        run(request.getfixturevalue(model), wide, **fields)
    assert not out.exists()


def test_a_head_with_a_row_for_each_box_is_refused(run, tmp_path, wide):
    with pytest.raises(InputError, match="--postprocess"):
        run(constant_model(tmp_path / "v10.onnx", y=np.ones((300, 6))), wide, detect="yolo")


def test_keypoints_are_not_read_as_scores(run, tmp_path, wide):
    pose = constant_model(tmp_path / "pose.onnx", y=np.transpose([[32, 32, 8, 8, 0.9, 30, 31, 0.8]] * 9))
    with pytest.raises(Error, match="a class's score is 31"):
        run(pose, wide, detect="yolo")


def test_a_detr_that_seems_to_score_with_a_sigmoid_needs_labels(run, tmp_path, wide):
    proto = onnx.load(constant_model(tmp_path / "m.onnx", logits=PROBABILITIES, boxes=RELATIVE_BOXES))
    proto.graph.node[-2].output[0] = "probabilities"
    proto.graph.node.append(onnx.helper.make_node("Log", ["probabilities"], ["logits"]))
    with pytest.raises(InputError, match="seems to have none"):
        run(saved(proto, tmp_path / "m.onnx"), wide, detect="detr")
    assert run(tmp_path / "m.onnx", wide, detect="detr", labels=LABELS).done == 2


def test_a_job_resumes_into_one_table(run, yolo, wide, out):
    for limit in (1, None):
        assert run(yolo, wide, detect="yolo", letterbox=64, labels=LABELS, limit=limit).done == 1
    assert_each_row(out, labels=["dog", "cat", "cat"])


@pytest.mark.full
@pytest.mark.parametrize("iou", [0, 0.3, 0.7, 1])
def test_suppression_equals_torchvision(iou):
    import torch
    from torchvision.ops import batched_nms

    random = np.random.default_rng(0)
    corners, classes = random.integers(0, 40, (2000, 2)), random.integers(0, 3, 2000)
    boxes = np.hstack([corners, corners + random.integers(0, 30, (2000, 2))]).astype(np.float32)
    expected = batched_nms(torch.tensor(boxes), torch.linspace(1, 0, 2000), torch.tensor(classes), iou)
    assert np.flatnonzero(non_maximum_suppression(boxes, classes, iou)).tolist() == expected.tolist()
