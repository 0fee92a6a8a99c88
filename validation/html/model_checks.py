"""The report's checks of the model: priors, prior sensitivity, predictive checks and LOO."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import arviz_base
import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr
from pymc.model.core import BaseModel

from custom_steps.toolkit import get_plain_model, get_pymc_model, restore_free_variables
from ppl_models.linear_predictor import thin_posterior
from validation import cross_validation, regression
from validation.diagnostics import draws
from validation.diagnostics.draws import Quantity
from validation.evidence.observations import require_same_data
from validation.html.model_draws import MAX_VALUES, ModelDraws
from validation.precision import format_columns

CHECK_DRAWS = 1000
MIN_DRAWS = 100
PREDICTIVE_DRAWS = 200
MIN_PREDICTIVE_DRAWS = 20
MAX_OBSERVED_VARIABLES = 4
# The threshold of Kallioinen et al. (2024), Statistics and Computing 34, 57.
SENSITIVITY_THRESHOLD = 0.05
CONFLICT, WEAK_LIKELIHOOD = "possible prior-data conflict", "strong prior, weak likelihood"
TITLES = {
    "priors": "priors",
    "sensitivity": "prior sensitivity",
    "predictive": "predictive check",
    "loo": "LOO",
}
STATISTICS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda values: values.mean(axis=-1),
    "sd": lambda values: values.std(axis=-1),
    "minimum": lambda values: values.min(axis=-1),
    "maximum": lambda values: values.max(axis=-1),
    "share of zeros": lambda values: (values == 0).mean(axis=-1),
}


@dataclass(frozen=True, eq=False)
class PredictiveCheck:
    """An observed variable's values, and posterior predictive `replicates`, draws by values."""

    name: str
    observed: np.ndarray
    replicates: np.ndarray

    @cached_property
    def table(self) -> pd.DataFrame:
        """Compare statistics of the data with their distribution over the replicates."""
        rows = {}
        for name, compute in STATISTICS.items():
            observed, replicated = compute(self.observed), compute(self.replicates)
            if np.ptp([observed, *replicated]):
                lower, upper = np.quantile(replicated, [0.025, 0.975])
                # With few replicates, data outside their range are no surprise.
                is_outside = not replicated.min() <= observed <= replicated.max()
                is_misfit = is_outside and len(replicated) >= MIN_DRAWS
                rows[name] = [observed, replicated.mean(), lower, upper, "misfit" * is_misfit]
        columns = ["observed", "predicted", "2.5%", "97.5%", "finding"]
        return pd.DataFrame(list(rows.values()), list(rows), columns)

    def format_table(self) -> pd.DataFrame:
        """Write `table` as text, with the digits that each row's interval needs."""
        rows = [self.table.loc[[name]] for name in self.table.index]
        texts = [format_columns(row, (row["97.5%"] - row["2.5%"]) / 4) for row in rows]
        return pd.concat(texts) if texts else self.table


@dataclass
class ModelChecks:
    """The results of the checks. `omitted` has the reason for each one that was not computed."""

    priors: dict[str, np.ndarray] = field(default_factory=dict)
    sensitivity: pd.DataFrame | None = None
    predictive: list[PredictiveCheck] = field(default_factory=list)
    loo: Any = None
    omitted: dict[str, str] = field(default_factory=dict)

    @property
    def high_k_count(self) -> int:
        """The number of observations whose LOO estimate is unreliable."""
        return int((self.loo.pareto_k > self.loo.good_k).sum()) if self.loo is not None else 0

    def group_omissions(self) -> dict[str, list[str]]:
        """Return the titles of the omitted checks, by reason."""
        titles: dict[str, list[str]] = {}
        for name, reason in self.omitted.items():
            titles.setdefault(reason, []).append(TITLES[name])
        return titles

    def list_findings(self) -> list[str]:
        """Return a sentence for each problem that the checks found."""
        findings = []
        for diagnosis, sentence in {
            CONFLICT: "The prior and the data may conflict: both move the posterior of {}.",
            WEAK_LIKELIHOOD: "The prior, more than the data, determines {}.",
        }.items():
            if (table := self.sensitivity) is not None:
                rows = table[table["finding"] == diagnosis].sort_values("prior", ascending=False)
                findings += [sentence.format(draws.format_labels(rows.index))] if len(rows) else []
        for check in self.predictive:
            if len(misfits := check.table.index[check.table["finding"] != ""]):
                findings.append(
                    f"The model does not reproduce these statistics of {check.name}: "
                    f"{', '.join(misfits)}."
                )
        return findings


def check_model(
    idata: Any, model: Any, scalars: Sequence[Quantity], main: Sequence[Quantity], random_seed: Any
) -> ModelChecks:
    """Draw the priors of `scalars`, test the sensitivity of the `main` ones, and check the fit."""
    source = _Source(idata, model, np.random.default_rng(random_seed))
    checks = ModelChecks()
    steps: dict[str, Callable[[], Any]] = {
        "priors": lambda: source.draw_priors(scalars),
        "loo": source.get_loo,
        "sensitivity": lambda: _compute_sensitivity(source, main),
        "predictive": lambda: list(source.iterate_predictive_checks()),
    }
    for name, compute in steps.items():
        try:
            setattr(checks, name, compute())
        # PyMC raises the second for a distribution with no density or no random generator.
        except (ValueError, NotImplementedError) as error:
            checks.omitted[name] = str(error).partition("\n")[0].rstrip(".")
    return checks


class _Source:
    """What the checks need, from a regression's data, the model, or else the result's groups."""

    def __init__(self, idata: Any, model: Any, rng: np.random.Generator) -> None:
        self.rng, self.model = rng, get_pymc_model(model)
        self.idata = restore_free_variables(idata, model)
        if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
            self.idata = xr.DataTree.from_dict({"posterior": draws.get_posterior(idata)})
        self.is_regression = regression.is_regression(idata)
        self.is_regression = self.is_regression and regression.has_likelihood_variables(idata)
        self.posterior = thin_posterior(self.idata, CHECK_DRAWS)
        self.shape = self.posterior.sizes["chain"], self.posterior.sizes["draw"]

    @cached_property
    def model_draws(self) -> ModelDraws:
        if not isinstance(self.model, BaseModel):
            raise ValueError("the PyMC model was not given")
        model = get_plain_model(self.model)
        require_same_data(self.idata, model)
        return ModelDraws(model, self.posterior)

    def require_draws(self) -> None:
        if np.prod(self.shape) < MIN_DRAWS:
            raise ValueError(f"there are fewer than {MIN_DRAWS} draws")

    def get_stored_group(self, name: str) -> xr.Dataset | None:
        """Return a group of the result at the thinned draws, if it has all posterior draws."""
        group, posterior = self.idata.children.get(name), self.idata["posterior"]
        if group is None or any(
            group.sizes.get(d) != posterior.sizes[d] for d in ("chain", "draw")
        ):
            return None
        return thin_posterior(xr.DataTree.from_dict({"posterior": group.to_dataset()}), CHECK_DRAWS)

    def draw_priors(self, scalars: Sequence[Quantity]) -> dict[str, np.ndarray]:
        if "prior" in self.idata.children:
            prior = self.idata["prior"].to_dataset()
        else:
            names = list(dict.fromkeys(scalar.variable for scalar in scalars))
            prior = self.model_draws.draw_prior(names, self.rng)
        names = [str(name) for name in prior if name in {scalar.variable for scalar in scalars}]
        drawn = draws.split_quantities(draws.get_posterior(prior, names)) if names else []
        priors = {scalar.label: scalar.values[np.isfinite(scalar.values)] for scalar in drawn}
        if not (labels := [s.label for s in scalars if len(priors.get(s.label, ())) >= MIN_DRAWS]):
            raise ValueError("they are improper, or restricted by a transform")
        return {label: priors[label] for label in labels}

    def compute_log_prior(self) -> np.ndarray:
        if self.model is None and (stored := self.get_stored_group("log_prior")):
            return _stack_variables(stored).sum(axis=1)
        return self.model_draws.compute_log_prior()

    @cached_property
    def likelihood_summaries(self) -> tuple[Any, np.ndarray]:
        """LOO, and the total log likelihood at each draw, from one pass over the observations."""
        self.require_draws()
        total = np.zeros(np.prod(self.shape))

        def accumulate(blocks: Iterable[Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for pointwise, repeats in blocks:
                if not np.isfinite(pointwise).all():
                    raise ValueError("the log likelihood is not finite at every draw")
                total[:] += repeats @ pointwise
                yield pointwise, repeats

        blocks = accumulate(self._get_likelihood_blocks())
        return cross_validation.compute_blockwise_loo(blocks, self.shape[0]), total

    def get_loo(self) -> Any:
        if (loo := self.likelihood_summaries[0]).n_data_points < 2:
            raise ValueError("the model has one observation")
        return loo

    def _get_likelihood_blocks(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        if self.is_regression:
            if not cross_validation.is_within_limits(regression.get_row_data(self.idata)["trials"]):
                raise ValueError(cross_validation.LIMIT_REASON)
            return regression.iterate_log_likelihood(self.idata, self.posterior)
        if stored := self.get_stored_group("log_likelihood"):
            pointwise = _stack_variables(stored)
        else:
            if self._count_observations() > (limit := MAX_VALUES // CHECK_DRAWS):
                raise ValueError(f"the model has more than {limit:,} observations")
            pointwise = self.model_draws.compute_log_likelihood()
        if pointwise.shape[1] == 0:
            raise ValueError("the model has no observations")
        return [(pointwise.T, np.ones(pointwise.shape[1], np.int64))]

    def iterate_predictive_checks(self) -> Iterator[PredictiveCheck]:
        self.require_draws()
        stored = self.get_stored_group("posterior_predictive")
        if self.is_regression:
            y, y_replicates = regression.replicate_outcomes(self.idata, PREDICTIVE_DRAWS, self.rng)
            observed, replicates = {"the outcome": y}, {"the outcome": y_replicates}
        elif stored and "observed_data" in self.idata.children and self.model is None:
            data = self.idata["observed_data"].to_dataset()
            observed = {str(name): data[name].to_numpy() for name in data if name in stored}
            step = -(-int(np.prod(self.shape)) // PREDICTIVE_DRAWS)
            replicates = {name: _stack_variables(stored[[name]])[::step] for name in observed}
        else:
            count = min(PREDICTIVE_DRAWS, MAX_VALUES // self._count_observations())
            if count < MIN_PREDICTIVE_DRAWS:
                limit = MAX_VALUES // MIN_PREDICTIVE_DRAWS
                raise ValueError(f"the model has more than {limit:,} observations")
            observed = self.model_draws.read_observed()
            replicates = self.model_draws.draw_predictive(count, self.rng)
        for name in list(observed)[:MAX_OBSERVED_VARIABLES]:
            values = np.ravel(observed[name]).astype(float)
            matrix = replicates[name].reshape(len(replicates[name]), -1).astype(float)
            if matrix.shape[1] != len(values) or not len(values):
                raise ValueError(f"the predictions of {name} do not have the shape of its data")
            if not (np.isfinite(matrix).all() and np.isfinite(values).all()):
                raise ValueError(f"the data or predictions of {name} are not all finite")
            yield PredictiveCheck(name, values, matrix)

    def _count_observations(self) -> int:
        if not (count := sum(map(np.size, self.model_draws.read_observed().values()))):
            raise ValueError("the model has no observations")
        return count


def _stack_variables(group: xr.Dataset) -> np.ndarray:
    """Return a matrix with a row for each draw, and a column for each element of the `group`."""
    count = group.sizes["chain"] * group.sizes["draw"]
    arrays = (array.transpose("chain", "draw", ...).to_numpy() for array in group.values())
    return np.hstack([array.reshape(count, -1) for array in arrays])


def _compute_sensitivity(source: _Source, scalars: Sequence[Quantity]) -> pd.DataFrame:
    """Return how far power-scaling the prior and the likelihood moves each scalar's posterior."""
    source.require_draws()
    if not scalars:
        raise ValueError("no parameter varies")
    log_densities = {"prior": source.compute_log_prior()}
    log_densities["likelihood"] = source.likelihood_summaries[1]
    if not np.isfinite(log_densities["prior"]).all():
        raise ValueError("the log prior is not finite at every draw")
    values = xr.Dataset(
        {"x": (("chain", "draw", "scalar"), np.dstack([s.values for s in scalars]))}
    )
    posterior = thin_posterior(xr.DataTree.from_dict({"posterior": values}), CHECK_DRAWS)
    table = pd.DataFrame(0.0, [scalar.label for scalar in scalars], list(log_densities))
    for group, log_density in log_densities.items():
        # A flat density is unchanged by any power.
        if not draws.is_constant(log_density):
            total = {"total": log_density.reshape(source.shape)}
            tree = arviz_base.from_dict(
                {"posterior": {"x": posterior["x"].values}, f"log_{group}": total}
            )
            with warnings.catch_warnings():
                # Powers of 0.99 and 1.01 give such weights only where the sensitivity is high.
                warnings.filterwarnings("ignore", ".*Pareto")
                table[group] = arviz_stats.psense(tree, group=group)["x"].to_numpy()
    is_sensitive = table >= SENSITIVITY_THRESHOLD
    finding = np.where(is_sensitive["likelihood"], CONFLICT, WEAK_LIKELIHOOD)
    return table.assign(finding=np.where(is_sensitive["prior"], finding, ""))
