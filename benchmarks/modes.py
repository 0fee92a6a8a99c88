"""How often separated modes come out right, with a warning, or silently wrong.

    python -m benchmarks.modes [--seeds 20] [CASE ...] [--samplers ours ours-10 smc dynesty]

Each case divides the space into regions of known mass. A run is right if the masses that its draws
give them are within 0.1 in total variation, and every region of 1% or more has at least a third of
its own. The cases named "needle" measure how small a mode can be missed.
"""

import argparse
import logging
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import scipy.stats as st
from scipy.special import ndtr, ndtri, softmax

import custom_steps as cs
from custom_steps.toolkit import Target

Draws = dict[str, np.ndarray]


@dataclass
class Truth:
    """The regions' masses, and which region each draw is in."""

    masses: np.ndarray
    region: Callable[[Draws], np.ndarray]

    def is_matched_by(self, draws: Draws) -> bool:
        regions = self.region(draws).astype(int)
        fractions = np.bincount(regions, minlength=len(self.masses)) / len(regions)
        covered = (fractions > self.masses / 3)[self.masses >= 0.01].all()
        return bool(covered and np.abs(fractions - self.masses).sum() / 2 < 0.1)


def frequency(span: float = 100) -> Truth:
    rng = np.random.default_rng(1)
    times = np.sort(rng.uniform(0, span, 40))
    y = np.sin(2 * np.pi * 0.731 * times + 1) + 0.5 * rng.normal(size=40)
    angle, b = 2 * np.pi * pm.Uniform("f", 0.01, 2) * times, pm.Normal("b", shape=2)
    pm.Normal("y", b[0] * pt.sin(angle) + b[1] * pt.cos(angle), 0.5, observed=y)
    return Truth(np.array([0, 1]), lambda draws: np.abs(draws["f"] - 0.731) < 0.5 / span)


def spike_in_a_slab() -> Truth:
    parts = [pm.MvNormal.dist(np.zeros(5), np.eye(5) * sd**2) for sd in (10, 0.01)]
    pm.Mixture("x", [0.5, 0.5], parts)
    return Truth(np.full(2, 0.5), lambda draws: np.abs(draws["x"]).max(axis=1) < 0.06)


def many_signs() -> Truth:
    pm.Normal("y", pm.Normal("x", 0, 2, shape=5) ** 2, 0.3, observed=np.full(5, 4.0))
    return Truth(np.full(32, 1 / 32), lambda draws: (draws["x"] > 0) @ 2 ** np.arange(5))


def distant_category() -> Truth:
    masses = np.array([0.35, 0.35, 0.3])
    pm.Normal("x", pt.as_tensor([0.0, 1, 12])[pm.Categorical("k", masses)], 1)
    return Truth(masses, lambda draws: draws["k"])


def model_indicator() -> Truth:
    x = np.linspace(1, 10, 50)
    curve = pt.where(pm.Bernoulli("quadratic", 0.5), x**2, x)
    pm.Normal("y", pm.Normal("b", 0, 5) * curve, 1, observed=3 * x + np.sin(7 * x))
    return Truth(np.array([1, 0]), lambda draws: draws["quadratic"])


def label_switching() -> Truth:
    """Two labellings of a mixture's means, of which the priors favour one."""
    rng = np.random.default_rng(2)
    y = np.repeat([-2, 2], 40) + rng.normal(0, 0.5, 80)
    means = pm.Normal("means", [-2, 2], 2.03, shape=2)
    pm.NormalMixture("y", [0.5, 0.5], means, 0.5, observed=y)
    halves, sd = y.reshape(2, 40).mean(axis=1), np.hypot(2.03, 0.5 / 40**0.5)
    masses = softmax([st.norm([-2, 2], sd).logpdf(order).sum() for order in (halves, halves[::-1])])
    return Truth(masses, lambda draws: draws["means"][:, 0] > 0)


def funnel() -> Truth:
    pm.Normal("x", 0, pt.exp(pm.Normal("v", 0, 3) / 2), shape=9)
    edges = np.array([-6, -3, 0, 3, 6])
    masses = np.diff(ndtr(edges / 3), prepend=0, append=1)
    return Truth(masses, lambda draws: np.searchsorted(edges, draws["v"]))


def eggbox() -> Truth:
    x = pm.Uniform("x", 0, 10 * np.pi, shape=2)
    pm.Potential("eggs", (2 + pt.cos(x[0] / 2) * pt.cos(x[1] / 2)) ** 5)
    # A mode is wherever both indices are even or both odd; an edge cuts it in half.
    kept = np.array([0.5, 1, 1, 1, 1, 0.5])
    masses = np.outer(kept, kept) * (np.add.outer(np.arange(6), np.arange(6)) % 2 == 0)
    return Truth(masses.ravel() / masses.sum(), lambda d: np.rint(d["x"] / (2 * np.pi)) @ [6, 1])


def shells(size: int) -> Truth:
    x, centre = pm.Uniform("x", -6, 6, shape=size), 3.5 * np.eye(size)[0]
    radii = [pt.sqrt(((x - shell_centre) ** 2).sum()) for shell_centre in (centre, -centre)]
    pm.Potential("shells", pt.logaddexp(*(-(((r - 2) / 0.1) ** 2) / 2 for r in radii)))
    return Truth(np.full(4, 0.25), lambda draws: (draws["x"][:, :2] > 0) @ [2, 1])


def two_normals(size: int, narrow: float) -> Truth:
    """A unit normal with 70% of the mass and a narrower one, at random locations in a box."""
    centres = np.random.default_rng(size).uniform(-5, 5, (2, size))
    x = pm.Uniform("x", -10, 10, shape=size)
    parts = [
        np.log(weight) + pm.logp(pm.Normal.dist(centre, sd), x).sum()
        for weight, centre, sd in zip((0.7, 0.3), centres, (1, narrow), strict=True)
    ]
    pm.Potential("normals", pt.logaddexp(*parts))
    reach = narrow * st.chi(size).isf(1e-5)
    return Truth(
        np.array([0.7, 0.3]), lambda d: np.linalg.norm(d["x"] - centres[1], axis=1) < reach
    )


def needle(basin: float, mixture: bool) -> Truth:
    """Half of the mass in a mode whose basin is a fraction `basin` of a flat square.

    Written as a `mixture`, it gets the full search. Otherwise the initial search must find it.
    """
    x, sd = pm.Uniform("x", shape=2), np.sqrt(basin / 100)
    for _ in range(20):  # the mode is above the floor within a squared radius of -2 log(2 pi sd^2)
        sd = np.sqrt(basin / np.pi / (-2 * np.log(2 * np.pi * sd**2)))
    centre = np.array([0.37, 0.81])
    join = pt.logaddexp if mixture else pt.maximum
    pm.Potential("needle", join(0, pm.logp(pm.Normal.dist(centre, sd), x).sum()))
    rim = 2 * np.pi * sd**2
    masses = np.array([1 - basin + mixture * rim, 1 - rim + mixture * basin])
    radius = np.sqrt(basin / np.pi)
    return Truth(masses / masses.sum(), lambda d: np.linalg.norm(d["x"] - centre, axis=1) < radius)


def padded_needle(basin: float, grouped: bool) -> Truth:
    """A needle beside 70 other coordinates, so that pilot chains run."""
    values = pm.Normal("values", 0, pm.HalfNormal("sd"), shape=70)
    y = np.random.default_rng(0).normal(0, 1.5, 70)
    pm.Normal("y", values if grouped else values + pt.tanh(values.mean()), observed=y)
    return needle(basin, mixture=False)


CASES: dict[str, Callable[[], Truth]] = {
    "frequency": frequency,
    "frequency-long": partial(frequency, 1000),
    "spike": spike_in_a_slab,
    "signs": many_signs,
    "category": distant_category,
    "indicator": model_indicator,
    "mirror": label_switching,
    "funnel": funnel,
    "eggbox": eggbox,
    "shells-2": partial(shells, 2),
    "shells-10": partial(shells, 10),
    "normals-10": partial(two_normals, 10, 0.5),
    "normals-20": partial(two_normals, 20, 0.7),
    "normals-20-narrow": partial(two_normals, 20, 0.5),
    **{f"needle-1e-{power}": partial(needle, 10.0**-power, True) for power in range(3, 7)},
    **{f"plain-needle-1e-{power}": partial(needle, 10.0**-power, False) for power in range(1, 5)},
    **{
        f"{name}-needle-1e-{power}": partial(padded_needle, 10.0**-power, name == "grouped")
        for name in ("grouped", "large")
        for power in range(1, 5)
    },
}


def flatten_draws(posterior: object) -> Draws:
    arrays = {name: np.asarray(array) for name, array in posterior.data_vars.items()}
    return {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}


def sample_ours(model: pm.Model, seed: int, effort: float = 1) -> tuple[Draws, bool]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        idata = cs.sample(model=model, random_seed=seed, cores=1, quiet=True, search_effort=effort)
    return flatten_draws(idata.posterior), any(
        warning.category is cs.ConvergenceWarning for warning in caught
    )


def sample_smc(model: pm.Model, seed: int) -> tuple[Draws, bool]:
    """It warns by PyMC's own rule: an R-hat over 1.01 between its two populations."""
    options = {"chains": 2, "cores": 1, "progressbar": False, "compute_convergence_checks": False}
    idata = pm.sample_smc(2000, model=model, random_seed=seed, **options)
    rhat = max(float(array.max()) for array in az.rhat(idata.posterior).data_vars.values())
    return flatten_draws(idata.posterior), rhat > 1.01


def sample_dynesty(model: pm.Model, seed: int) -> tuple[Draws, bool]:
    """Run its defaults, on models with uniform or fixed normal priors and our compiled density."""
    from dynesty import NestedSampler

    target = Target.from_model(model)
    uniform = np.zeros(target.size, bool)
    centre, sd = np.zeros((2, target.size))
    for variable in target.variables:
        uniform[variable.columns] = variable.transformed
        if not variable.transformed:
            parameters = variable.rv.owner.op.dist_params(variable.rv.owner)
            centre[variable.columns], sd[variable.columns] = (part.eval() for part in parameters)

    def log_likelihood(cube: np.ndarray) -> float:
        normals = ndtri(cube)
        log_prior = np.where(uniform, np.log(cube * (1 - cube)), -(normals**2) / 2).sum()
        return target.log_density(point(cube)[None])[0] - log_prior

    def point(cube: np.ndarray) -> np.ndarray:
        return np.where(uniform, np.log(cube / (1 - cube)), centre + sd * ndtri(cube))

    rng = np.random.default_rng(seed)
    sampler = NestedSampler(log_likelihood, lambda cube: cube, target.size, rstate=rng)
    with warnings.catch_warnings():  # they are about efficiency, never about a missed mode
        warnings.simplefilter("ignore")
        sampler.run_nested(print_progress=False)
    return target.constrain(point(sampler.results.samples_equal(rng))), False


SAMPLERS = {
    "ours": sample_ours,
    "ours-10": partial(sample_ours, effort=10),
    "smc": sample_smc,
    "dynesty": sample_dynesty,
}
_NOT_FOR_DYNESTY = {"spike", "funnel", "category", "indicator"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=["ours"])
    arguments = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    print("| Case | Sampler | Right | Right, warns | Wrong, warns | Silently wrong | CPU seconds |")
    print("|---|---|---|---|---|---|---|")
    for case in arguments.cases:
        with pm.Model() as model:
            truth = CASES[case]()
        for name in arguments.samplers:
            if name == "dynesty" and case in _NOT_FOR_DYNESTY:
                continue
            counts, seconds = np.zeros(4, int), []
            for seed in range(arguments.seeds):
                start = time.process_time()
                draws, warned = SAMPLERS[name](model, seed)
                seconds.append(time.process_time() - start)
                counts[int(warned) if truth.is_matched_by(draws) else 3 - warned] += 1
            cells = " | ".join(map(str, counts))
            print(f"| {case} | {name} | {cells} | {np.median(seconds):.2f} |", flush=True)


if __name__ == "__main__":
    main()
