import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

pytestmark = pytest.mark.slow


def test_demo_where_its_directory_cannot_be_made(hastings, monkeypatch, tmp_path):
    # A file in the way stops even a user whom permissions do not.
    Path("hastings-demo").write_text("mine")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    run = hastings("demo")

    assert (run.status, run.err) == (0, "")
    verdicts = " ".join(re.findall(r"^verdict (.*)", run.out, re.MULTILINE)).split()
    assert verdicts == ["inconclusive"] + ["pass"] * 7
    estimates = re.findall(r"^(\S+) +(\S+) +(\S+) +(\S+) +(yes|no)$", run.out, re.MULTILINE)
    assert [name for name, *_, reliable in estimates if reliable == "no"] == ["harmonic"]
    assert len(estimates) >= 4
    for _, estimate, exact, error, reliable in estimates:
        assert (abs(float(estimate) - float(exact)) < 4 * float(error)) == (reliable == "yes")

    directory = Path(re.search(r"Saved 11 figures in (.*)", run.out)[1])
    assert directory.parent == tmp_path / "temporary"
    assert [plt.imread(path)[..., :3].min() for path in directory.iterdir()] == [0] * 11
    assert Path("hastings-demo").read_text() == "mine"


def test_a_directory_that_was_asked_for_is_never_swapped(hastings):
    Path("taken").touch()
    run = hastings("demo", "--output", "taken")
    assert (run.status, run.out) == (2, "")
    assert "taken" in run.err
