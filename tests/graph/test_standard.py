"""The ONNX standard's node tests, and the lists in docs/onnx.md."""

import fnmatch
import re
from pathlib import Path

import onnx
import pytest

from clserve import Error
from tests.graph.standard_cases import SUPPORTED, cases, check, operator_of

pytestmark = pytest.mark.full
PAGE = (Path(__file__).parents[2] / "docs/onnx.md").read_text(encoding="utf-8")
LAYERS = re.compile("Pad|Conv|ConvTranspose|BatchNormalization|.*Pool")


def section(title):
    return PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]


def excepted():
    patterns = re.findall(r"`(test_\S+)`", section("The standard's tests"))
    return {pattern: fnmatch.filter(cases(), pattern) for pattern in patterns}


@pytest.mark.parametrize("operator", sorted(filter(onnx.defs.has, SUPPORTED)))
def test_every_case_passes_unless_the_page_says_why_not(operator):
    own = {name: case for name, case in cases().items() if operator_of(case) == operator}
    assert own
    exceptions = {name for names in excepted().values() for name in names}
    for name, case in own.items():
        if name in exceptions:
            with pytest.raises((Error, AssertionError)):
                check(case)
        else:
            check(case)


def test_the_exceptions_are_few():
    assert all(excepted().values())
    exceptions = {name for names in excepted().values() for name in names}
    layers = {name for name, case in cases().items() if LAYERS.fullmatch(operator_of(case))}
    assert len(layers - exceptions) >= max(90, len(layers) - 1)
    assert len(exceptions) <= 0.05 * len(cases())


def test_the_page_lists_the_operators():
    rows = (line.split("|")[2] for line in section("Operators").splitlines() if line.startswith("| "))
    assert sorted(name for row in rows for name in re.findall(r"`([\w.]+)`", row)) == sorted(SUPPORTED)
