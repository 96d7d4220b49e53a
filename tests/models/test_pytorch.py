"""`clserve.load` of a module and of an exported program."""

import numpy as np
import pytest

import clserve
from clserve import InputError, UnsupportedModel
from tests.support.guarded import session
from tests.support.needs import library

pytestmark = pytest.mark.full


@pytest.fixture
def torch():
    library("torch").manual_seed(0)
    return library("torch")


@pytest.fixture
def network(torch):
    nn = torch.nn
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(4 * 6 * 6, 5))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected.detach(), rtol=0, atol=1e-5)


def test_a_module_gets_a_free_batch_axis_and_is_left_as_it_was(torch, network):
    model = clserve.load(network, example=np.zeros((1, 3, 8, 8)))
    assert all(layer.training for layer in network.modules())
    assert network[1].num_batches_tracked == 0
    assert (model.inputs["input"].shape, model.outputs["output"].shape) == (("batch", 3, 8, 8), ("batch", 5))
    for rows in (1, 7):
        x = torch.randn(rows, 3, 8, 8)
        assert_close(session().run(model, x.numpy()), network.eval()(x))


@pytest.mark.parametrize("by_name", [False, True])
def test_several_inputs_and_outputs_keep_their_names(torch, by_name):
    class Pair(torch.nn.Module):
        def forward(self, a, b, factor=1):
            return {"sum": a + b * factor, "largest": a.amax(1)}

    a, b = torch.randn(2, 5, 3)
    example = {"b": b[:1], "a": a[:1], "factor": 3} if by_name else (a[:1], b[:1], 3)
    found = session().run(clserve.load(Pair(), example=example), {"a": a.numpy(), "b": b.numpy()})
    assert list(found) == ["sum", "largest"]
    assert_close(found["sum"], a + 3 * b)
    assert_close(found["largest"], a.amax(1))


def test_an_exported_program(torch, network):
    x = torch.randn(3, 3, 8, 8)
    program = torch.onnx.export(network.eval(), (x[:2],), dynamic_shapes=({0: "rows"},), verbose=False)
    assert_close(session().run(clserve.load(program), x.numpy()), network(x))


def test_a_branch_on_the_data_is_refused_and_not_frozen(torch):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(UnsupportedModel, match=r"Branching cannot be exported.*depend on the data"):
        clserve.load(Branching(), example=torch.ones(1, 3))


def test_a_wrong_example_is_explained(torch, network):
    for example, message in [
        (None, "needs `example`"),
        (3, "must be a batch"),
        (torch.ones(1, 2), "fails on `example`"),
    ]:
        with pytest.raises(InputError, match=message):
            clserve.load(network, example=example)
    with pytest.raises(InputError, match=r"`example` is for a torch\.nn\.Module"):
        clserve.load("model.onnx", example=torch.ones(1))
