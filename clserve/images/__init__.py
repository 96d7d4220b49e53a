"""Decodes images to upright 8-bit pixels. This module has the scaling that the decoders share."""

import numpy as np

from clserve.errors import InputError


def to_eight_bits(samples: np.ndarray, white: int) -> np.ndarray:
    """Maps 0 to black and `white` to 255. Other values are refused, since clipping would hide a wrong scale."""
    low, high = samples.min(), samples.max()
    if np.isnan(low):
        raise InputError("some of its values are NaN. Use .npy")
    if low < 0 or high > white:
        raise InputError(f"its values run from {low:g} to {high:g}, outside 0 to {white}. Use .npy")
    scaled: np.ndarray = np.rint(samples * np.float32(255 / white)).astype(np.uint8)
    if white > 65535 and high > 0 and not scaled.any():  # counts or labels, in a type wider than they need
        raise InputError(f"its values reach only {high:g} where white is {white}, so it would be black. Use .npy")
    return scaled
