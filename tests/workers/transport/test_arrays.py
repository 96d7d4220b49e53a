import numpy as np
import pytest

from clserve import ops
from clserve.ops.batches import row_count
from clserve.workers.transport import arrays

WEIGHT = np.ones((2, 3, 1, 1), np.float32)
IMAGES = np.ones((2, 3, 4, 4), np.float32)


def test_dicts_are_joined_by_name_and_split_into_copies():
    parts = [{"a": np.full((rows, 2), rows), "b": np.full(rows, rows / 2)} for rows in (1, 3, 2)]
    parts[1] = dict(reversed(parts[1].items()))
    joined = arrays.join(parts)
    assert row_count(joined) == 6
    results = arrays.split(joined, [1, 3, 2])
    np.testing.assert_equal(results, parts)
    assert all(array.flags.owndata and array.flags.writeable for result in results for array in result.values())


@pytest.mark.parametrize(
    ("op", "batch"),
    [
        (ops.ConvBN(weight=WEIGHT, batch_stats=True), IMAGES),
        (ops.ConvBN(weight=WEIGHT, mean=np.zeros(2), var=np.ones(2), training_outputs=True), IMAGES),
        (ops.Pad(pads=((1, -1), (0, 0), (0, 0), (0, 0))), IMAGES),
        (ops.Pad(pads=((1, -1), (0, 0))), IMAGES[:, :, 0, 0]),
        (ops.Conv(weight=WEIGHT), IMAGES[:0]),
    ],
    ids=["batch statistics", "training outputs", "shifted rows", "shifted rows of a matrix", "no rows"],
)
def test_what_may_not_be_merged_has_no_row_signature(op, batch):
    assert arrays.inspect_batch(op, batch, "NCHW").row_signature is None


def test_the_row_signature_is_all_but_the_number_of_rows():
    batches = (IMAGES, IMAGES[:1], IMAGES[..., :2], IMAGES.astype(np.float16))
    infos = [arrays.inspect_batch(ops.Conv(weight=WEIGHT), batch, "NCHW") for batch in batches]
    assert [info.row_signature == infos[0].row_signature for info in infos] == [True, True, False, False]
    assert (infos[0].batch_bytes, infos[0].result_bytes) == (384, 256)
