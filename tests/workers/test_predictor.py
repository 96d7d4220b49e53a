import os
import pickle
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import clserve
from clserve import DeviceError, InputError, Predictor, ops
from clserve.runtime.devices import Device
from clserve.workers import predictor
from clserve.workers.actors import device_claim
from tests.support.jpegs import sound_files
from tests.support.workload import CONV, WEIGHT, assert_right, batch


def objects(values):
    return np.fromiter(values, object)


def test_it_needs_no_ray():
    script = (
        "import sys; sys.modules['ray'] = None; import clserve, numpy;"
        "print(clserve.Predictor(clserve.ops.Pad(pads=1))({'x': numpy.ones((2, 1, 1, 1))})['output'].shape)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "(2, 1, 3, 3)\n", done.stderr


def test_the_column_of_arrays_is_replaced_and_the_others_are_kept():
    given = {"id": np.arange(2), "path": objects("ab"), "image": batch(0)}
    result = Predictor(CONV)(given)
    assert list(result) == ["id", "path", "output"]
    assert result["path"] is given["path"]
    assert_right([result["output"]], [given["image"]])


@pytest.mark.parametrize("input_column", ["b", {"x": "b"}])
def test_columns_can_be_named(input_column):
    run = Predictor(CONV, input_column=input_column, output_column="y", keep_input=True)
    result = run({"a": batch(0), "b": batch(1)})
    assert list(result) == ["a", "b", "y"]
    assert_right([result["y"]], [batch(1)])


def test_a_path_is_loaded_and_the_layout_holds_in_and_out(tmp_path):
    clserve.save(CONV, tmp_path / "conv.yaml")
    result = Predictor(tmp_path / "conv.yaml", layout="NHWC")({"image": batch(0).transpose(0, 2, 3, 1)})
    assert_right([result["output"].transpose(0, 3, 1, 2)], [batch(0)])


@pytest.mark.parametrize("rows", [3, 16], ids=["few rows", "as many rows as channels"])
def test_a_dict_gives_columns_and_each_row_its_batchs_statistics(rows):
    op = ops.ConvBN(weight=WEIGHT, padding=1, batch_stats=True, training_outputs=True)
    result, expected = Predictor(op)({"image": batch(0, rows)}), op.reference(batch(0, rows))
    assert result.keys() == expected.keys()
    assert result["mean"].shape == result["inv_std"].shape == (rows, 16)
    for name, column in result.items():
        np.testing.assert_allclose(column, np.broadcast_to(expected[name], column.shape), atol=1e-4)


def test_ragged_rows_run_once_for_each_shape_and_keep_their_order():
    images = [batch(seed, 1, size) for seed, size in enumerate([8, 5, 8, 6, 5])]
    with mock.patch.object(clserve.Session, "run", autospec=True, side_effect=clserve.Session.run) as run:
        result = Predictor(CONV)({"id": np.arange(5), "image": objects(image[0] for image in images)})
    assert [len(call.args[2]) for call in run.call_args_list] == [2, 2, 1]
    assert_right([row[None] for row in result["output"]], images)


def test_results_of_one_shape_make_a_plain_array():
    images = [batch(0, 1, size)[0] for size in (8, 5)]
    result = Predictor(ops.GlobalMaxPool())({"image": objects(images)})["output"]
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result, [image.max((1, 2), keepdims=True) for image in images])


def test_nested_lists_are_arrays():
    import pyarrow as pa

    column = pa.array(batch(0).tolist()).to_numpy(zero_copy_only=False)
    assert_right([Predictor(CONV)({"image": column})["output"]], [batch(0)])


def test_no_rows():
    assert Predictor(CONV)({"image": batch(0, rows=0)})["output"].shape == (0, 16, 8, 8)


RAGGED = objects([batch(0)[0], batch(0, size=5)[0]])


@pytest.mark.parametrize(
    ("op", "options", "given", "message"),
    [
        (CONV, {}, {"a": batch(0), "b": batch(0)}, "Set input_column"),
        (CONV, {"input_column": "b"}, {"a": batch(0)}, r"the columns are \['a'\]"),
        (CONV, {}, {"a": batch(0), "output": np.arange(2)}, "overwrite"),
        (CONV, {}, {"a": objects([batch(0)[0], None])}, "row 1 of the column 'a' holds NoneType"),
        (CONV, {}, {"a": objects([[[1], [2, 3]]])}, "unequal lengths"),
        (CONV, {}, batch(0), "batch_format"),
        (CONV, {}, {"a": batch(0).transpose(0, 2, 3, 1)}, 'layout="NHWC"'),
        (CONV, {"input_column": ["a"]}, {}, "input_column must be"),
        (CONV, {"output_column": ""}, {}, "output_column must be"),
        (ops.Conv, {}, {}, "expected an op"),
        (ops.ConvBN(weight=WEIGHT, batch_stats=True), {}, {"a": RAGGED}, "mixes the rows"),
        (ops.Pad(pads=[(1, 0), (0, 0), (0, 0), (0, 0)]), {}, {"a": batch(0)}, "one row for each"),
    ],
)
def test_mistakes_are_explained(op, options, given, message):
    with pytest.raises(InputError, match=message):
        Predictor(op, **options)(given)


def test_passing_an_instance_to_ray_is_explained():
    with pytest.raises(TypeError, match="fn_constructor_args"):
        pickle.dumps(Predictor(CONV))


GPU = Device(0, "Radeon", "gpu", "AMD", "platform", "1", 60, 2**34, "01:00.0")
SECOND_GPU = replace(GPU, index=1, address="02:00.0")
CPU = replace(GPU, index=2, name="Epyc", kind="cpu", address=None)


def open_in_actor(device, *, gpu_ids=(), cpus=1.0, devices=(GPU, SECOND_GPU, CPU)):
    """The device, the number of threads and the environment that a predictor takes in a simulated actor."""
    ray = mock.Mock()
    worker = mock.Mock(mode=ray.WORKER_MODE)
    worker.core_worker.resource_ids.return_value = {"GPU": [(1, 1.0)]}
    ray.get_gpu_ids.return_value = list(gpu_ids)
    ray.get_runtime_context().get_assigned_resources.return_value = {"CPU": cpus} if cpus else {}
    modules = {"ray": ray, "ray._private": ray, "ray._private.worker": mock.Mock(global_worker=worker)}
    session, limit = mock.Mock(), mock.Mock()
    with (
        mock.patch.dict(sys.modules, modules),
        mock.patch.dict(os.environ, clear=True),
        mock.patch.object(predictor, "Session", session),
        mock.patch.multiple(device_claim, limit_cpu_threads=limit, devices=lambda: list(devices)),
    ):
        Predictor(CONV, device=device)
        return session.call_args.args[0], limit.call_args.args[0], dict(os.environ)


@pytest.mark.parametrize(("device", "expected"), [("auto", SECOND_GPU), ("gpu", SECOND_GPU), ("cpu", CPU)])
def test_an_actor_uses_the_gpu_that_ray_gave_it(device, expected):
    chosen, _, environment = open_in_actor(device, gpu_ids=["1"])
    assert (chosen, environment["GPU_DEVICE_ORDINAL"]) == (expected, "1")


def test_an_actor_without_a_gpu_leaves_them_to_others(caplog):
    assert open_in_actor("auto")[0] == CPU
    assert "num_gpus=1" in caplog.text


def test_a_gpu_without_a_driver_is_no_silent_cpu_run():
    with pytest.raises(DeviceError, match="OpenCL driver"):
        open_in_actor("auto", gpu_ids=["0"], devices=[CPU])


@pytest.mark.parametrize(("cpus", "threads"), [(0, 1), (0.5, 1), (4.0, 4)])
def test_an_actor_has_a_thread_for_each_of_its_cpus(cpus, threads):
    assert open_in_actor("cpu", cpus=cpus)[1] == threads


@pytest.mark.parametrize("column", [objects, list])
def test_it_decodes_a_column_of_encoded_images(column):
    op, files = ops.DecodeImage(crop=8), sound_files()
    result = Predictor(op, layout="NHWC")({"bytes": column(files), "path": objects("abcde")})
    assert list(result) == ["path", "output"]
    np.testing.assert_array_equal(result["output"], op.reference(files, "NHWC"))
