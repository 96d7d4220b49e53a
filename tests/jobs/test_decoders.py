"""`--decoder`: the place where JPEGs are decoded changes nothing in a job's output."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from clserve import InputError, JobSpec, ops
from clserve.images.encoded import EncodedImages
from clserve.jobs.preparing import plan_job
from tests.jobs.samples import COPY, failures, shard, write
from tests.support.jpegs import exif_of, mutated, picture, saved, sound_files


@pytest.fixture(params=["in_process", "on_ray"])
def backend(request):
    request.getfixturevalue(request.param)


@pytest.fixture
def files():
    random, image = np.random.default_rng(0), picture(0, 40, 56)
    others = [saved(image, "PNG"), saved(image, progressive=True), saved(image, exif=exif_of(8)), b"", b"\xff\xd8\xff"]
    # Only the device, or a whole decoding, finds that this one ends in a second frame header.
    others.append(saved(image)[:-40] + b"\xff\xc0\x00\x02\xff\xd9")
    contents = [*sound_files(), *others, *(mutated(random, file) for file in sound_files() * 5)]
    return {f"{number:02}.jpg": content for number, content in enumerate(contents)}


def contents_of(folder):
    return pq.read_table(folder).sort_by("id").to_pylist(), failures(folder)


@pytest.mark.parametrize("fields", [{"resize": 20, "crop": 16}, {"letterbox": 12}, {}], ids=str)
def test_a_job_resumed_with_the_other_decoder_equals_an_uninterrupted_one(run, files, fields, tmp_path):
    folder, fields = write(tmp_path / "in", files), fields | {"keep_columns": "width,height", "batch_size": 8}
    run(COPY, folder, output=tmp_path / "whole", decoder="host", **fields)
    for first, second in (("device", "host"), ("host", "device")):
        run(COPY, folder, output=tmp_path / first, decoder=first, limit=18, **fields)
        assert run(COPY, folder, output=tmp_path / first, decoder=second, **fields).done
        assert contents_of(tmp_path / first) == contents_of(tmp_path / "whole")
    assert "cannot be decoded" in failures(tmp_path / "whole")["10.jpg"]


def test_images_in_shards(run, files, tmp_path):
    folder = write(tmp_path / "in", {"0.tar": shard(files)})
    for decoder in ("host", "device"):
        run(COPY, folder, output=tmp_path / decoder, decoder=decoder, resize=(9, 11))
    assert contents_of(tmp_path / "device") == contents_of(tmp_path / "host")


@pytest.mark.parametrize(
    ("decoder", "on_gpu", "is_encoded", "rows"),
    [("auto", True, True, 256), ("auto", False, False, 32), ("host", True, False, 64), ("device", False, True, 32)],
)
def test_what_travels_to_the_workers(decoder, on_gpu, is_encoded, rows, tmp_path, out):
    from clserve.jobs.transforms.batching import ReadRequest

    folder = write(tmp_path / "in", {"a.jpg": sound_files()[0]})
    _, source, plan = plan_job(JobSpec(model=COPY, input=folder, output=out, resize=(224, 224), decoder=decoder))
    reading = plan.reading_for(on_gpu, inputs_per_task=10_000)
    _, (batch,) = reading.reader(ReadRequest(source.read_task(np.array([0])), 1))
    assert (isinstance(batch, EncodedImages), batch.nbytes < 20_000) == (is_encoded, is_encoded)
    assert (reading.batch_size, plan.reading_for(on_gpu, inputs_per_task=3).batch_size) == (rows, 32)


def test_a_model_that_decodes_is_refused(in_process, tmp_path, out):
    with pytest.raises(InputError, match="Leave DecodeImage out"):
        plan_job(
            JobSpec(model=ops.DecodeImage(), input=write(tmp_path / "in", {"a.jpg": sound_files()[0]}), output=out)
        )
