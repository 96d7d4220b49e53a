"""Runs the commands and programs of docs/recipes.md as they are printed, and the README's command."""

import re
import shlex
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.jobs.samples import encoded, results, saved, write
from tests.jobs.transforms.test_tiles import model
from tests.support.hub import repository
from tests.support.photos import photo

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/recipes.md").read_text(), re.M | re.S))
REVIEWS = "url,text\nkettle,The water boils fast.\nnovel,A gripping story.\nurn,It heats water quickly.\n"


@pytest.fixture
def follow(export_here, backend, command, tmp_path, capsys):
    """Returns what the section's programs print."""

    def located(word):
        return repository(word.removeprefix("hf://"))[0] if word.startswith("hf://") else word

    def follow(title):
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", SECTIONS[title], re.M | re.S):
            if language == "sh":
                done = command(*map(located, shlex.split(code.removeprefix("clserve run "))))
                assert done.exit_code == 0, done.output
            elif file := re.match(r"# (\w+\.py)\n", code):
                Path(file[1]).write_text(code)
            else:
                exec(code, {})
        return capsys.readouterr().out

    write(tmp_path / "photos", {"cat.png": photo("chelsea"), "coffee.png": photo("coffee")})
    return follow


def test_each_recipe_has_a_test_and_the_readme_shows_one_of_them():
    assert [title for title in SECTIONS if f"test_{title.lower().replace(' ', '_')}" not in globals()] == []
    commands = re.findall(r"^clserve run .*", (ROOT / "README.md").read_text(), re.M)
    assert commands
    assert all(f"{command}\n" in "".join(SECTIONS.values()) for command in commands)


def test_embeddings(follow, tmp_path):
    write(tmp_path, {"reviews.csv": REVIEWS.encode(), "shards/.keep": b""})
    with tarfile.open("shards/00000.tar", "w") as shard:
        shard.add("photos/cat.png", "cat.png")
    assert follow("Embeddings") == "['kettle', 'urn']\n"
    ((name, vector),) = results("embeddings", "pooler_output").items()
    assert (name, len(vector), np.linalg.norm(vector)) == ("00000.tar/cat", 384, pytest.approx(1))


def test_classification(follow):
    printed = follow("Classification")
    assert re.search(r"cat.png (tabby|tiger cat|Egyptian cat).* \d+%", printed)
    assert re.search(r"coffee.png espresso \d+%", printed)


def test_detection(follow):
    Path("photos/cat.png").unlink()
    assert re.search(r"coffee.png +cup +\[", follow("Detection"))


def test_segmentation(follow, tmp_path):
    saved(model("unet"), "unet.onnx")
    write(tmp_path, {"scans/wide.png": encoded(np.tile(photo("coffee")[:101], (1, 2, 1)))})
    counts = re.fullmatch(r"wide.png \(101, 1200\) \[(.*)\]\n", follow("Segmentation"))[1].split()
    assert 1 < len(counts) <= 4


def test_your_own_function(follow):
    follow("Your own function")
    scores = results("cats", "cat")
    assert scores["coffee.png"] < 0.01 < 0.5 < scores["cat.png"] <= 1
