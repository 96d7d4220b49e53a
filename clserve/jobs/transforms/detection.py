"""Postprocessors that turn a detector's outputs into boxes in the original image's pixels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from clserve.errors import InputError
from clserve.images.geometry import Geometry, ResizeAndCrop
from clserve.jobs.transforms.interface import Postprocessor

_HIGHEST_PROBABILITY = 1.01  # with room for a quantised model's rounding


class Detections(NamedTuple):
    boxes: np.ndarray  # x0, y0, x1, y1
    scores: np.ndarray
    classes: np.ndarray

    def select(self, rows: np.ndarray) -> "Detections":
        return Detections(*(column[rows] for column in self))


@dataclass(frozen=True)
class Detector(ABC):
    geometry: Geometry
    threshold: float
    labels: tuple[str, ...] | None

    @property
    def schema(self) -> pa.Schema:
        items = {"boxes": pa.list_(pa.float32(), 4), "scores": pa.float32(), "classes": pa.int32()}
        items |= {} if self.labels is None else {"labels": pa.string()}
        return pa.schema({name: pa.list_(item) for name, item in items.items()})

    def __call__(self, outputs: dict[str, np.ndarray], row: dict[str, Any]) -> dict[str, np.ndarray]:
        boxes, scores, classes = self._detect(outputs, self.geometry.of(row["height"], row["width"]))
        columns = {"boxes": boxes.astype(np.float32), "scores": scores.astype(np.float32)}
        columns["classes"] = classes.astype(np.int32)
        if self.labels is not None:
            columns["labels"] = np.array([self.labels[number] for number in classes], object)
        return columns

    @abstractmethod
    def _detect(self, outputs: dict[str, np.ndarray], steps: ResizeAndCrop) -> Detections:
        """Best first."""

    def _candidates(self, centred: np.ndarray, scores: np.ndarray) -> Detections:
        """The boxes whose best class passes the threshold, best first. `centred` has centres, widths and heights."""
        if np.isnan(scores).any() or np.isnan(centred).any():
            raise InputError("the model gave NaN, which would read as no objects")
        centres, halves = centred[:, :2], centred[:, 2:] / 2
        found = Detections(np.hstack([centres - halves, centres + halves]), scores.max(1), scores.argmax(1))
        found = found.select(found.scores > self.threshold)
        return found.select(np.argsort(-found.scores, kind="stable"))


@dataclass(frozen=True)
class Detr(Detector):
    """Each query has a softmax whose last class is "no object", and a box relative to the model's input."""

    logits: str
    boxes: str

    def _detect(self, outputs: dict[str, np.ndarray], steps: ResizeAndCrop) -> Detections:
        logits = outputs[self.logits]
        powers = np.exp(logits - logits.max(1, keepdims=True))
        found = self._candidates(outputs[self.boxes], (powers / powers.sum(1, keepdims=True))[:, :-1])
        return found._replace(boxes=steps.to_original(found.boxes * np.tile(steps.size[::-1], 2)))


@dataclass(frozen=True)
class Yolo(Detector):
    """Each anchor has a box in the pixels of the model's input, and a probability for each class."""

    iou: float

    def _detect(self, outputs: dict[str, np.ndarray], steps: ResizeAndCrop) -> Detections:
        (head,) = outputs.values()
        if (highest := head[4:].max()) > _HIGHEST_PROBABILITY:  # as the keypoints of a pose model would be
            raise InputError(
                f"--detect yolo needs probabilities, but a class's score is {highest:g}. Use --postprocess"
            )
        found = self._candidates(head[:4].T, head[4:].T)
        found = found.select(non_maximum_suppression(found.boxes, found.classes, self.iou))
        return found._replace(boxes=steps.to_original(found.boxes).clip(0, np.tile(steps.original[::-1], 2)))


@dataclass(frozen=True)
class DetectorThenHook:
    """The hook's `outputs` are the detector's columns."""

    detector: Detector
    hook: Postprocessor

    @property
    def schema(self) -> pa.Schema | None:
        return getattr(self.hook, "schema", None)

    def __call__(self, outputs: dict[str, np.ndarray], row: dict[str, Any]) -> Mapping[str, Any]:
        return self.hook(self.detector(outputs, row), row)


def non_maximum_suppression(boxes: np.ndarray, classes: np.ndarray, iou: float) -> np.ndarray:
    """A mask of the boxes, given best first, that no kept box of their class overlaps by more than `iou`."""
    areas, kept = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1), np.zeros(len(boxes), bool)
    for number in np.unique(classes):
        rest = np.flatnonzero(classes == number)
        while len(rest):
            best, rest = rest[0], rest[1:]
            kept[best] = True
            sides = np.minimum(boxes[best, 2:], boxes[rest, 2:]) - np.maximum(boxes[best, :2], boxes[rest, :2])
            shared = np.prod(sides.clip(0), axis=1)
            with np.errstate(divide="ignore", invalid="ignore"):  # two empty boxes do not overlap
                overlaps = shared / (areas[best] + areas[rest] - shared)
            rest = rest[~(overlaps > np.float64(iou))]  # not in float32, so that ties go as in torchvision
    return kept
