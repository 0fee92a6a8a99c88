"""The outcome distributions of a regression, with their links, in NumPy."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import special

type FamilyName = Literal["logistic", "gaussian", "poisson", "negative-binomial"]

# NumPy draws no Poisson count with a larger mean.
MAX_POISSON_MEAN = 1e18


@dataclass(frozen=True)
class Family:
    """A distribution and its link. ``eta`` is the linear predictor.

    Attributes
    ----------
    name, title
        The value of ``family=``, and the model's name in a heading.
    scale
        The units of the linear predictor, in words.
    ratio
        The name of ``exp(beta)``, where that has a meaning.
    auxiliary
        The name of the distribution's second parameter, if it has one.
    """

    name: str
    title: str
    scale: str
    ratio: str | None = None
    auxiliary: str | None = None

    def compute_mean(self, eta: np.ndarray) -> np.ndarray:
        """Return the expected outcome of one trial: the inverse link."""
        raise NotImplementedError

    def compute_log_density(self, y: np.ndarray, eta: np.ndarray, auxiliary: Any) -> np.ndarray:
        """Return the log density of the outcome `y` of one trial."""
        raise NotImplementedError

    def simulate(
        self, rng: np.random.Generator, eta: np.ndarray, auxiliary: Any, trials: Any = 1
    ) -> np.ndarray:
        """Draw outcomes. Only the logistic family has rows of several `trials`."""
        raise NotImplementedError

    def compute_prior_scaling(
        self, y: np.ndarray, offset: np.ndarray, has_intercept: bool
    ) -> tuple[float, float]:
        """Return the prior mean of the average row's linear predictor, and the priors' unit.

        They follow the units of the outcome and the offset, so that no conclusion does.
        """
        raise NotImplementedError


class Logistic(Family):
    """Bernoulli or binomial outcomes, with a logit link."""

    def compute_mean(self, eta: np.ndarray) -> np.ndarray:
        return special.expit(eta)

    def compute_log_density(self, y: np.ndarray, eta: np.ndarray, auxiliary: Any) -> np.ndarray:
        return special.log_expit(eta * (2 * y - 1))

    def simulate(
        self, rng: np.random.Generator, eta: np.ndarray, auxiliary: Any, trials: Any = 1
    ) -> np.ndarray:
        return rng.binomial(trials, special.expit(eta))

    def compute_prior_scaling(
        self, y: np.ndarray, offset: np.ndarray, has_intercept: bool
    ) -> tuple[float, float]:
        return 0.0, 1.0


class Gaussian(Family):
    """Normal outcomes of sd ``sigma``, with an identity link."""

    def compute_mean(self, eta: np.ndarray) -> np.ndarray:
        return eta

    def compute_log_density(self, y: np.ndarray, eta: np.ndarray, auxiliary: Any) -> np.ndarray:
        return -0.5 * ((y - eta) / auxiliary) ** 2 - np.log(auxiliary * np.sqrt(2 * np.pi))

    def simulate(
        self, rng: np.random.Generator, eta: np.ndarray, auxiliary: Any, trials: Any = 1
    ) -> np.ndarray:
        return rng.normal(eta, auxiliary)

    def compute_prior_scaling(
        self, y: np.ndarray, offset: np.ndarray, has_intercept: bool
    ) -> tuple[float, float]:
        location = np.mean(y - offset) if has_intercept else 0.0
        return location, np.sqrt(np.mean((y - offset - location) ** 2))


class Poisson(Family):
    """Poisson counts, with a log link."""

    def compute_mean(self, eta: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp(eta)

    def compute_log_density(self, y: np.ndarray, eta: np.ndarray, auxiliary: Any) -> np.ndarray:
        return y * eta - self.compute_mean(eta) - special.gammaln(y + 1)

    def simulate(
        self, rng: np.random.Generator, eta: np.ndarray, auxiliary: Any, trials: Any = 1
    ) -> np.ndarray:
        return rng.poisson(np.minimum(self.compute_mean(eta), MAX_POISSON_MEAN))

    def compute_prior_scaling(
        self, y: np.ndarray, offset: np.ndarray, has_intercept: bool
    ) -> tuple[float, float]:
        # Half a count keeps the log rate finite where every count is 0.
        return np.log(y.sum(dtype=float) + 0.5) - special.logsumexp(offset), 1.0


class NegativeBinomial(Poisson):
    """Counts of mean ``mu`` and variance ``mu + mu**2 / alpha``, with a log link."""

    def compute_log_density(self, y: np.ndarray, eta: np.ndarray, auxiliary: Any) -> np.ndarray:
        log_odds = eta - np.log(auxiliary)
        log_choose = -np.log(y + auxiliary) - special.betaln(y + 1, auxiliary)
        return log_choose + y * log_odds + (y + auxiliary) * special.log_expit(-log_odds)

    def simulate(
        self, rng: np.random.Generator, eta: np.ndarray, auxiliary: Any, trials: Any = 1
    ) -> np.ndarray:
        means = self.compute_mean(eta) * rng.gamma(auxiliary, 1 / auxiliary, eta.shape)
        return rng.poisson(np.fmin(means, MAX_POISSON_MEAN))


LOGISTIC = Logistic("logistic", "Logistic regression", "log odds", "odds_ratio")
GAUSSIAN = Gaussian("gaussian", "Linear regression", "the outcome's units", None, "sigma")
POISSON = Poisson("poisson", "Poisson regression", "log rates", "rate_ratio")
NEGATIVE_BINOMIAL = NegativeBinomial(
    "negative-binomial", "Negative binomial regression", "log rates", "rate_ratio", "alpha"
)
FAMILIES = {family.name: family for family in (LOGISTIC, GAUSSIAN, POISSON, NEGATIVE_BINOMIAL)}


def get_family(name: str) -> Family:
    """Return the family called `name`."""
    if name not in FAMILIES:
        raise ValueError(f"family must be one of {list(FAMILIES)}, not {name!r}")
    return FAMILIES[name]
