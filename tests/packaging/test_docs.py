"""The manual's links resolve, and its chart agrees with its tables."""

import re
from pathlib import Path

import pytest

from benchmarks.headline import chart

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def prose(page):
    """The page without its code blocks, where a comment looks like a heading."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """The file and the anchor of each link that stays in the repository."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield ((page.parent / path) if path else page).resolve(), anchor


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_relative_link_resolves(page):
    broken = [
        (file, anchor)
        for file, anchor in relative_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in relative_links(README)}
    assert [page for page in PAGES if page.resolve() not in linked] == []


def test_the_chart_shows_the_figures_of_the_performance_page():
    assert chart.svg() == (ROOT / "docs" / "headline.svg").read_text("utf-8")
