"""Outputs as columns, and as image files."""

import os

import numpy as np

from clserve.jobs.transforms.columns import ColumnEncoder
from clserve.jobs.transforms.image_files import ImageEncoder


def test_top_k_takes_the_first_of_equals_and_hides_no_nan():
    top = ColumnEncoder(("y",), (0, 1, 2, 3), 3, None).encode(
        {"y": np.array([[1, 5, 5, 0], [1, np.nan, 2, 3]], np.float16)}
    )
    assert top["top_classes"].to_pylist() == [[1, 2, 0], [1, 3, 2]]


def test_no_id_leaves_the_images_folder_or_shares_a_file():
    ids = ["../x", "/x", "x", "./x", "%2E/x", "a//x", "a/x", "a\\x", "x\0", "", "..", "é" * 200, "é" * 201]
    paths = [ImageEncoder("png", 0, 1, True).path(each) for each in ids]
    assert len(set(map(os.path.normpath, paths))) == len(ids)
    assert all(os.path.normpath(path) == path and path.startswith("_images/") for path in paths)
    assert max(len(part.encode()) for path in paths for part in path.split("/")) <= 255
