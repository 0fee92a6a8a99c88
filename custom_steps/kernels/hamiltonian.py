"""Hamiltonian Monte Carlo (Duane et al. 1987; Neal 2011), and MALA as its one-step case.

Leapfrog integration is reversible and preserves volume for any vector field, and its end point is
accepted by the density itself. So a trajectory may cross regions of zero or NaN density, where the
gradient is replaced by zero.

A trajectory with a large energy error is retried with half the step size, which lets a chain into
the neck of a funnel (delayed rejection; Modi, Barnett and Carpenter 2024). The retry is accepted
only if the reverse trajectory would need the same stage, so that the move is reversible.
"""

from typing import Any, NamedTuple

import numpy as np
from pytensor.graph import ancestors

from custom_steps.adaptation.base import Adaptation
from custom_steps.adaptation.hmc_adaptation import FixedHmcParameters, HmcAdaptation
from custom_steps.adaptation.hmc_parameters import (
    LEAPFROG_COUNT_COLUMN,
    LENGTH_SCALE_COLUMN,
    STEP_SIZE_COLUMN,
    HmcAdaptationState,
    HmcParameters,
)
from custom_steps.approximations.mass_matrix import (
    MassMatrix,
    apply_factor,
    apply_factor_transpose,
    scale_directions,
)
from custom_steps.internals import Matrix, Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.acceptance import DIVERGENCES, UNDEFINED, accept_and_record
from custom_steps.runtime.state import UNEVALUATED
from custom_steps.spaces.space import Space, View, Workspace

_DIVERGENCE_ERROR = 1000.0
"""The energy error that PyMC and Stan call a divergence."""
_RETRY_ERROR = 5.0
"""A larger energy error gives an acceptance probability under 0.01."""
_MAX_STEP_SIZE = np.pi / 2
"""One such step gives an independent draw from a standard normal."""
_INITIAL_GAIN = 2.0
"""A first rejected trajectory then divides the step size by 6."""
_TARGET_BOUNDARY_RATE, _BOUNDARY_GAIN = 0.4, 0.4
"""Trajectories are shortened until at most this fraction of them end at zero density."""

# The entries of the adaptation's memory.
_STEP_SIZE, _LENGTH_SCALE, _SIGN_CHANGES, _LAST_CORRECTION = range(4)
# The rows of the scratch matrix. Gradients are stored after `apply_factor_transpose`.
_MOMENTUM, _VELOCITY, _GRADIENT, _END, _END_MOMENTUM, _END_GRADIENT = range(6)
_START_MOMENTUM, _START_GRADIENT, _START = range(6, 9)
_GRADIENT_COST = 3  # In evaluations of the density.


class HamiltonianKernel(Kernel):
    """HMC. A step may have several trajectories, so it draws its random numbers as it runs.

    Its info is the acceptance probability, the step size, the length scale and the leapfrog count.
    """

    random_input_width = 0
    info_width = 4
    can_diverge = True

    def __init__(
        self, space: Space, step_count: int | None = None, target_accept: float | None = None
    ) -> None:
        super().__init__(space)
        self.name = "Langevin" if step_count == 1 else "Hamiltonian"
        self.handles_funnels = step_count != 1 and space.whole  # It diverges where it fails.
        self.adaptation: Adaptation = HmcAdaptation(self, step_count, target_accept)
        self._step_count = step_count

    def estimate_cost(self, parameters: HmcAdaptationState) -> float:
        hmc = parameters.current
        steps = hmc.integration_time * hmc.length_scale / hmc.step_size + 0.5
        steps = min(steps, hmc.step_count) if hmc.integration_time else hmc.step_count
        return self.space.evaluation_cost * hmc.trajectory_count * (1 + _GRADIENT_COST * steps)

    def get_divergence_remedies(self) -> list[str]:
        """Return the changes that would reduce this kernel's divergences, as sentences."""
        if isinstance(self.adaptation, FixedHmcParameters):
            remedies = ["Lower step_size, or omit it so that it is tuned."]
        else:
            remedies = ["Raise target_accept towards 1."]
        if self._step_count:
            remedies.append("Use Hamiltonian() without steps, which retries with smaller steps.")
        # Whitening has already removed the dependence on the scales.
        if not self.space.is_whitened and (names := self._find_centred_variables()):
            remedies.append(f"Write {', '.join(names)} in non-centred form.")
        return remedies

    def _find_centred_variables(self) -> list[str]:
        """Return the names of the real variables whose prior depends on another of the block."""
        variables = self.space.block.variables
        rvs = {variable.rv for variable in variables}
        return [
            variable.name
            for variable in variables
            if not variable.transformed and rvs.intersection(ancestors(variable.rv.owner.inputs))
        ]

    def bind(self, parameters: HmcAdaptationState, workspace: Workspace) -> BoundFunction:
        space = self.space
        workspace.state.kinetic_energy[1] = space.size / 2
        record = _HmcRecord(
            workspace.view(space),
            space.bind_gradient(workspace),
            parameters.current,
            workspace.rng,
            workspace.allocate_memory(_LAST_CORRECTION + 1),
            np.full((_START + 1, space.size), np.nan),
            workspace.state.kinetic_energy,
            space.whole,
            self.can_diverge,
            *space.get_periods(),
        )
        return BoundFunction(_transition, record)

    def restore(self, saved: Any) -> HmcAdaptationState:
        mass_matrix, *settings = saved[0]
        return HmcAdaptationState(HmcParameters(MassMatrix.from_arrays(*mass_matrix), *settings))


class _HmcRecord(NamedTuple):
    chain_view: View
    """numba rejects the attribute name `view`."""
    evaluate_gradient: BoundFunction
    parameters: HmcParameters
    rng: np.random.Generator
    memory: Vector
    scratch: Matrix
    kinetic_energy: Vector
    can_cache_gradient: int
    reports_divergences: int
    lower: Vector
    period: Vector


@jit_internal(borrows=True, forceinline=True)
def _copy_vector(source: Vector, out: Vector) -> None:
    for index in range(len(out)):
        out[index] = source[index]


@jit_internal(borrows=True, fastmath={"contract", "reassoc"})
def _update_velocity(handle: int) -> float:
    """Set the velocity from the momentum, and return the kinetic energy."""
    record = unpack_record(_HmcRecord, handle)
    momentum, velocity, total = record.scratch[_MOMENTUM], record.scratch[_VELOCITY], 0.0
    scale_directions(record.parameters.mass_matrix, 1.0, momentum, velocity)
    for index in range(len(momentum)):
        total += momentum[index] * velocity[index]
    return total / 2


@jit_internal(borrows=True)
def _update_gradient(handle: int) -> None:
    """Set the gradient to that at the candidate."""
    record = unpack_record(_HmcRecord, handle)
    gradient = record.scratch[_GRADIENT]
    call_bound(record.evaluate_gradient, (gradient,))
    for index in range(len(gradient)):
        gradient[index] = gradient[index] if abs(gradient[index]) < np.inf else 0.0
    apply_factor_transpose(record.parameters.mass_matrix, gradient)


@jit_internal(borrows=True)
def _integrate(
    handle: int, start: Vector, row: int, log_density: float, step_size: float, step_count: int
) -> tuple[float, float]:
    """Run leapfrog from `start`, whose momentum and gradient are scratch rows `row` and `row + 1`.

    Returns
    -------
    The log density at the end point, which becomes the candidate, and the energy error. The error
    is infinite if the integrator was unstable, and NaN if it ended at zero density.
    """
    record = unpack_record(_HmcRecord, handle)
    view, scratch, position = record.chain_view, record.scratch, record.chain_view.candidate
    momentum, velocity, gradient = scratch[_MOMENTUM], scratch[_VELOCITY], scratch[_GRADIENT]
    _copy_vector(start, position)
    _copy_vector(scratch[row], momentum)
    _copy_vector(scratch[row + 1], gradient)
    kick, drift = step_size / 2, step_size
    if record.parameters.is_whitened:  # These coefficients are exact for a standard normal.
        kick, drift = np.tan(step_size / 2), np.sin(step_size)
    start_kinetic = _update_velocity(handle)
    # No transient from a distant start gains this much kinetic energy. In equilibrium, such an end
    # point has an acceptance probability below exp(-1000), so its density is not evaluated.
    max_kinetic = start_kinetic + _DIVERGENCE_ERROR + len(position) + abs(log_density)
    for step in range(step_count):
        weight = 2 * kick if step else kick
        for index in range(len(position)):
            momentum[index] += weight * gradient[index]
        if not _update_velocity(handle) < max_kinetic:
            return -np.inf, np.inf
        apply_factor(record.parameters.mass_matrix, velocity)
        for index in range(len(position)):
            position[index] += drift * velocity[index]
        _update_gradient(handle)
    for index in range(len(position)):
        momentum[index] += kick * gradient[index]
        if record.period[index] > 0:
            offset = (position[index] - record.lower[index]) % record.period[index]
            position[index] = record.lower[index] + offset
    end_kinetic = _update_velocity(handle)
    if not end_kinetic < max_kinetic:
        return -np.inf, np.inf
    end_value = call_bound(view.evaluate, (UNEVALUATED,))
    if end_value == -np.inf:
        return end_value, np.nan
    return end_value, end_kinetic - start_kinetic + log_density - end_value


@jit_internal(borrows=True)
def _reverse_needs_stage(
    handle: int, end_value: float, step_size: float, step_count: int, stage: int
) -> bool:
    """Return whether the reverse trajectory fails at every earlier stage. Keep the candidate."""
    record = unpack_record(_HmcRecord, handle)
    view, scratch, nan_count = (
        record.chain_view,
        record.scratch,
        record.chain_view.step_stats[UNDEFINED],
    )
    _copy_vector(view.candidate, scratch[_END])
    _copy_vector(scratch[_GRADIENT], scratch[_END_GRADIENT])
    for index in range(len(view.candidate)):
        scratch[_END_MOMENTUM, index] = -scratch[_MOMENTUM, index]
    failed, reverse_stage = True, 0
    while failed and reverse_stage < stage:
        factor = 1 << reverse_stage
        _, error = _integrate(
            handle, scratch[_END], _END_MOMENTUM, end_value, step_size / factor, step_count * factor
        )
        failed, reverse_stage = abs(error) > _RETRY_ERROR, reverse_stage + 1
    view.step_stats[UNDEFINED] = nan_count
    if failed:
        _copy_vector(scratch[_END], view.candidate)
        _copy_vector(scratch[_END_GRADIENT], scratch[_GRADIENT])
        call_bound(view.evaluate, (UNEVALUATED,))
    return failed


@jit_internal(borrows=True)
def _adapt_step_size(memory: Vector, target_accept: float, error: float) -> None:
    """Take a Robbins-Monro step, whose gain falls with each change of sign (Kesten 1958)."""
    hit_boundary = np.isnan(error)  # That depends on the length, and not on the step size.
    growth = np.exp(_BOUNDARY_GAIN * (_TARGET_BOUNDARY_RATE - hit_boundary))
    memory[_LENGTH_SCALE] = min(1.0, memory[_LENGTH_SCALE] * growth)
    if not hit_boundary:
        correction = np.exp(-max(error, 0.0)) - target_accept
        memory[_SIGN_CHANGES] += correction * memory[_LAST_CORRECTION] < 0
        memory[_LAST_CORRECTION] = correction
        gain = _INITIAL_GAIN / (1 + memory[_SIGN_CHANGES] / 2)
        memory[_STEP_SIZE] = min(memory[_STEP_SIZE] * np.exp(gain * correction), _MAX_STEP_SIZE)


@jit_internal()
def _transition(handle: int, random_inputs: Vector, info: Vector) -> float:
    record = unpack_record(_HmcRecord, handle)
    view, parameters, rng = record.chain_view, record.parameters, record.rng
    memory, scratch = record.memory, record.scratch
    value, start = call_bound(view.enter, ()), scratch[_START]
    is_cached = record.can_cache_gradient != 0
    for index in range(len(start)):
        is_cached &= start[index] == view.current[index]
    if not is_cached:
        _copy_vector(view.current, start)
        _copy_vector(start, view.candidate)
        _update_gradient(handle)
        _copy_vector(scratch[_GRADIENT], scratch[_START_GRADIENT])
    if np.isnan(memory[_STEP_SIZE]):
        memory[_STEP_SIZE], memory[_LENGTH_SCALE] = parameters.step_size, parameters.length_scale
        memory[_SIGN_CHANGES] = memory[_LAST_CORRECTION] = 0.0

    info[LEAPFROG_COUNT_COLUMN] = 0.0
    for _ in range(parameters.trajectory_count):
        # A random length cannot resonate with a period of the posterior.
        jitter, step_size = 0.5 + rng.random(), memory[_STEP_SIZE]
        if parameters.integration_time:
            time = jitter * parameters.integration_time * memory[_LENGTH_SCALE]
            step_count = int(max(1, min(np.ceil(time / step_size), parameters.step_count)))
            step_size = min(step_size, time / step_count)
        else:
            step_count = int(jitter * parameters.step_count + 0.5)
            step_size *= memory[_LENGTH_SCALE]
        record.kinetic_energy[0] = 0.0
        for index in range(len(start)):
            scratch[_MOMENTUM, index] = rng.standard_normal()
            record.kinetic_energy[0] += scratch[_MOMENTUM, index] ** 2 / 2
        scale_directions(parameters.mass_matrix, -0.5, scratch[_MOMENTUM], scratch[_START_MOMENTUM])
        info[STEP_SIZE_COLUMN] = memory[_STEP_SIZE]
        info[LENGTH_SCALE_COLUMN] = memory[_LENGTH_SCALE]

        end_value, error, stage = -np.inf, np.inf, -1
        while abs(error) > _RETRY_ERROR and stage < parameters.max_retries:
            stage += 1
            factor = 1 << stage
            info[LEAPFROG_COUNT_COLUMN] += step_count * factor
            end_value, error = _integrate(
                handle, start, _START_MOMENTUM, value, step_size / factor, step_count * factor
            )
            if parameters.target_accept and not stage:
                _adapt_step_size(memory, parameters.target_accept, error)
                if error < 0:  # Tuning need not be exact, and transients have such errors.
                    break
        view.step_stats[DIVERGENCES] += record.reports_divergences * (error > _DIVERGENCE_ERROR)
        log_accept_ratio = -error
        if (
            stage
            and error < _DIVERGENCE_ERROR
            and not _reverse_needs_stage(handle, end_value, step_size, step_count, stage)
        ):
            log_accept_ratio = -np.inf
        accepted, info[0] = accept_and_record(
            view.step_stats, log_accept_ratio, np.log(rng.random())
        )
        if accepted:
            call_bound(view.commit, ())
            record.kinetic_energy[0] += error + end_value - value
            value = end_value
            _copy_vector(view.candidate, start)
            _copy_vector(scratch[_GRADIENT], scratch[_START_GRADIENT])
    return 0.0
