"""Windowed adaptation of HMC's mass matrix, step size and integration time.

The chains first adapt together in short stages, so that the cost is shared. After that, a chain
adapts separately only from a window with more draws than the last stage had.
"""

from dataclasses import dataclass
from math import ceil
from typing import Protocol

import numpy as np

from custom_steps.adaptation.base import Adaptation
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.hmc_parameters import (
    LEAPFROG_COUNT_COLUMN,
    LENGTH_SCALE_COLUMN,
    STEP_SIZE_COLUMN,
    HmcAdaptationState,
    HmcParameters,
)
from custom_steps.adaptation.window import Window
from custom_steps.approximations.mass_matrix import MassMatrix, fit_mass_matrix
from custom_steps.internals.routines import BoundFunction
from custom_steps.runtime.loop import STATISTICS, Loop, Trace
from custom_steps.runtime.state import State
from custom_steps.spaces.space import Space, Workspace
from custom_steps.target.threads import get_blas_controller, run_in_batches

MAX_RETRIES = 5  # Follows a funnel's neck to 1/32 of the typical width.


@dataclass(frozen=True)
class HmcOptions:
    """The settings of an `HmcAdaptation`."""

    target_accept: float = 0.88
    """Above the usual 0.65 to 0.8, since a delayed-rejection stage costs several trajectories."""
    langevin_target_accept: float = 0.574
    """Optimal for a single step (Roberts and Rosenthal 1998)."""
    stage_draws: tuple[int, ...] = (20, 20, 20, 40, 40, 80, 120, 200, 300, 500, 800, *[1200] * 3)
    """Of all chains together. Early mass matrices are poor, so they are soon replaced."""
    min_stage_steps: int = 5
    max_stage_elements: int = 2**21
    settled_draws: int = 200
    settled_ess: float = 40
    settled_improvement: float = 1.15
    """Tuning ends with a stage of that many draws and ESS that improves the fit by less."""
    max_leapfrog_count: int = 1_000_000
    """It also ends with the stage or window that exceeds this much work."""
    first_window_length: int = 25
    """After the stages, a chain only has to show that it is in equilibrium."""
    initial_step_size: float = 0.25
    integration_time: float = 2.1
    """A third of the period of a standard normal."""
    integration_time_exponent: float = 0.75
    """The power of the mass matrix's divergence that multiplies it. The widest direction grows
    with the power 0.5 if all directions are alike, and faster otherwise."""
    step_count_range: tuple[int, int] = (16, 1024)
    """The cap on the leapfrog steps in the first stage, and finally (as for NUTS)."""
    max_trajectory_count: int = 16
    coordinates_per_trajectory: int = 16
    """Several trajectories in a step avoid storing similar draws, which matters for wide ones."""
    reuse_stage_draws: tuple[int, int] = (40, 120)
    max_reused_divergence_ratio: float = 1.3
    """An earlier run's mass matrix gets a burn-in and a test of so many draws on the new data. It
    is kept unless a refit to them is better by this factor."""
    long_lag: int = 5
    boundary_length_scale: float = 0.9
    """A smaller length scale means that the boundary of the support shapes the posterior."""


_DEFAULT_OPTIONS = HmcOptions()


class FixedHmcParameters(Adaptation):
    """Keeps the `step_sizes` that the user gave."""

    def __init__(self, step_sizes: np.ndarray, step_count: int) -> None:
        mass_matrix = MassMatrix.from_scales(step_sizes)
        self._state = HmcAdaptationState(HmcParameters(mass_matrix, 1.0, step_count))

    def init(self, context: WarmupContext) -> HmcAdaptationState:
        return self._state


class TunableKernel(Protocol):
    """The part of an HMC kernel that its adaptation runs."""

    space: Space
    info_width: int

    def bind(self, parameters: HmcAdaptationState, workspace: Workspace) -> BoundFunction: ...


class HmcAdaptation(Adaptation):
    """Adapts the parameters of `kernel`. Its mean `step_count` is adapted if it is None.

    `target_accept` takes precedence over that of the run, and that over the one in `options`.
    """

    learns = True
    max_tuning_steps = 1000

    def __init__(
        self,
        kernel: TunableKernel,
        step_count: int | None,
        target_accept: float | None = None,
        options: HmcOptions = _DEFAULT_OPTIONS,
    ) -> None:
        self._kernel, self._space = kernel, kernel.space
        self._step_count, self._target_accept, self._options = step_count, target_accept, options

    def init(self, context: WarmupContext) -> HmcAdaptationState:
        state = self._create_initial_state(context)
        if not context.tunes:
            return self.finalize(state)
        context.report_phase("Adapting HMC")
        state, positions = self._run_stages(state, context)
        context.positions[~context.pinned] = positions[~context.pinned]
        return state

    def reuse(self, context: WarmupContext, previous: HmcAdaptationState) -> HmcAdaptationState:
        options, target = self._options, self._space.block.target
        tuned = previous.current._replace(target_accept=self._get_target_accept(context))
        if not context.tunes:
            return self.finalize(HmcAdaptationState(tuned))
        context.report_phase("Adapting HMC")
        state = HmcAdaptationState(tuned._replace(trajectory_count=1))
        chains = self._create_chains(context.positions)
        for draws in options.reuse_stage_draws:
            step_count = max(ceil(draws / len(chains)), options.min_stage_steps)
            positions, info = self._run_chains(state, chains, context, step_count)
        if context.deadline.expired:
            return HmcAdaptationState(tuned)
        context.positions[~context.pinned] = positions[~context.pinned, -1]
        calibrated = _calibrate_step_size(tuned, info)
        _, old_divergence, divergence = self._fit_mass_matrix(calibrated, positions)
        if not old_divergence < options.max_reused_divergence_ratio * divergence:
            return self.init(context)
        values = target.log_density(positions.reshape(-1, target.size))
        min_log_density = float(values.min() - np.ptp(values)) if self._space.whole else None
        return HmcAdaptationState(calibrated, calibrated, options.settled_draws, min_log_density)

    def get_first_window_length(self, parameters: HmcAdaptationState) -> int:
        return self._options.first_window_length

    def update(self, parameters: HmcAdaptationState, window: Window) -> HmcAdaptationState:
        if len(window.info) < max(self._options.min_stage_steps, parameters.draw_count):
            return _add_work(parameters, window.info)
        positions = window.positions[None, window.steps.rows]
        return self._refit_parameters(parameters, positions, window.info[None])[0]

    def is_settled(self, parameters: HmcAdaptationState, window: Window) -> bool:
        # A chain at the user's start has yet to reach the region that the stages sampled.
        middle, target = (
            window.positions[None, len(window.positions) // 2],
            self._space.block.target,
        )
        threshold = parameters.min_log_density
        in_equilibrium = threshold is None or target.log_density(middle)[0] > threshold
        is_fitted = parameters.draw_count >= self._options.settled_draws
        return (in_equilibrium and is_fitted) or self._exceeds_budget(parameters)

    def finalize(self, parameters: HmcAdaptationState) -> HmcAdaptationState:
        final = parameters.calibrated or parameters.current
        step_count = self._step_count or self._options.step_count_range[1]
        if self._exceeds_budget(parameters):  # A step then costs about as much as one of NUTS.
            final = final._replace(trajectory_count=1)
        return HmcAdaptationState(final._replace(target_accept=0.0, step_count=step_count))

    def _exceeds_budget(self, state: HmcAdaptationState) -> bool:
        return state.leapfrog_count * self._space.evaluation_cost > self._options.max_leapfrog_count

    def _get_target_accept(self, context: WarmupContext) -> float:
        options = self._options
        default = options.langevin_target_accept if self._step_count == 1 else options.target_accept
        return self._target_accept or context.target_accept or default

    def _create_chains(self, starts: np.ndarray) -> list[State]:
        log_densities = self._space.block.target.log_density(starts)
        return list(map(State.from_position, starts, log_densities, strict=True))

    def _create_initial_state(self, context: WarmupContext) -> HmcAdaptationState:
        options, starts = self._options, context.positions
        scales = 1 / np.sqrt(1 + np.abs(self._evaluate_gradients(starts)).mean(axis=0))
        parameters = HmcParameters(
            MassMatrix.from_scales(scales),
            options.initial_step_size,
            self._step_count or options.step_count_range[0],
            is_whitened=True,
            target_accept=self._get_target_accept(context),
        )
        if not self._step_count:
            parameters = parameters._replace(
                integration_time=options.integration_time, max_retries=MAX_RETRIES
            )
        return HmcAdaptationState(parameters)

    def _run_stages(
        self, state: HmcAdaptationState, context: WarmupContext
    ) -> tuple[HmcAdaptationState, np.ndarray]:
        """Return the adapted state, and the chains' final positions."""
        options, target = self._options, self._space.block.target
        chains = self._create_chains(context.positions)
        max_draws = max(options.settled_draws, options.max_stage_elements // target.size)
        for draws in options.stage_draws:
            draws = min(draws, max_draws)
            step_count = max(ceil(draws / len(chains)), options.min_stage_steps)
            positions, info = self._run_chains(state, chains, context, step_count)
            if context.deadline.expired:  # The stage is incomplete.
                current = state.calibrated or state.current
                return state._replace(current=current), np.array([c.position for c in chains])
            state, is_settled = self._refit_parameters(state, positions, info)
            # Beside other blocks, the stages sample only one of the conditional posteriors.
            if not self._space.whole and draws >= options.settled_draws // 2:
                return state._replace(draw_count=0), positions[:, -1]
            if is_settled or self._exceeds_budget(state):
                break
        values = target.log_density(positions[:, :: 1 + step_count // 25].reshape(-1, target.size))
        state = state._replace(
            current=state.calibrated or state.current,
            min_log_density=float(values.min() - np.ptp(values)),
        )
        return state, positions[:, -1]

    def _evaluate_gradients(self, positions: np.ndarray) -> np.ndarray:
        gradients = self._space.gradients(positions)
        return np.where(np.isfinite(gradients), gradients, 0)

    def _run_chains(
        self,
        state: HmcAdaptationState,
        chains: list[State],
        context: WarmupContext,
        step_count: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Advance every chain; return positions and info, of shape (chains, step_count, ...)."""
        target, random_inputs = self._space.block.target, np.empty((step_count, 0))
        widths = target.size, len(STATISTICS), self._kernel.info_width
        arrays = [np.zeros((len(chains), step_count, width)) for width in widths]
        loops = [
            Loop(self._kernel.bind(state, Workspace(chain, rng, [])), chain)
            for chain, rng in zip(chains, context.rngs, strict=True)
        ]

        def advance_chain(indices: slice) -> None:
            index = indices.start
            trace = Trace(*(array[index] for array in arrays))
            try:
                for row in range(step_count):  # Ctrl-C is handled between rows.
                    if context.deadline.expired:
                        return
                    loops[index].run(random_inputs, trace, row, row + 1)
            except Exception as error:
                target.annotate_error(error, chains[index].candidate[0])
                raise

        run_in_batches(advance_chain, len(chains), 1, not target.calls_python)
        return arrays[0], arrays[2]

    def _get_points(self, positions: np.ndarray) -> np.ndarray:
        """Convert `positions`, of shape (chains, steps, ...), to the coordinates of the space."""
        points = self._space.get_coordinates(positions.reshape(-1, positions.shape[2]))
        return points.reshape(*positions.shape[:2], -1)

    def _fit_mass_matrix(
        self, parameters: HmcParameters, positions: np.ndarray
    ) -> tuple[MassMatrix, float, float]:
        """Return a new mass matrix, the divergence of that of `parameters`, and its own."""
        points = self._get_points(positions)
        gradients = self._evaluate_gradients(positions.reshape(-1, positions.shape[2]))
        hit_boundary = parameters.length_scale < self._options.boundary_length_scale
        with get_blas_controller().limit(limits=1):  # Other chains use the other cores.
            return fit_mass_matrix(
                points, gradients.reshape(points.shape), parameters.mass_matrix, hit_boundary
            )

    def _refit_parameters(
        self, state: HmcAdaptationState, positions: np.ndarray, info: np.ndarray
    ) -> tuple[HmcAdaptationState, bool]:
        """Return the next state, and whether more tuning would gain little."""
        space, options, draws = self._space, self._options, positions.shape[0] * positions.shape[1]
        calibrated = _calibrate_step_size(state.current, info)
        mass_matrix, old_divergence, divergence = self._fit_mass_matrix(calibrated, positions)
        updated, is_settled = calibrated._replace(mass_matrix=mass_matrix), False
        if draws >= options.settled_draws:
            time = _estimate_autocorrelation_time(self._get_points(positions), options.long_lag)
            is_settled = (
                old_divergence < options.settled_improvement * divergence
                and draws > options.settled_ess * time
            )
            if space.whole and not self._step_count:
                max_count = np.clip(
                    space.size // options.coordinates_per_trajectory,
                    1,
                    options.max_trajectory_count,
                )
                count = int(np.clip(round(calibrated.trajectory_count * time / 2), 1, max_count))
                calibrated = calibrated._replace(trajectory_count=count)
                # A much better mass matrix needs no extra trajectories.
                is_similar = old_divergence < 2 * divergence
                updated = updated._replace(trajectory_count=count if is_similar else 1)
        if not self._step_count:
            # Under a poor early mass matrix, long trajectories cost more than they contribute.
            growth = max(1.0, divergence) ** options.integration_time_exponent
            updated = updated._replace(
                step_count=int(np.clip(draws, *options.step_count_range)),
                integration_time=options.integration_time * growth,
            )
        state = state._replace(current=updated, calibrated=calibrated, draw_count=draws)
        return _add_work(state, info), is_settled


def _calibrate_step_size(parameters: HmcParameters, info: np.ndarray) -> HmcParameters:
    return parameters._replace(
        step_size=pool_adapted_values(info[..., STEP_SIZE_COLUMN]),
        length_scale=pool_adapted_values(info[..., LENGTH_SCALE_COLUMN]),
    )


def _add_work(state: HmcAdaptationState, info: np.ndarray) -> HmcAdaptationState:
    count = float(info[..., LEAPFROG_COUNT_COLUMN].sum())
    return state._replace(leapfrog_count=state.leapfrog_count + count)


def pool_adapted_values(values: np.ndarray) -> float:
    """Return the median over chains of the geometric mean of the second half of `values`."""
    log_values = np.log(values[:, values.shape[1] // 2 :] + 1e-300)
    return float(np.exp(np.median(log_values.mean(axis=1))))


def _estimate_autocorrelation_time(points: np.ndarray, long_lag: int) -> float:
    """Return the maximum over coordinates, each treated as a first-order autoregression.

    `long_lag` detects a slow drift under fast moves, if its correlation is significant.
    """
    chain_count, step_count, _ = points.shape
    variances, max_correlation = points.var(axis=1).mean(axis=0) + 1e-300, 0.0
    for lag in (1, min(long_lag, step_count - 1)):
        squared_jumps = np.mean((points[:, lag:] - points[:, :-lag]) ** 2, axis=(0, 1))
        correlation = (1 - squared_jumps / variances / 2).max()
        if correlation > 5 / np.sqrt(chain_count * step_count):
            max_correlation = max(max_correlation, correlation ** (1 / lag))
    return (1 + max_correlation) / max(1 - max_correlation, 1 / step_count)
