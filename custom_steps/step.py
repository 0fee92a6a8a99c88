"""The PyMC step method."""

import pickle
import warnings
from typing import Any

import numpy as np
import pymc as pm
from pymc.step_methods.compound import BlockedStep, Competence, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_random_generator

from custom_steps.audit import check_modes
from custom_steps.bambi_models import get_inner_model
from custom_steps.chain import Chain, ChainState
from custom_steps.driver.checks import check_funnel_coverage
from custom_steps.errors import ConvergenceWarning, DensityWarning, check_target_accept
from custom_steps.exploration.verdict import ModeCheck
from custom_steps.planning.plan import SamplerPlan, log_plan
from custom_steps.sampler import Proposals, Sampler, find_variables
from custom_steps.search.searcher import ModeSearcher, check_search_effort
from custom_steps.starts import check_start, create_step_start
from custom_steps.target import Target
from custom_steps.target.plain_form import get_original_model
from custom_steps.warmup import WarmupOptions, warm_up

Point = dict[str, np.ndarray]

_MAX_STORED_DRAWS = 4000


# In a compound step PyMC renames its own statistics to these keys, and drops one of two duplicates.
# Under "mean_tree_accept" the steps' rates are stacked. "mh_lp" is the density after this step.
_COMPOUND_STATISTIC_NAMES = {
    "acceptance_rate": "mean_tree_accept",
    "lp": "mh_lp",
    "energy": "mh_energy",
}


@dataclass_state
class MetropolisHastingsState(StepMethodState):
    """The contents of `MetropolisHastings.sampling_state`."""

    tune: bool
    _pickled_chain: bytes


class MetropolisHastings(BlockedStep):
    """A Metropolis-Hastings step for `pm.sample`, alone or beside other step methods.

    Parameters
    ----------
    vars
        The variables to sample; all of the model's by default. A proposal sees them in this order.
    proposal
        A proposal, or a mapping from variables to proposals. The default needs no settings: it
        depends on the model's structure, as in `sample`.
    target_accept
        The acceptance rate to which HMC tunes its step size, on any route that uses HMC. A higher
        one gives fewer divergences. Other kernels have no such setting, and ignore it.
    search_effort
        A multiplier, from 1 to 1,000, of the budget of the search for separated modes.
    model
        The model, if not the one in context. For a Bambi model, pass the step to its ``fit``.
    rng
        A seed or generator, for use outside `pm.sample`, which gives each chain its own.
    """

    name = "metropolis_hastings"
    _state_class = MetropolisHastingsState

    def __init__(
        self,
        vars: Any = None,
        proposal: Proposals = None,
        *,
        target_accept: float | None = None,
        search_effort: float = 1,
        model: pm.Model | None = None,
        rng: Any = None,
        blocked: bool = True,
        initial_point: Point | None = None,
        compile_kwargs: dict[str, Any] | None = None,
    ) -> None:
        check_search_effort(search_effort)
        check_target_accept(target_accept)
        self._search_effort, self._target_accept = search_effort, target_accept
        self.plan: SamplerPlan | None = None
        """The plan of the latest chain that this process has started."""
        target = Target.from_model(get_inner_model(model))
        variables = target.variables if vars is None else find_variables(target, vars)
        self._model, self._proposal = get_original_model(target.model), proposal
        values = {value.name: value for value in self._model.value_vars}
        self.vars = [values[variable.value_name] for variable in variables]
        self._sampler: Sampler | None = Sampler(target, proposal, self.vars)
        renamed = _COMPOUND_STATISTIC_NAMES if len(variables) < len(target.variables) else {}
        self._statistics = [renamed.get(name, name) for name in self._sampler.get_statistic_names()]
        dtypes = {name: bool if name == "diverging" else np.float64 for name in self._statistics}
        self.stats_dtypes = [dtypes]
        self.stats_dtypes_shapes: dict[str, Any] = {
            name: (dtype, []) for name, dtype in dtypes.items()
        }
        size = sum(variable.size for variable in variables if not variable.discrete)
        adaptation = self._sampler.kernel.adaptation
        adaptive_steps = min(1400 + 200 * size, adaptation.max_tuning_steps)
        self.default_tune_steps = adaptive_steps if adaptation.learns else 1000
        self.setup_chain(get_random_generator(rng), self.default_tune_steps, 0)

    def __new__(cls, vars: Any = None, *args: Any, **kwargs: Any) -> Any:
        # BlockedStep.__new__ would treat vars=None as a variable.
        all_variables = pm.modelcontext(get_inner_model(kwargs.get("model"))).value_vars
        return super().__new__(cls, all_variables if vars is None else vars, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # Compiled code is not pickled; a new process loads it from the disk cache.
        return {
            **vars(self),
            "_sampler": None,
            "_chain": None,
            "_density": None,
            "_mode_check": None,
        }

    @staticmethod
    def competence(var: Any, has_grad: bool) -> Competence:
        return Competence.COMPATIBLE

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Reset all per-chain state."""
        super().setup_chain(rng, tune, draws)
        self.tune, self._tune_steps = tune > 0, tune
        self._chain: Chain | None = None
        self._saved: ChainState | None = None
        self._density: Any = None
        self._last_value_bytes: list[bytes] = []
        """The bytes of each value of the point that the last step returned."""
        self._was_tuning, self._warned_of_nan = True, False
        self._mode_check: ModeCheck | None = None
        self._draws, self._remaining_draws = draws, draws
        self._stored_draws: list[tuple[np.ndarray, float]] = []
        """A subset of the draws, with their log densities, for the check after the last draw."""

    @property
    def _pickled_chain(self) -> bytes:
        return pickle.dumps(
            (self._saved, self._tune_steps, self._last_value_bytes, self._was_tuning)
        )

    @_pickled_chain.setter
    def _pickled_chain(self, pickled: bytes) -> None:
        self._saved, self._tune_steps, self._last_value_bytes, self._was_tuning = pickle.loads(
            pickled
        )
        self._chain = self._density = None

    def stop_tuning(self) -> None:
        """Freeze the kernel's parameters."""
        self.tune, self._tune_steps = False, 0

    def step(self, point: Point) -> tuple[Point, list[dict[str, float]]]:
        """Take one step from `point`."""
        # This runs for every draw, where one microsecond is a tenth of the total cost.
        chain = self._chain or self._start_chain(point)
        target = chain.target
        target.refresh()
        if target.density is not self._density and self._sampler and self._sampler.is_outdated():
            self._tune_steps = max(0, (chain.saved.tune or 0) - chain.saved.steps)
            self._saved, self._density, self._was_tuning = None, None, True
            chain = self._start_chain(point)
        state = chain.saved.state
        if self.tune != self._was_tuning:
            self._was_tuning = self.tune
            if not self.tune:
                chain.stop_tuning()
        # Compare values: another step may have changed them, even in place.
        value_bytes = [np.asarray(point[name]).tobytes() for name in self._value_names]
        if target.density is not self._density or value_bytes != self._last_value_bytes:
            self._synchronize(chain, point)

        batch, row = chain.advance(1)
        statistics = dict(zip(self._statistics, batch.trace.statistics[row].tolist(), strict=False))
        if statistics["nan_density"] and not (self._warned_of_nan or chain.saved.tuning):
            self._warned_of_nan = True
            warnings.warn(
                "The model's log density is NaN at some candidates, which are rejected and "
                "counted in sample_stats['nan_density']. The posterior excludes that region.",
                DensityWarning,
                stacklevel=2,
            )
        new_point, position = dict(point), state.position.copy()
        for index, name, columns, shape, dtype in self._layout:
            value = position[columns] if shape is None else position[columns].reshape(shape)
            new_point[name] = value = value if dtype is None else value.astype(dtype)
            value_bytes[index] = value.tobytes()
        self._last_value_bytes = value_bytes
        if self._mode_check and not self.tune:
            self._store_draw(self._mode_check, chain, position, state.log_density[0])
        return new_point, [statistics]

    def _store_draw(
        self, mode_check: ModeCheck, chain: Chain, position: np.ndarray, log_density: float
    ) -> None:
        """Store a subset of the draws and, after the last, warn of any missed posterior mass."""
        self._remaining_draws -= 1
        if not self._remaining_draws % (1 + self._draws // _MAX_STORED_DRAWS):
            self._stored_draws.append((position, log_density))
        if self._remaining_draws <= 0:
            points, log_densities = map(np.array, zip(*self._stored_draws, strict=True))
            self._mode_check, self._stored_draws = None, []
            target, iter_active = chain.target, chain.kernel.iter_active
            kernels = iter_active(chain.saved.parameters)
            if not mode_check.is_made and mode_check.searcher.effort > 1:
                mode_check = check_modes(target, points, self.rng, mode_check.searcher)
            if warning := mode_check.get_warning(points) or check_funnel_coverage(
                mode_check, kernels, points, log_densities
            ):
                warnings.warn(warning, ConvergenceWarning, stacklevel=3)

    def _synchronize(self, chain: Chain, point: Point) -> None:
        """Update `chain` after a change of `point` or of the data since the last step."""
        target = chain.target
        # The first step starts from the position that the mode search chose.
        position = target.ravel(point) if self._last_value_bytes else chain.saved.state.position
        if self._density is not None and target.density is not self._density:
            chain.follow_data()
            self._mode_check = None
        self._density = target.density
        chain.move_to(position, check_start(target, position))

    def _start_chain(self, point: Point) -> Chain:
        target = Target.from_model(self._model)
        if (
            self._sampler is None
            or self._sampler.target is not target
            or self._sampler.is_outdated()
        ):
            if self._sampler is not None and self._sampler.target is target:
                self._saved = None
            self._sampler = Sampler(target, self._proposal, self.vars)
        self._value_names = [variable.value_name for variable in target.variables]
        self._layout = [
            (
                self._value_names.index(variable.value_name),
                variable.value_name,
                variable.columns if variable.value_shape else (variable.columns.start, ...),
                variable.value_shape if len(variable.value_shape) > 1 else None,
                None if variable.value.dtype == "float64" else np.dtype(variable.value.dtype),
            )
            for variable in find_variables(target, self.vars)
        ]
        if self._saved is None:
            start = create_step_start(
                target, target.ravel(point), find_variables(target, self.vars), self.rng
            )
            searcher = ModeSearcher(self._search_effort, self._tune_steps + self._draws)
            options = WarmupOptions(self._tune_steps, target_accept=self._target_accept)
            warmup = warm_up(self._sampler, [self.rng], *start, searcher, options)
            (self._saved,) = warmup.chains
            if self._draws and warmup.plan != self.plan:
                log_plan(warmup.plan, self._sampler.kernel.iter_active(self._saved.parameters))
            self.plan = warmup.plan
            is_checked = warmup.mode_check.mode_set or searcher.results or searcher.effort > 1
            self._mode_check = warmup.mode_check if is_checked and self._draws else None
        self._chain = Chain(self._sampler.kernel, self._saved)
        return self._chain
