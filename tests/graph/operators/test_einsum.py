import numpy as np
import pytest

import clserve
from clserve import InputError, UnsupportedModel
from tests.support.guarded import assert_matches, guarded_session, random_array
from tests.support.text import model_of


def einsum(equation, *shapes, constants=()):
    arrays = {f"x{index}": random_array(index, shape) for index, shape in enumerate(shapes)}
    weights = {name: arrays[name] for name in constants}
    inputs = {name: array for name, array in arrays.items() if name not in weights}
    body = f'y = Einsum<equation="{equation}">({", ".join(arrays)}) => y'
    return clserve.load(model_of(body, inputs, **weights)), inputs, list(arrays.values())


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqc, bchw -> bqhw", [(2, 3, 4), (2, 4, 5, 6)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 6)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("ij,jk->ik", [(2, 0), (0, 4)]),
        ("bA,c", [(2, 3), (4,)]),
        ("iji,k->j", [(3, 2, 3), (4,)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_it_matches_numpy(equation, shapes):
    model, inputs, arrays = einsum(equation, *shapes)
    assert_matches(guarded_session().run(model, inputs), np.einsum(equation, *arrays))


def test_a_constant_operand_is_a_dense_layer_on_either_side():
    model, inputs, arrays = einsum("hdc,blc->blhd", (2, 4, 8), (3, 5, 8), constants=["x0"])
    assert_matches(guarded_session().run(model, inputs), np.einsum("hdc,blc->blhd", *arrays))
    assert model.rows_independent


@pytest.mark.parametrize("equation", ["ij,ij->i", "ij,jk->iz", "ij,jk->ii", "ijk,kl", "i,jk", "ij->i", "ii,jk"])
def test_an_equation_that_does_not_fit_is_an_error(equation):
    model, inputs, _ = einsum(equation, (2, 3), (3, 4))
    with pytest.raises(InputError, match=r"do not fit|no diagonal"):
        guarded_session().run(model, inputs)


def test_a_malformed_equation_is_refused():
    with pytest.raises(UnsupportedModel, match="is not valid"):
        einsum("i..j->1", (2, 3))
