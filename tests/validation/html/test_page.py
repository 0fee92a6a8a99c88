import re

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import ppl_models
from tests.custom_steps.support import SEED
from validation import report

NAME = "<script>$\\x^$ 年齢 {{ 7 * 7 }}\x07"


def normal(*shape):
    return np.random.default_rng(SEED - 1).normal(size=shape)


@pytest.fixture
def write(tmp_path):
    return lambda idata, **options: report(idata, tmp_path / "r.html", **options).read_text("utf-8")


def test_page_is_complete_self_contained_and_keeps_names_as_text(write):
    idata = az.from_dict(
        {"posterior": {"b": normal(2, 1000, 1)}, "sample_stats": {"accepted": normal(2, 1000) > 0}},
        coords={"name": [NAME]},
        dims={"b": ["name"]},
    )
    tables = {NAME: pd.DataFrame({NAME: [NAME]}, [NAME])}
    page = write(idata, exact={"b": stats.norm()}, title=NAME, notes=[NAME], tables=tables)
    assert re.findall("<h2>(.*?)</h2>", page) == [
        "Sampling passed its checks",
        "Prior and data were not checked for conflict",
        NAME.replace("<", "&lt;").replace(">", "&gt;"),
        "Summary",
        "Densities",
        "Against the exact answer",
        "Traces",
        "Ranks",
        "Autocorrelation",
        "Acceptance probabilities",
        "Geweke's test",
    ]
    assert "<script" not in page
    assert re.findall('(?:src|href)="(.{11})', page) == ["data:image/"] * 7
    assert not plt.get_fignums()


def test_a_wrong_posterior_fails_the_page_although_it_converged(write):
    page = write({"x": normal(2, 1000)}, exact={"x": stats.norm(1)})
    assert "Convergence: pass" in page
    assert "Sampling failed its checks" in page


def test_among_200_parameters_the_worst_is_drawn(write):
    x = normal(2, 500, 200)
    x[0, :, 150] += 5
    page = write({"x": x})
    assert page.count("<figcaption>x[150]</figcaption>") == 4
    assert page.count('<th scope="row">') == 200
    assert len(page) < 5e6


@pytest.mark.slow
@pytest.mark.parametrize("known", [True, False])
def test_a_long_deterministic_does_not_crowd_out_the_parameters(write, known):
    draws = normal(2, 300, 202)
    idata = az.from_dict({"posterior": {"p": draws[..., 2:], "beta": draws[..., :2]}})
    if known:
        idata["posterior"].attrs["deterministics"] = '["p"]'
    page = write(idata)
    assert re.findall("<figcaption>(.*?)<", page)[:2] == ["beta[0]", "beta[1]"]
    assert re.findall('"row">(.*?)<', page)[:2] == ["beta[0]", "beta[1]"]
    assert ("long functions of the parameters: p" in page) == known == ("p[" not in page)


@pytest.mark.parametrize("x", [normal(1, 2), np.ones((2, 50)), np.full((2, 50), np.nan)])
def test_a_broken_run_still_gets_its_page(write, x):
    assert "Sampling passed" not in write({"x": x}, exact={"x": stats.norm()})


def test_the_evidence_is_estimated_from_the_model(write):
    theta = ppl_models.beta_posterior(2, 10).rvs((2, 2000), random_state=1)
    idata = az.from_dict({"posterior": {"theta": theta}})
    page = write(idata, model=ppl_models.beta_bernoulli(2, 10), random_seed=SEED)
    estimate, error = map(float, re.search(r"Log evidence (\S+) ± (\S+)", page).groups())
    assert estimate == pytest.approx(-np.log(11), abs=5 * error)


def test_an_evidence_that_does_not_exist_is_explained(write):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("x"), observed=0)
    page = write(az.from_dict({"posterior": {"x": normal(2, 500)}}), model=model)
    assert "No evidence can be given" in page


def test_a_failure_leaves_the_earlier_page(write, tmp_path):
    (tmp_path / "r.html").write_text("earlier")
    with pytest.raises(ValueError, match="no draws of"):
        write({"x": normal(2, 100)}, var_names="y")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
