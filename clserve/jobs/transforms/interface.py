"""What a transform is. A user's hooks and the built-in transforms have the same two signatures."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# `F(row)` gives one input for the model, in a read task. `row` is a dict of its own, with `id` and the record's fields.
# One that decodes an image sets `row["width"]` and `row["height"]`, which then reach the postprocessor.
Preprocessor = Callable[[dict[str, Any]], Any]

# `F(outputs, row)` gives one row's columns, in a write task. `outputs` has that row's arrays, without the batch axis,
# in the model's layout, with float16 widened. `row` has `id`, the kept columns, and an image's `width` and `height`.
# If `F` has the attribute `schema`, a `pyarrow.Schema`, its values are cast to that. Otherwise they give the types.
Postprocessor = Callable[[dict[str, np.ndarray], dict[str, Any]], Mapping[str, Any]]
