"""The target that the samplers, the evidence estimators and the sampler tests share."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import CholeskyCovPacked
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, ancestors
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan

from custom_steps.internals.routines import Routine
from custom_steps.target.caching import cache_on_owner
from custom_steps.target.coordinates import Coordinates, Variable
from custom_steps.target.density import Density, evaluate_log_densities
from custom_steps.target.forward import Prior, make_initial_point_function
from custom_steps.target.gradient import Gradient
from custom_steps.target.graphs import (
    CompiledGraph,
    DataMonitor,
    NumpyFunction,
    compilation_lock,
    get_data,
)
from custom_steps.target.plain_form import get_model_cache, get_plain_model
from custom_steps.target.reference import ReferenceDensity, ReferenceValue
from custom_steps.target.rewrites.cancellation import guard_terms
from custom_steps.target.rewrites.glm import Regression, bind_likelihood_kernel
from custom_steps.target.rewrites.options import ALL_REWRITES, FALLBACKS, RewriteOptions
from custom_steps.target.rewrites.sufficient_statistics import sum_terms
from custom_steps.target.supports import find_finite_range
from custom_steps.target.threads import run_in_batches

SATURATION_LIMIT = 30.0
"""Within this distance of zero, no elementwise transform rounds a value onto its bound."""
# PyMC's LKJ density subtracts sums of squares, which loses a small row beside a large one.
_CHOLESKY_SATURATION_LIMIT = 5.0
_BATCH_ELEMENTS = 2**16
# Reading this many elements takes a few milliseconds, and starting a thread a tenth of one.
_MIN_THREADED_ELEMENTS = 2**23
_LARGE_DATA_ELEMENTS = 2**20
_TEST_POINT_SCALES = 0.05, 0.5, 0.5, 0.001  # Standard deviations around the initial point.
_TEST_POINT_COUNT = 3


class Target(Coordinates):
    """A model's joint log density on the unconstrained scale, Jacobians and constants included.

    Use `Target.from_model`, which compiles each model once. The compiled density is compared with
    PyMC's unoptimised one, and is compiled again with fewer rewrites if they differ.

    Attributes
    ----------
    model
        The model without named dimensions.
    initial_point
        PyMC's initial point, as a function of a seed.
    pymc_terms
        PyMC's unsummed log density of each variable and Potential.
    rewrites
        The rewrites in effect.
    terms
        The values of `pymc_terms`, guarded against cancellation.
    regressions
        The likelihoods that the GLM kernel evaluates, by observed variable.
    calls_python
        Whether evaluating the density needs the GIL.
    reference_values
        The finite values of the reference density at the test points, for the current data.
    """

    def __init__(self, model: pm.Model) -> None:
        if not model.free_RVs:
            raise ValueError("The model has no free variables to sample")
        self._is_valid = True
        self.initial_point = make_initial_point_function(model, {})
        point = self.initial_point(0)
        super().__init__(model, point)
        self._set_origin(point)
        # With a static length, no shape checks are compiled, which would take a second.
        self.vector = pt.vector("point", dtype="float64", shape=(self.size,))
        sources = [*model.basic_RVs, *model.potentials]
        self.pymc_terms = dict(zip(sources, model.logp(sources, sum=False), strict=True))

        self._ranges = {v: ends for v in self.variables if (ends := find_finite_range(v, model))}
        bounds = [pt.as_tensor(bound) for ends in self._ranges.values() for bound in ends]
        bounds = self.substitute_vector(bounds, self.vector) if bounds else []
        self._evaluate_bounds = NumpyFunction([self.vector], bounds) if bounds else None
        self._saturation_limits = np.full(self.size, np.inf)
        self.discrete = np.zeros(self.size, bool)
        for variable in self.variables:
            self.discrete[variable.columns] = variable.discrete
            if variable.transformed:
                is_cholesky = isinstance(variable.transform, CholeskyCovPacked)
                limit = _CHOLESKY_SATURATION_LIMIT if is_cholesky else SATURATION_LIMIT
                self._saturation_limits[variable.columns] = limit

        # A custom density or transform can read data that are not an input of any variable.
        observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
        graphs = [*sources, *observations, *self.pymc_terms.values()]
        self._data_monitor = DataMonitor(graphs)
        initvals = [x for x in model.rvs_to_initial_values.values() if hasattr(x, "owner")]
        self._origin_monitor = DataMonitor([*model.free_RVs, *initvals, *self.expressions.values()])
        # A constant shares memory with the user's array, and may have been folded into others.
        self._constant_monitor = DataMonitor([*graphs, *model.deterministics], Constant)
        self.reference_values: list[ReferenceValue] = []
        self._compile(ALL_REWRITES)
        self._verify_or_fall_back()

    @classmethod
    def from_model(cls, model: pm.Model | None = None) -> Target:
        """Return the target of `model`, or of the model in context, bound to the current data."""
        with compilation_lock():
            model = get_plain_model(pm.modelcontext(model))
            cache = get_model_cache(model)
            if cache.target is None or not cache.target._revalidate():
                cache.target = cls(model)
            return cache.target

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle recurses along a graph, unless it has already stored each node's inputs.
        nodes = list(toposort([*self.model.named_vars.values()]))
        return _restore_target, (nodes, self.model)

    def _compile(self, rewrites: RewriteOptions) -> None:
        model, vector, self.rewrites = self.model, self.vector, rewrites
        self.terms = list(self.pymc_terms.values())
        if rewrites.guard_cancellation:
            self.terms = guard_terms(self.terms, model.continuous_value_vars)
        self.regressions = {
            rv: regression
            for rv in model.observed_RVs
            if rewrites.fast_paths and (regression := Regression.from_rv(rv, self, vector))
        }
        pairs = zip(self.pymc_terms, self.terms, strict=True)
        remaining = {source: term for source, term in pairs if source not in self.regressions}
        terms = self.substitute_vector(list(remaining.values()), vector)
        self.graph_terms = dict(zip(remaining, terms, strict=True))
        """The `terms` that are not in `regressions`, as functions of `vector`."""
        total = sum_terms(terms, {vector: (self.size,)}, vector, rewrites)
        self._kernel_inputs = [x for glm in self.regressions.values() for x in glm.outputs]
        self._graph = CompiledGraph(vector, [total, *self._kernel_inputs], rewrites)
        self.calls_python = self._graph.calls_python
        self._bind_data()

    def _verify_or_fall_back(self) -> None:
        """Compile with fewer rewrites until the density equals PyMC's at the test points."""
        self.reference = ReferenceDensity(self, list(self.pymc_terms.values()), self.calls_python)
        self._is_reference_usable = True
        if self._matches_reference(1 if self._is_reference_slow() else _TEST_POINT_COUNT):
            return
        rewritten = self._evaluate_test_points()
        for rewrites in FALLBACKS:
            self._compile(rewrites)
            if self.reference.matches(self._evaluate_point, self.reference_values):
                break
        else:
            self._is_reference_usable = False
            if np.allclose(rewritten, self._evaluate_test_points(), rtol=1e-9):
                # The difference lies between PyTensor's own backends, not in the rewrites.
                self._compile(ALL_REWRITES)
                self.reference_values = []
                return
        logging.getLogger("pymc.hastings").warning(
            "The optimised log density differs from PyMC's, so a slower form of it is used."
        )

    def _is_reference_slow(self) -> bool:
        graphs = list(ancestors(self.pymc_terms.values()))
        data_size = sum(
            np.size(get_data(x)) for x in graphs if isinstance(x, Constant | SharedVariable)
        )
        has_scan = any(x.owner and isinstance(x.owner.op, Scan) for x in graphs)
        return self.calls_python or has_scan or data_size > _BATCH_ELEMENTS

    def _matches_reference(self, point_count: int) -> bool:
        self.reference_values = self.reference.evaluate(self._iter_test_points(), point_count)
        self._verified_density = self.density
        return self.reference.matches(self._evaluate_point, self.reference_values)

    def _iter_test_points(self) -> Iterator[np.ndarray]:
        """Yield points near the initial one. The third has random discrete values."""
        rng = np.random.default_rng(0)
        for index, scale in enumerate(_TEST_POINT_SCALES):
            point = self.origin + np.where(self.discrete, 0, scale * rng.normal(size=self.size))
            uniform = self.lower + np.floor(self.period * rng.random(self.size))
            is_random = self.discrete & (self.period > 0) & (index == 2)
            yield self._wrap_angles(np.where(is_random, uniform, point))

    def _evaluate_point(self, point: np.ndarray) -> float:
        return self.log_density(point[None])[0]

    def _evaluate_test_points(self) -> np.ndarray:
        return self.evaluate_or_neg_inf(np.array([value.point for value in self.reference_values]))

    def _revalidate(self) -> bool:
        """Bind to the current data, or return False if the target must be compiled again."""
        self._is_valid = self._is_valid and not self._constant_monitor.poll_changes()
        if self._is_valid and self._origin_monitor.poll_changes():
            point = self.initial_point(0)
            self._is_valid = all(point[v.value_name].shape == v.value_shape for v in self.variables)
            if self._is_valid:
                self._set_origin(point)
        if self._is_valid:
            self.refresh(subsample=False)
            if self._is_reference_usable and self._verified_density is not self.density:
                self._is_valid = self._matches_reference(1)
        return self._is_valid

    def _set_origin(self, point: Mapping[str, np.ndarray]) -> None:
        self.origin = np.nan_to_num(self.ravel(point), posinf=0, neginf=0)
        self._interior = self._to_constrained(self.origin[None])

    def refresh(self, subsample: bool = True) -> None:
        """Follow `pm.set_data`. If any data have changed, `density` becomes a new object."""
        if self._data_monitor.poll_changes(subsample):
            self._bind_data()

    def _bind_data(self) -> None:
        self.lower, self.period = np.zeros((2, self.size))
        bounds = self._evaluate_bounds(self.origin) if self._evaluate_bounds else []
        for variable, lower, period in zip(self._ranges, bounds[::2], bounds[1::2], strict=True):
            self.lower[variable.columns] = np.broadcast_to(lower, variable.shape).ravel()
            self.period[variable.columns] = np.broadcast_to(period, variable.shape).ravel()
        graph, regressions = self._graph.routine(), list(self.regressions.values())
        kernel = bind_likelihood_kernel(regressions) if regressions else Routine(0)
        self.density = Density(
            *(graph.address, graph.floats, graph.ints),
            *(kernel.address, kernel.floats, kernel.ints),
            *(self.lower, self.period, self._saturation_limits),
        )

    @property
    def has_large_data(self) -> bool:
        """Whether one evaluation takes much longer than the rest of a step."""
        density = self.density
        return density.kernel_floats.size + density.graph_floats.size > _LARGE_DATA_ELEMENTS

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Evaluate each row of `points`: -inf outside the support, NaN where the model is NaN."""
        points = np.require(points, float, ["C", "W"])
        if points.ndim != 2 or points.shape[1] != self.size:
            raise ValueError(f"Expected points of shape (n, {self.size}), not {points.shape}")
        results, density = np.empty(len(points)), self.density
        kernel_size, graph_size = density.kernel_floats.size, density.graph_floats.size
        output_count = density.kernel_ints[0] if density.kernel else 1
        # A batch is short enough to stay in the CPU cache, and for Ctrl-C to be handled promptly.
        point_cost = max(output_count * 16, kernel_size // 2**14, graph_size // 8)
        batch_size = 1 if self.calls_python else max(1, _BATCH_ELEMENTS // point_cost)
        is_expensive = len(points) * (kernel_size + graph_size) > _MIN_THREADED_ELEMENTS

        def evaluate_rows(rows: slice) -> None:
            try:
                evaluate_log_densities(density, points[rows], results[rows])
            except Exception as error:
                if len(points[rows]) > 1:  # Find the point that raises.
                    for point in points[rows]:
                        self.log_density(point[None])
                self.annotate_error(error, points[rows.start])
                raise

        use_threads = is_expensive and not self.calls_python
        run_in_batches(evaluate_rows, len(points), batch_size, use_threads)
        return results

    def get_gradient(self, variables: Sequence[Variable]) -> Gradient:
        """Return the gradient with respect to `variables`, which is compiled on first use."""
        return self._build_gradient(*variables)

    @cache_on_owner
    def _build_gradient(self, *variables: Variable) -> Gradient:
        terms = {source: self.pymc_terms[source] for source in self.graph_terms}
        return Gradient(self, variables, terms, self._kernel_inputs, self.vector, self.rewrites)

    def evaluate_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density and its gradient at `point`.

        The gradient is zero in discrete coordinates, and NaN where the density is not finite. The
        first call compiles it, or raises a ValueError that names the Op without a gradient.
        """
        routine = self.get_gradient(self.variables).routine(self.density)
        points = np.asarray(point, float)[None]
        log_density = float(self.log_density(points)[0])
        if not np.isfinite(log_density):
            return log_density, np.full(self.size, np.nan)
        return log_density, routine.map(points, self.size)[0]

    def evaluate_or_neg_inf(
        self, points: np.ndarray, log_density: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> np.ndarray:
        """Evaluate `points` that a chain may never visit, with -inf where evaluation fails.

        Failures are NaN, +inf, a singular matrix and an exception from the user's Python code.
        A chain that does reach such a point reports it. `log_density` replaces the target's own
        density with one that is derived from it.
        """
        try:
            values = (log_density or self.log_density)(points)
        except Exception as error:
            if not (self.calls_python or isinstance(error, np.linalg.LinAlgError)):
                raise
            if len(points) == 1:
                return np.array([-np.inf])
            halves = np.array_split(points, 2)
            return np.concatenate([self.evaluate_or_neg_inf(half, log_density) for half in halves])
        return np.where(values < np.inf, values, -np.inf)

    def draw_prior(
        self, rng: np.random.Generator, count: int, variables: Sequence[Variable], point: np.ndarray
    ) -> np.ndarray:
        """Return the finite rows among `count` prior draws of `variables`, given `point`."""
        try:
            draws = self.get_prior(variables).draw(rng, count, point)
        except NotImplementedError, np.linalg.LinAlgError:  # The prior is improper or singular.
            return np.empty((0, sum(prod(variable.value_shape) for variable in variables)))
        return draws[np.isfinite(draws).all(axis=1)]

    def annotate_error(self, error: BaseException, point: np.ndarray) -> None:
        """Add a note to `error` with the parameter values at `point`."""
        error.add_note(f"This happened at {self.format_point(point)}")

    def get_prior(self, variables: Sequence[Variable]) -> Prior:
        """Return the prior of `variables`, given the other variables."""
        return self._build_prior(*variables)

    @cache_on_owner
    def _build_prior(self, *variables: Variable) -> Prior:
        return Prior(self, variables)


def _restore_target(_nodes: object, model: pm.Model) -> Target:
    return Target.from_model(model)
