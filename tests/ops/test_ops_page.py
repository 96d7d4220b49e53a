import doctest
from pathlib import Path


def test_the_examples_give_what_the_page_shows():
    failed, tried = doctest.testfile(
        str(Path(__file__).parents[2] / "docs/ops.md"), module_relative=False, encoding="utf-8"
    )
    assert (failed, tried > 10) == (0, True)
