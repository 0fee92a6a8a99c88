"""The integral of a model's density over a region, by counting draws or from a restricted model.

A region that holds few draws is integrated in two steps. The model is multiplied by a Gaussian
penalty outside the region, sampled, and integrated by bridge sampling. The fraction of those draws
inside the region then removes the penalty exactly. For an equality the penalty is a narrow kernel.

When the model's data change, earlier draws are reused by importance sampling where that passes its
checks, and the model is refitted where it does not.

References
----------
Meng and Wong (1996), Simulating ratios of normalizing constants via a simple identity.
Duan, Young, Nishimura and Dunson (2020), Bayesian constraint relaxation.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
from scipy.special import logsumexp, softmax

from custom_steps.toolkit import MixingSummary, Target, compute_ess_and_rhat

from ..averages import Estimate, check_tail, estimate_log_mean, estimate_log_ratio_of_means
from ..given_draws import MIN_ESS
from ..integrands.integrand import select_evenly
from ..refit import sample_and_integrate
from .penalty import Penalty, evaluate_penalty
from .regions import DENSITY, Conjunction, Region, estimate_scales

MAX_COUNTING_ERROR = 0.05
MAX_RESTRICTED_FRACTION = 0.3
"""A restricted model cannot improve on draws of which this fraction is already in the region."""
MIN_INSIDE_FRACTION = 0.1
RELATIVE_BANDWIDTHS = 0.001, 0.03, 0.15
"""Kernel bandwidths in units of the density's local scale. Wider ones serve a curved equality."""
MAX_KERNEL_OFFSET = 0.3
"""A larger mean of a margin, in bandwidths, shows that the density varies across the kernel."""
MAX_ATTEMPTS = 6
MAX_DRAWS = 20_000
MIN_RELATIVE_ESS = 0.4
"""Importance weights with a lower Kish effective sample size per draw cause a refit."""
EMPTY_WARNING = "no draw of the restricted model satisfies the hypothesis"
_NEGLIGIBLE_FRACTION = 1e-3
_EMPTY_PENALTY = 10
_START_COUNT = 20
_SUPPORT_TEST_COUNT = 200


@dataclass(frozen=True, eq=False)
class _Sample:
    """MCMC draws of the model times a penalty, under the data at the time of sampling."""

    points: np.ndarray
    penalty_weights: np.ndarray
    scales: np.ndarray
    log_densities: np.ndarray
    log_integral: Estimate
    outside_points: np.ndarray
    """Points near the draws at which the model's density was zero."""


class RegionIntegrator:
    """Integrates the density of `model` over regions, keeping every sample for reuse.

    Parameters
    ----------
    evaluate_margins
        Maps rows of unconstrained points to rows of margins.
    penalty, get_penalised_model
        The penalty on those margins, and a function that returns `model` with it.
    starts
        Rows of points at which the density is positive.

    Attributes
    ----------
    bandwidths : dict
        The scales of each conjunction's margins in its latest estimate.
    fit_count : int
        The number of times that a model has been sampled.
    """

    def __init__(
        self,
        model: pm.Model,
        starts: np.ndarray,
        rng: np.random.Generator,
        evaluate_margins: Callable[[np.ndarray], np.ndarray] = lambda points: points[:, :0],
        penalty: Penalty | None = None,
        get_penalised_model: Callable[[], pm.Model] | None = None,
    ) -> None:
        self._model, self._starts, self._rng = model, starts, rng
        self._evaluate_margins, self._penalty = evaluate_margins, penalty
        self._get_penalised_model = get_penalised_model or (lambda: model)
        self._unrestricted = Conjunction(("",) * evaluate_margins(starts[:1]).shape[1])
        self._samples: dict[Conjunction, list[_Sample]] = defaultdict(list)
        self.bandwidths: dict[Conjunction, np.ndarray] = {}
        self.fit_count = 0

    def add_draws(self, points: np.ndarray, log_integral: Estimate) -> None:
        """Add draws of the unrestricted model under its current data, and its `log_integral`."""
        scales = np.ones(len(self._unrestricted.relations))
        sample = self._build_sample(self._unrestricted, scales, points, log_integral)
        self._samples[self._unrestricted].append(sample)

    def estimate_log_integral(self) -> tuple[Estimate, np.ndarray]:
        """Return the log integral over all space, and rows of points typical of the density."""
        sample, log_weights, _ = self._get_unrestricted_sample()
        points = sample.points[np.isfinite(log_weights)]
        return sample.log_integral + estimate_log_mean(log_weights, chains=True), points

    def estimate_log_ratio(
        self, regions: Sequence[Region], bandwidths: dict[Conjunction, np.ndarray] | None = None
    ) -> Estimate:
        """Return the log ratio of the integrals over two `regions`.

        If `bandwidths` is given, the kernels of equalities use them instead of adapting.
        """
        sample, log_weights, margins = self._get_unrestricted_sample()

        def count(region: Region | Conjunction) -> np.ndarray | None:
            """Return the log terms of the region's probability, if they estimate it well."""
            log_terms = np.where(region.contains(margins), log_weights, -np.inf)
            is_common = np.isfinite(log_terms).mean() > MAX_RESTRICTED_FRACTION
            is_precise = estimate_log_mean(log_terms, chains=True).error <= MAX_COUNTING_ERROR
            return log_terms if is_common or (is_precise and _is_light_tailed(log_terms)) else None

        def integrate(region: Region | Conjunction, log_terms: np.ndarray | None) -> Estimate:
            if log_terms is not None:
                return sample.log_integral + estimate_log_mean(log_terms, chains=True)
            if isinstance(region, Conjunction):
                return self._integrate_restricted(region, sample, margins, bandwidths)
            parts = [
                integrate(part, None if region.has_density else count(part))
                for part in region.conjunctions
            ]
            total = _add_estimates(parts)
            if EMPTY_WARNING in total.warnings:
                raise ValueError(
                    f"No Bayes factor can be computed: sampling found no parameter values that "
                    f"satisfy {region.name!r}. Its constraints may contradict each other or the "
                    "model's support."
                )
            return total

        first, second = (None if region.has_density else count(region) for region in regions)
        if first is not None and second is not None:
            terms = np.exp(np.array([first, second]) - log_weights.max())
            ratio = estimate_log_ratio_of_means(terms[0], terms[1], chains=True)
            return ratio.with_warnings(*sample.log_integral.warnings)
        return integrate(regions[0], first) - integrate(regions[1], second)

    def _get_unrestricted_sample(self) -> tuple[_Sample, np.ndarray, np.ndarray]:
        """Return draws with their log weights and margins under the current data."""
        if not (reused := self._find_reusable_sample(self._unrestricted)):
            starts = self._starts
            if samples := self._samples[self._unrestricted]:
                starts = np.vstack([select_evenly(samples[-1].points, len(starts)), starts])
            starts = starts[np.isfinite(self._evaluate_log_density(starts))]
            if not len(starts):
                starts = Target.from_model(self._model).origin[None]
            self.add_draws(*self._fit(self._model, starts))
            sample = self._samples[self._unrestricted][-1]
            return sample, *self._reweight(sample)
        return reused

    def _fit(self, model: pm.Model, starts: np.ndarray) -> tuple[np.ndarray, Estimate]:
        self.fit_count += 1
        try:
            return sample_and_integrate(model, starts, self._rng, max_draws=MAX_DRAWS)
        except ValueError as error:
            raise ValueError(
                "No Bayes factor can be computed: an auxiliary fit of the model failed. Check "
                f"that each hypothesis can hold under the prior. The failure was: {error}"
            ) from error

    def _find_reusable_sample(
        self, conjunction: Conjunction
    ) -> tuple[_Sample, np.ndarray, np.ndarray] | None:
        for sample in reversed(self._samples[conjunction]):
            log_weights, margins = self._reweight(sample)
            if not np.isfinite(log_weights.max()):
                continue
            weights = np.exp(log_weights - log_weights.max())
            if (
                weights.mean() ** 2 >= MIN_RELATIVE_ESS * np.square(weights).mean()
                and _is_light_tailed(log_weights)
                # Importance sampling cannot detect a support that has grown.
                and not np.isfinite(self._evaluate_log_density(sample.outside_points)).any()
            ):
                return sample, log_weights, margins
        return None

    def _reweight(self, sample: _Sample) -> tuple[np.ndarray, np.ndarray]:
        """Return the log importance weights and the margins of `sample` under the current data."""
        log_densities, margins = self._evaluate_penalised(sample.points, sample.penalty_weights)
        return np.fmax(log_densities - sample.log_densities, -np.inf), margins

    def _integrate_restricted(
        self,
        conjunction: Conjunction,
        unrestricted: _Sample,
        unrestricted_margins: np.ndarray,
        bandwidths: dict[Conjunction, np.ndarray] | None,
    ) -> Estimate:
        fixed = (bandwidths or {}).get(conjunction) if DENSITY in conjunction.relations else None
        reused, is_density = self._find_reusable_sample(conjunction), conjunction.select(DENSITY)
        if not reused or (fixed is not None and (reused[0].scales != fixed)[is_density].any()):
            sample = self._fit_restricted(conjunction, unrestricted, unrestricted_margins, fixed)
            self._samples[conjunction].append(sample)
            reused = sample, *self._reweight(sample)
        sample, log_weights, margins = reused
        self.bandwidths[conjunction] = sample.scales
        log_terms = log_weights - evaluate_penalty(margins, sample.penalty_weights)
        log_terms += conjunction.evaluate_log_kernel(margins, sample.scales)
        offsets = np.abs(margins[..., is_density] / sample.scales[is_density]).min(axis=(0, 1))
        if not np.isfinite(log_terms).any() or (offsets > 3).any():
            # The penalised integral is an upper bound.
            return Estimate(sample.log_integral.value, 1.0, (EMPTY_WARNING,))
        return sample.log_integral + estimate_log_mean(log_terms, chains=True)

    def _fit_restricted(
        self,
        conjunction: Conjunction,
        unrestricted: _Sample,
        margins: np.ndarray,
        fixed_bandwidths: np.ndarray | None,
    ) -> _Sample:
        """Sample the penalised model, adapting the penalty's scales until its checks pass."""
        assert self._penalty is not None
        is_density, points = conjunction.select(DENSITY), unrestricted.points
        is_inequality = ~is_density & ~conjunction.select("")
        is_adaptive = is_density & (fixed_bandwidths is None)
        # At z standard deviations from its centre, a normal density changes on a scale of sd / z.
        rows = margins.reshape(-1, margins.shape[-1])
        sds, centre = estimate_scales(rows), np.median(rows, axis=0)
        distances = np.abs(centre) * np.where(centre < 0, *conjunction.get_penalty_weights(sds))
        scales = sds / np.maximum(distances, 1)
        scales *= np.where(is_density, RELATIVE_BANDWIDTHS[0], 0.5 / max(is_inequality.sum(), 1))
        if fixed_bandwidths is not None:
            scales = np.where(is_density, fixed_bandwidths, scales)

        level, least_violation = 0, np.inf
        for _ in range(MAX_ATTEMPTS):
            weights = conjunction.get_penalty_weights(scales)
            nearest = np.argsort(-evaluate_penalty(margins, weights), axis=None)[:_START_COUNT]
            starts = points.reshape(-1, points.shape[-1])[nearest]
            with self._penalty.apply(weights):
                points, log_integral = self._fit(self._get_penalised_model(), starts)
            margins = self._evaluate_penalised(points, weights)[1]
            bias, is_too_wide = _assess_kernel(margins / scales, RELATIVE_BANDWIDTHS[level])
            log_integral += Estimate(0.0, float(bias[is_adaptive].sum()))
            sample = self._build_sample(conjunction, scales, points, log_integral)
            fraction = conjunction.contains(margins).mean()
            can_widen = level + 1 < len(RELATIVE_BANDWIDTHS) and (
                is_adaptive.any() or fraction > 0.8
            )
            previous_violation = least_violation
            least_violation = -evaluate_penalty(margins, weights).max()
            if least_violation > max(previous_violation, _EMPTY_PENALTY):
                return sample  # A tighter penalty moved no draw closer, so the region is empty.
            if fraction < MIN_INSIDE_FRACTION:
                scales = np.where(is_inequality, scales * max(2 * fraction, 0.03), scales)
            elif sample.log_integral.warnings and can_widen:
                level += 1
                factor = RELATIVE_BANDWIDTHS[level] / RELATIVE_BANDWIDTHS[level - 1]
                scales = scales * np.where(is_adaptive, factor, np.where(is_inequality, 5, 1))
            elif (is_too_wide & is_adaptive).any():
                scales = np.where(is_too_wide & is_adaptive, scales * 0.03, scales)
            else:
                return sample
        warning = f"the restricted model's penalty did not adapt in {MAX_ATTEMPTS} fits"
        return replace(sample, log_integral=sample.log_integral.with_warnings(warning))

    def _build_sample(
        self,
        conjunction: Conjunction,
        scales: np.ndarray,
        points: np.ndarray,
        log_integral: Estimate,
    ) -> _Sample:
        weights = conjunction.get_penalty_weights(scales)
        log_densities, margins = self._evaluate_penalised(points, weights)
        if np.isnan(margins).any():
            raise ValueError(
                "The hypothesis is NaN at some draws, as is the log of a negative value."
            )
        rows = select_evenly(points, _SUPPORT_TEST_COUNT)
        sds = np.where(np.ptp(rows, axis=0) > 0, rows.std(axis=0), 1)
        # Each test point moves one coordinate, so that few leave the support for another reason.
        columns = np.arange(len(rows)) % rows.shape[1]
        rows[np.arange(len(rows)), columns] += 3 * sds[columns] * self._rng.normal(size=len(rows))
        rows = np.where(Target.from_model(self._model).discrete, np.rint(rows), rows)
        outside_points = rows[~np.isfinite(self._evaluate_log_density(rows))]
        log_integral = log_integral.with_warnings(*_check_margins(margins))
        return _Sample(points, weights, scales, log_densities, log_integral, outside_points)

    def _evaluate_penalised(
        self, points: np.ndarray, penalty_weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the penalised log density and the margins at (chains, draws, size) `points`."""
        rows, shape = points.reshape(-1, points.shape[-1]), points.shape[:2]
        margins = self._evaluate_margins(rows)
        log_densities = self._evaluate_log_density(rows) + evaluate_penalty(
            margins, penalty_weights
        )
        return log_densities.reshape(shape), margins.reshape(*shape, margins.shape[1])

    def _evaluate_log_density(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty(0)
        return Target.from_model(self._model).evaluate_or_neg_inf(rows)


def _is_light_tailed(log_weights: np.ndarray) -> bool:
    finite = log_weights[np.isfinite(log_weights)]
    # Pareto k is scale-free, so it would reject even rounding errors.
    return finite.std() < 0.1 or not check_tail(finite, "importance weights", 0.5)


def _assess_kernel(offsets: np.ndarray, relative_bandwidth: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each kernel's relative bias and whether it is too wide, from margins in bandwidths."""
    with np.errstate(over="ignore", invalid="ignore"):
        means = np.abs(offsets.mean(axis=(0, 1)))
        # At a boundary of the support the kernel is one-sided, and its bias is of first order.
        is_one_sided = np.ptp(np.sign(offsets), axis=(0, 1)) == 0
        bias = np.where(
            is_one_sided, relative_bandwidth, np.maximum(means, relative_bandwidth) ** 2 / 2
        )
    return bias, means > np.where(is_one_sided, 2, MAX_KERNEL_OFFSET)


def _check_margins(margins: np.ndarray) -> list[str]:
    """Return a warning if the chains have not converged in a margin that varies."""
    margins = margins[..., (margins != margins[:1, :1]).any(axis=(0, 1))]
    if not margins.size:
        return []
    ess, _, rhat = compute_ess_and_rhat(margins, tail=False)
    names = ["the tested quantity"] * len(ess)
    failures = MixingSummary(names, ess, rhat, len(margins), MIN_ESS).describe_failures()
    return [f"the chains have not converged: {failures}; sample for longer"] if failures else []


def _add_estimates(parts: Sequence[Estimate]) -> Estimate:
    """Return the log of a sum, ignoring empty parts whose upper bound is negligible."""
    values = np.array([part.value for part in parts])
    fractions = softmax(values)
    warnings = [
        warning
        for part, fraction in zip(parts, fractions, strict=True)
        if EMPTY_WARNING not in part.warnings or fraction > _NEGLIGIBLE_FRACTION
        for warning in part.warnings
    ]
    error = np.linalg.norm(fractions * [part.error for part in parts])
    return Estimate(float(logsumexp(values)), float(error), tuple(warnings))
