"""Labels photos with a trained ResNet, on a pool. Needs clserve's `demo` extra, not PyTorch."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from demo_parts.photos import Photo, read_folder, sample_photos
from huggingface_hub import hf_hub_download
from resnet import MEAN, STD, resnet
from safetensors.numpy import load_file

import clserve
from clserve import Pool, ops

BATCH_SIZE = 16
MAX_PHOTOS = 1024  # they are all held in memory
TOP_LABELS = 3


def fetch(repository: str, name: str, folder: Path | None) -> Path:
    if folder:
        if not (path := folder / repository / name).is_file():
            sys.exit(f"{path} is missing")
        return path
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # which class depends on the HTTP library that this version of the client uses
        sys.exit(f"Could not download {name} of {repository}: {error}\nWithout a network, use --models FOLDER.")


def load_classifier(name: str, folder: Path | None) -> ops.Op:
    weights = load_file(fetch(f"timm/{name}.a1_in1k", "model.safetensors", folder))
    # A model that you exported is loaded by its path: clserve.load("resnet50.onnx").
    network = clserve.load(resnet(weights))
    return ops.Sequential(ops.Normalize(mean=MEAN, std=STD), network, name=name)  # photos travel as uint8


def load_class_names(folder: Path | None) -> list[str]:
    synonyms = json.loads(fetch("microsoft/resnet-50", "config.json", folder).read_bytes())["id2label"]
    return [synonyms[str(index)].split(",")[0] for index in range(len(synonyms))]


def find_photos(folder: Path | None) -> list[Photo]:
    if folder is None:
        return sample_photos()
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder")
    photos, skipped = read_folder(folder, MAX_PHOTOS)
    if not photos:
        sys.exit(f"{folder} holds no readable photo")
    if skipped:
        print(f"Skipped, as not readable photos: {', '.join(skipped)}", file=sys.stderr)
    if len(photos) == MAX_PHOTOS:
        print(f"Only the first {MAX_PHOTOS:,} photos are labelled.", file=sys.stderr)
    return photos


def top_labels(logits: np.ndarray, class_names: list[str]) -> str:
    scores = np.exp(logits - logits.max())
    best = np.argsort(-logits)[:TOP_LABELS]
    return ", ".join(f"{class_names[index]} {scores[index] / scores.sum():.0%}" for index in best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="your photos (default: samples from scikit-image)")
    parser.add_argument("--model", choices=("resnet18", "resnet50"), default="resnet50")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="holds <repository>/<file>, instead of the hub")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=("fp32", "tf32", "fp16"), default="fp32")
    arguments = parser.parse_args()

    photos = find_photos(arguments.folder)
    classifier, class_names = load_classifier(arguments.model, arguments.models), load_class_names(arguments.models)
    groups = [photos[start : start + BATCH_SIZE] for start in range(0, len(photos), BATCH_SIZE)]
    batches = (np.stack([photo.pixels for photo in group]) for group in groups)
    width = max(len(photo.name) for photo in photos)
    with Pool(device=arguments.device, precision=arguments.precision) as pool:
        for group, logits in zip(groups, pool.imap(classifier, batches, layout="NHWC"), strict=True):
            for photo, row in zip(group, logits, strict=True):
                print(f"{photo.name:{width}}  {top_labels(row, class_names)}")


if __name__ == "__main__":
    try:
        main()
    except clserve.Error as error:
        sys.exit(str(error))
