"""``hastings fit --hypothesis``: Bayes factors for statements on a regression's parameters."""

from dataclasses import dataclass
from math import nan
from typing import Any

import pymc as pm
import xarray as xr

import validation
from custom_steps.toolkit import Target
from validation.evidence.hypotheses.parser import parse_hypothesis

from .runs import Sampling, get_fields


@dataclass(frozen=True)
class Hypotheses:
    """The `texts` of the hypotheses, each of which is tested `against` one alternative."""

    texts: list[str]
    against: str | None

    def check_syntax(self, model: pm.Model) -> None:
        """Raise a ValueError for a text that does not parse, so that it shows before sampling."""
        for text in self.texts if self.against is None else [*self.texts, self.against]:
            parse_hypothesis(text, Target.from_model(model))

    def evaluate(
        self, idata: xr.DataTree, model: pm.Model, sampling: Sampling
    ) -> dict[str, validation.BayesFactor]:
        """Return each Bayes factor. One that cannot be computed has NaN, and the reason."""
        factors = {}
        for text in self.texts:
            try:
                factors[text] = validation.evaluate_hypothesis(
                    idata,
                    text,
                    model,
                    self.against,
                    sampling.seed,
                    progressbar=sampling.shows_progress,
                )
            except ValueError as error:
                names = text, self.against or "its alternative"
                factors[text] = validation.BayesFactor(nan, nan, False, str(error), names)
        return factors


def get_hypothesis_fields(factors: dict[str, validation.BayesFactor]) -> dict[str, Any]:
    """Describe the Bayes factors, for JSON."""
    return {
        text: {
            "against": factor.names[1] if factor.names else None,
            "log_bayes_factor": factor.estimate,
            "bayes_factor": factor.factor,
            **get_fields(factor, "mcse", "reliable", "reason"),
        }
        for text, factor in factors.items()
    }
