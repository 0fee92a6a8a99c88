"""``hastings fit``, ``compare`` and ``report``, against quadrature where there is a number."""

import errno
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special

import custom_steps as cs
import ppl_models

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=60).round(2)
Y = ppl_models.simulate_logistic(np.c_[np.ones(60), X], [-0.4, 1.0], random_seed=1)
COLUMNS = {"y ~ 1": np.ones((60, 1)), "y ~ x": np.c_[np.ones(60), X]}


@pytest.fixture(autouse=True)
def table(tmp_path):
    pd.DataFrame({"y": Y, "x": X, "other": 1 - Y}).to_csv(tmp_path / "t.csv", index=False)


@pytest.mark.filterwarnings("default:t.csv is not UTF-8")
def test_fit_matches_quadrature_and_writes_its_files(hastings):
    rows = [f"{['NO', 'Yes'][y]};{x}".replace(".", ",") for x, y in zip(X, Y, strict=True)]
    Path("t.csv").write_text("\n".join(["Enquête", "", "y;x", *rows, "yes;"]), encoding="cp1252")
    priors = ["--prior-sd", "x=0.5", "--prior-sd", 2, "--prior-mean", "x=1"]
    files = ["--save", "t.nc", "--report", "page.html"]
    run = hastings("fit", "t.csv", "y ~ x", *priors, *files, "--json", "--seed", 1)
    result, truth = run.json, ppl_models.logistic_quadrature(COLUMNS["y ~ x"], Y, [0, 1], [2, 0.5])

    assert (run.status, result["convergence"]["verdict"]) == (0, "pass")
    assert re.fullmatch("Note: t.csv is not UTF-8, and was read as .*\n", run.err)
    assert result["rows"] == {"used": 60, "dropped": 1, "missing": {"x": 1}}
    assert result["outcome"] == {"name": "y", "counts_as_1": "Yes"}
    assert result["priors"] == {"Intercept": {"mean": 0, "sd": 2}, "x": {"mean": 1, "sd": 0.5}}
    for found, exact in zip(result["coefficients"].values(), truth.marginals, strict=True):
        error = exact.std() / np.sqrt(result["convergence"]["ess_bulk"])
        assert [found["mean"], found["sd"]] == pytest.approx(
            [exact.mean(), exact.std()], abs=4 * error
        )
        # A normal's 2.5% quantile has 2.7 times the error of its mean.
        odds = [found[f"odds_ratio{end}"] for end in ("_lower", "", "_upper")]
        assert np.log(odds) == pytest.approx(exact.ppf([0.025, 0.5, 0.975]), abs=4 * 2.7 * error)
    evidence = result["log_evidence"]
    assert evidence["estimate"] == pytest.approx(truth.log_evidence, abs=4 * evidence["mcse"])

    saved = cs.load("t.nc")["posterior"]["beta"].sel(coefficient="x")
    assert saved.mean() == pytest.approx(result["coefficients"]["x"]["mean"])
    assert "60 used, 1 dropped" in Path("page.html").read_text(encoding="utf-8")
    assert hastings("report", "t.nc").status == 0
    assert "beta[x]" in Path("t.html").read_text(encoding="utf-8")


def test_hypotheses_match_quadrature(hastings):
    options = ["--hypothesis", "x > 1", "--hypothesis", "x == 0", "--prior-sd", 1]
    results = hastings("fit", "t.csv", "y ~ x", *options, "--json", "--seed", 1).json["hypotheses"]
    null, full = (ppl_models.logistic_quadrature(X, Y, 0, 1) for X in COLUMNS.values())
    expected = {
        "x > 1": special.logit(full.marginals[1].sf(1)) - special.logit(special.ndtr(-1)),
        "x == 0": null.log_evidence - full.log_evidence,
    }
    for text, exact in expected.items():
        result = results[text]
        assert result["reliable"]
        assert result["log_bayes_factor"] == pytest.approx(exact, abs=4 * result["mcse"])


def test_a_full_disk_is_said_and_the_other_files_are_written(hastings, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail)
    files = ["--save", "t.nc", "--predict", "t.csv", "--predictions", "p.csv"]
    run = hastings("fit", "t.csv", "y ~ x", *files, "--seed", 1)
    assert run.status == 2
    assert "Draws not written to t.nc: No space left on device" in run.err
    assert "odds ratio" in run.out
    assert sorted(path.name for path in Path().iterdir()) == ["p.csv", "t.csv"]


def test_fit_prints_warnings_and_names_as_text(hastings):
    labels = np.resize(["A", "[red]b[/]", "c\x1b[31m"], 60)
    pd.DataFrame({"y": X > 0, "x": X, "twice": 2 * X, "g": labels}).to_csv("t.csv", index=False)
    run = hastings(
        "fit", "t.csv", "y ~ x + twice + g", "--encoding", "ascii", "--draws", 10, "--seed", 1
    )
    assert run.status == 3
    for text in ["y = True counts as 1", "odds ratio", "Collinear", "Separated", "UNRELIABLE"]:
        assert text in run.out
    assert "g[T.[red]b[/]]" in run.out
    assert r"g[T.c\x1b[31m]" in run.out


@pytest.mark.parametrize("values", [["0", "1", "2"], ["0", "1", "maybe"], ["No", "YES", "1x"]])
def test_a_third_outcome_value_is_named(hastings, values):
    Path("t.csv").write_text("\n".join(["y", *values]))
    run = hastings("fit", "t.csv", "y ~ 1")
    assert run.status == 2
    assert re.search(f"outcome y .*'{values[2]}.* in row 4", run.err)


def test_compare_matches_quadrature_at_each_prior_width(hastings):
    run = hastings("compare", "t.csv", *COLUMNS, "--prior-sd", 1, "--json", "--seed", 1)
    assert run.status == 0
    models = [run.json["models"][formula] for formula in COLUMNS]
    for key, sd in [("priors_halved", 0.5), (None, 1), ("priors_doubled", 2)]:
        found = [model.get(key, model) for model in models]
        exact = [ppl_models.logistic_quadrature(X, Y, 0, sd).log_evidence for X in COLUMNS.values()]
        error = np.hypot(*(model["log_evidence"]["mcse"] for model in found))
        factor = found[1]["log_bayes_factor"] - found[0]["log_bayes_factor"]
        assert factor == pytest.approx(exact[1] - exact[0], abs=4 * error)
        assert found[1]["probability"] == pytest.approx(special.expit(factor))
    assert models[0]["loo"]["difference"] < 0 == models[1]["loo"]["difference"]


def test_compare_uses_the_rows_that_every_formula_has(hastings, monkeypatch):
    monkeypatch.setattr("validation.cross_validation.MAX_ROWS", 59)
    with open("t.csv", "a") as file:
        file.write("1,,0\n")
    run = hastings("compare", "t.csv", *COLUMNS, "--draws", 30, "--seed", 1)
    assert run.status == 3
    for text in ["60 used, 1 dropped", "halved", "LOO is left out", "y ~ x, priors doubled"]:
        assert text in run.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "absent.csv", "y ~ x"], "absent.csv"),
        (["fit", "t.csv", "y ~ xx"], "Did you mean 'x'"),
        (["fit", "t.csv", "x ~ y"], "in row 2"),
        (["fit", "t.csv", "y ~ log(x)"], "must be finite"),
        (["fit", "t.csv", "y ~ C(x):C(x + 1)"], "limit"),
        (["fit", "t.csv", "y ~ x", "--prior-sd", "z=1"], "names 'z'"),
        (["fit", "t.csv", "y ~ x", "--prior-sd", "wide"], "NAME=NUMBER"),
        (["fit", "t.csv", "y ~ x", "--prior-scale", 0], "positive"),
        (["fit", "t.csv", "y ~ x", "--report", "./t.csv"], "overwrite the input"),
        (["fit", "t.csv", "y ~ x", "--save", "soft"], "overwrite the input"),
        (["fit", "t.csv", "y ~ x", "--save", "hard"], "overwrite the input"),
        (["fit", "t.csv", "y ~ x", "--save", "a", "--report", "a"], "overwrite the report"),
        (["fit", "t.csv", "y ~ x", "--report", "absent/a.html"], "Cannot write"),
        (["fit", "t.csv", "y ~ x", "--report", "."], "not a file"),
        (["fit", "t.csv", "y ~ x", "--predict", "t.csv"], "--predictions OUT.csv"),
        (["fit", "t.csv", "y ~ x", "--predict", "t.csv", "--predictions", "soft"], "overwrite"),
        (["fit", "t.csv", "y ~ x", "--prior-group-sd", 1], "needs a group term"),
        (["fit", "t.csv", "y ~ x", "--weights", "x"], "must be counts"),
        (["fit", "t.csv", "y ~ x", "--encoding", "klingon"], "--encoding"),
        (["fit", "t.csv", "y ~ x", "--hypothesis", "xx > 0"], "Cannot parse the hypothesis"),
        (["fit", "t.csv", "y ~ x", "--against", "x > 0"], "--hypothesis"),
        (["fit", "t.csv", "x ~ y"], "--family gaussian"),
        (["compare", "t.csv", "y ~ x", "y ~ 1", "--save", "soft"], "overwrite the input"),
        (["compare", "t.csv", "y ~ x"], "two or more"),
        (["compare", "t.csv", "y ~ x", "other ~ x"], "same outcome"),
        (["report", "t.csv"], "as a saved ArviZ result"),
        (["report", "t.csv", "-o", "t.csv"], "overwrite the input"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(hastings, arguments, message):
    Path("soft").symlink_to("t.csv")
    Path("hard").hardlink_to("t.csv")
    before = Path("t.csv").read_bytes()
    run = hastings(*arguments)
    assert (run.status, run.out) == (2, "")
    assert message in run.err
    assert Path("t.csv").read_bytes() == before
