"""The model and the photos of the submitted jobs."""

import numpy as np

from clserve import ops

_random = np.random.default_rng(0)
MODEL = ops.Conv(weight=_random.standard_normal((4, 3, 3, 3), dtype=np.float32), stride=32)
BATCHES = _random.standard_normal((8, 2, 3, 40, 40), dtype=np.float32)
# Their shorter side is the example job's `resize`, so that the expected pixels need no resampling.
PHOTOS = {f"{number}.png": _random.integers(256, size=(256, 256, 3), dtype=np.uint8) for number in range(10)}
