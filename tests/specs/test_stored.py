"""What users have stored must open in every later release.

Never edit or regenerate the files under stored/. If a test here fails, fix the reader. A new version of the format
gets a new folder.
"""

from pathlib import Path

import numpy as np
import pytest

import clserve
from clserve import ops
from clserve.specs.reader import read_document
from tests.specs.samples import SCHEMA, ramp, version_1_network

V1 = Path(__file__).parent / "stored" / "v1"


@pytest.mark.parametrize("name", ["saved.json", "saved.yaml"])
def test_saved_specs(name):
    assert clserve.load(V1 / name) == version_1_network()


def test_a_hand_written_spec():
    weight = ramp(2, 1, 1, 2)
    block = ops.ConvBN(weight=weight, gamma=2, mean=[0, 1], var=[0.5, 1], eps=1e-5, padding="same", activation="relu")
    assert clserve.load(V1 / "by_hand.yaml") == ops.Sequential(
        ops.Pad(pads=2, mode="edge"),
        ops.Sequential(block, block, block.model_copy(update={"stride": 2}), name="blocks"),
        ops.Conv(
            weight=np.full((1, 1, 1, 1), -3, np.int8),
            bias=[7],
            quantization=ops.Quantization(input=(0.5, 0), weight=(0.25, 0), output=(1, 0)),
        ),
        ops.MaxPool(kernel_size=2, ceil_mode=True),
    )


@pytest.mark.parametrize("name", ["saved.json", "saved.yaml", "by_hand.yaml"])
def test_the_schema_accepts_them(name):
    SCHEMA.validate(read_document(V1 / name))
