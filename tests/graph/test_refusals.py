"""What the error says when a model cannot run."""

import pytest

import clserve
from clserve import UnsupportedModel
from tests.support.text import parse


def refusal(body):
    """The lines after the first."""
    with pytest.raises(UnsupportedModel) as caught:
        clserve.load(parse(f"(float[N,4,4] x) => (float[] y) {{{body}}}", w=(1, 16, 4), one=[1]))
    return str(caught.value).splitlines()[1:]


def test_an_operator_is_listed_once_with_its_count():
    chain = " ".join(f"d{n + 1} = Det(d{n})" for n in range(40))
    (line,) = refusal(f"d0 = Relu(x) {chain} y = Relu(d40)")
    assert line.startswith("- the operator Det is not supported: Det 'd1', Det 'd2' and others (40 nodes). Rewrite")


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("y = NonMaxSuppression(x, x)", "ends in boxes and scores or in a TopK"),
        ("y = NonZero(x)", "Use torch.where or torch.topk"),
        ("y = LSTM<hidden_size=4>(x, w, w)", "torch.nn.LSTMCell in a Python loop"),
        ("y = GRU<hidden_size=4>(x, w, w)", "torch.nn.GRUCell in a Python loop"),
        ("y = RandomUniformLike(x)", "model.eval()"),
        (
            'y = Loop<body=b (int64 i, bool c, float[] v) => (bool c, float[] r) {r = Relu(v)}>(one, "", x)',
            "a Python loop of fixed length",
        ),
        ("i = ArgMax<keepdims=0>(x) s = Reshape(i, one) y = Reshape(x, s)", "follows from the inputs' shapes alone"),
        ("i = ArgMax<keepdims=0>(x) k = Reshape(i, one) y, j = TopK(x, k)", "follows from the inputs' shapes alone"),
    ],
)
def test_it_says_what_to_export_instead(body, advice):
    (line,) = refusal(body)
    assert advice in line
