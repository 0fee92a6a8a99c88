"""A Bayes factor as a function of a prior's width."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import ancestors

from custom_steps.toolkit import use_batch_threads
from validation.results import Result

from .averages import Estimate
from .bayes_factors import BayesFactor, format_odds, require_comparable
from .estimate import Evidence, format_reliability
from .fitted_model import FittedModel, PotentialRoles
from .hypotheses.evaluation import HypothesisTest
from .hypotheses.integrator import RegionIntegrator
from .progress import enable_progress, track_progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_MULTIPLIERS = 2.0 ** np.arange(-3, 3.5, 0.5)
MAX_WIDTHS = 200


@dataclass(frozen=True, repr=False, eq=False)
class PriorRobustness(Result):
    """A Bayes factor over a range of a prior's width.

    Attributes
    ----------
    table : pandas.DataFrame
        A row for each width, ascending: ``log_bayes_factor``, its ``mcse``, ``bayes_factor``,
        whether the draws were ``refitted`` or only reweighted, and ``reliable``.
    fitted_width : float
        The width at which the draws were sampled.
    bayes_factor : BayesFactor
        The result at that width, with the ``names`` of what is compared.
    reliable : bool
        Whether every row is.
    reason : str
    """

    table: pd.DataFrame
    fitted_width: float
    bayes_factor: BayesFactor
    reliable: bool
    reason: str

    def plot(self) -> Figure:
        """Draw the Bayes factor against the width, on log axes."""
        from validation.plots.robustness import plot_robustness  # Imports matplotlib.

        return plot_robustness(self)

    def headline(self) -> str:
        log_factors, widths = self.table["log_bayes_factor"], self.table.index
        first, second = self.bayes_factor.names or ("", "")
        return (
            f"The Bayes factor of {first!r} over {second!r} is "
            f"{format_odds(self.bayes_factor.estimate)} at {widths.name} = {self.fitted_width:g}. "
            f"From {widths[0]:g} to {widths[-1]:g} it is between {format_odds(log_factors.min())} "
            f"and {format_odds(log_factors.max())}.\n"
            f"{format_reliability(self.reliable, self.reason)}"
        )

    def details(self) -> pd.DataFrame:
        return self.table


def evaluate_prior_robustness(
    idata: xr.DataTree,
    width_name: str,
    widths: Sequence[float] | None = None,
    *,
    model: pm.Model | None = None,
    hypothesis: str | None = None,
    against: str | Evidence | tuple[xr.DataTree, pm.Model] | None = None,
    names: tuple[str, str] | None = None,
    potentials: PotentialRoles = None,
    shared_improper: Collection[str] = (),
    random_seed: Any = None,
    progressbar: bool = True,
) -> PriorRobustness:
    """Estimate a Bayes factor over a range of a prior's width.

    The draws are importance-weighted to each width. Where the weights have a low effective sample
    size or a heavy tail, the model is refitted. Its data are restored afterwards.

    Parameters
    ----------
    idata : xarray.DataTree
        Draws of every free variable, from any MCMC sampler.
    width_name : str
        The name of a scalar ``pm.Data`` in the prior, such as ``"prior_width"`` in the models of
        `ppl_models`.
    widths : sequence of float, optional
        Up to 200 positive values. By default 13, from 1/8 to 8 times the fitted width, which is
        always included.
    model : pymc.Model, optional
        The model that was sampled; by default the one in context.
    hypothesis : str, optional
        As in `evaluate_hypothesis`. Without it, the whole model is compared with `against`.
    against : str, Evidence or (idata, model), optional
        With `hypothesis`, its alternative. Otherwise the second model: its evidence, or its draws
        and itself. A ``pm.Data`` named `width_name` in that model takes each width too.
    names : pair of str, optional
        What to call the two models or hypotheses.
    potentials, shared_improper, random_seed, progressbar
        As in `log_evidence`, for both models.

    References
    ----------
    Sinharay and Stern (2002), On the sensitivity of Bayes factors to the prior distributions.
    Vehtari, Simpson, Gelman, Yao and Gabry (2024), Pareto smoothed importance sampling.
    """
    rng = np.random.default_rng(random_seed)
    is_test = hypothesis is not None
    if not is_test and not isinstance(against, Evidence | tuple):
        raise TypeError(
            "Pass hypothesis=..., or a second model: against=evidence or against=(idata, model)."
        )
    with use_batch_threads(None), enable_progress(progressbar):
        fit = FittedModel(idata, model, rng, potentials, shared_improper, allow_flat=is_test)
        width_data = [_get_width_data(fit, width_name)]
        fitted_width = float(width_data[0].get_value())
        grid = _build_grid(widths, fitted_width)
        comparison: HypothesisTest | _ModelComparison
        if hypothesis is not None:
            comparison = HypothesisTest(fit, hypothesis, against)  # type: ignore[arg-type]
        elif isinstance(against, Evidence):
            comparison = _ModelComparison(fit, against)
        else:
            assert isinstance(against, tuple)
            other = FittedModel(*against, rng, potentials, shared_improper)
            if other.model is fit.model:
                raise ValueError("against holds the same model as model: pass the second model.")
            if width_name in other.model.named_vars:
                width_data.append(_get_width_data(other, width_name, required=False))
            comparison = _ModelComparison(fit, other)

        rows, estimates = {}, {}
        # Moving outward from the fitted width lets each refit serve the widths beyond it.
        sequence = [*grid[grid <= fitted_width][::-1], *grid[grid > fitted_width]]
        with track_progress("Varying the prior's width", len(sequence)) as advance:
            for width in sequence:
                previous_fit_count = comparison.fit_count
                with _set_temporarily(width_data, width):
                    estimates[width] = estimate = comparison.estimate_log_bayes_factor()
                result = BayesFactor.from_estimate(estimate, names or comparison.names)
                is_refitted = comparison.fit_count > previous_fit_count
                rows[width] = (
                    result.estimate,
                    result.mcse,
                    result.factor,
                    is_refitted,
                    result.reliable,
                )
                advance(1)
    columns = ["log_bayes_factor", "mcse", "bayes_factor", "refitted", "reliable"]
    table = pd.DataFrame.from_dict(rows, "index", columns=columns).sort_index()
    warnings = {warning: width for width in sequence[::-1] for warning in estimates[width].warnings}
    reason = "; ".join(f"at {width_name} = {width:g}, {text}" for text, width in warnings.items())
    return PriorRobustness(
        table.rename_axis(width_name),
        fitted_width,
        BayesFactor.from_estimate(estimates[fitted_width], names or comparison.names),
        reliable=not warnings,
        reason=reason or "every estimate passed its checks",
    )


class _ModelComparison:
    """The evidence ratio of two models, under their current data."""

    def __init__(self, fit: FittedModel, other: FittedModel | Evidence) -> None:
        require_comparable(fit, other, "the two models")
        self.names = "the first model", getattr(other, "name", None) or "the second model"
        self._models, self._integrators = (fit, other), dict[FittedModel, RegionIntegrator]()
        for model in self._models:
            if isinstance(model, FittedModel):
                self._integrators[model] = RegionIntegrator(
                    model.model, model.flat_points, model.rng
                )
                self._integrators[model].add_draws(model.points, model.estimate_log_integral())

    @property
    def fit_count(self) -> int:
        return sum(integrator.fit_count for integrator in self._integrators.values())

    def estimate_log_bayes_factor(self) -> Estimate:
        require_comparable(*self._models, "the two models")
        first, second = map(self._estimate_log_evidence, self._models)
        return first - second

    def _estimate_log_evidence(self, model: FittedModel | Evidence) -> Estimate:
        if isinstance(model, Evidence):
            return Estimate(model.estimate, model.mcse, () if model.reliable else (model.reason,))
        log_integral, points = self._integrators[model].estimate_log_integral()
        return log_integral - model.estimate_log_prior_mass(points)


def _get_width_data(fit: FittedModel, name: str, required: bool = True) -> SharedVariable:
    """Return the shared variable of the scalar ``pm.Data`` called `name`."""
    model = fit.model
    scalars = {
        data.name: data
        for data in model.data_vars
        if isinstance(data, SharedVariable) and data.ndim == 0
    }
    if name not in scalars:
        raise ValueError(
            f"width_name is {name!r}, but the model's scalar pm.Data are {list(scalars)}. Define "
            f'the width as in pm.Normal("beta", 0, pm.Data({name!r}, 1.0)).'
        )
    if not scalars[name].dtype.startswith("float"):
        raise ValueError(
            f"pm.Data {name!r} has dtype {scalars[name].dtype}: give it a float value."
        )
    if required and scalars[name] not in set(ancestors(model.basic_RVs + model.potentials)):
        raise ValueError(f"The model's density does not depend on pm.Data {name!r}.")
    return scalars[name]


def _build_grid(widths: Sequence[float] | None, fitted_width: float) -> np.ndarray:
    values = (
        fitted_width * DEFAULT_MULTIPLIERS if widths is None else np.ravel(widths).astype(float)
    )
    if not 0 < len(values) <= MAX_WIDTHS:
        raise ValueError(f"widths must hold 1 to {MAX_WIDTHS} values, got {len(values)}.")
    values = np.append(values[~np.isclose(values, fitted_width, 1e-7, 0)], fitted_width)
    if not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"Every width must be positive and finite, got {values.tolist()}.")
    return np.unique(values)


@contextmanager
def _set_temporarily(variables: Sequence[SharedVariable], value: float) -> Iterator[None]:
    originals = [variable.get_value() for variable in variables]
    try:
        for variable in variables:
            variable.set_value(np.array(value, variable.dtype))
        yield
    finally:
        for variable, original in zip(variables, originals, strict=True):
            variable.set_value(original)
