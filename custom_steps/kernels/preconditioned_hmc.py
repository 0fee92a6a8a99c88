"""Hamiltonian Monte Carlo on whitened variables, for which only the step size is tuned."""

import numpy as np

from custom_steps.adaptation.hmc_parameters import HmcAdaptationState
from custom_steps.adaptation.step_size import StepSizeAdaptation
from custom_steps.approximations.mass_matrix import MassMatrix
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.hamiltonian import HamiltonianKernel
from custom_steps.spaces.space import Space, Workspace


class PreconditionedHmc(HamiltonianKernel):
    """HMC (Neal 2011) with a unit mass matrix, in a space that is nearly standard normal."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.can_diverge = self.handles_funnels = True
        self.adaptation = StepSizeAdaptation()

    def bind(self, parameters: HmcAdaptationState, workspace: Workspace) -> BoundFunction:
        mass_matrix = MassMatrix.from_scales(np.ones(self.space.size))
        hmc_parameters = parameters.current._replace(mass_matrix=mass_matrix)
        return super().bind(HmcAdaptationState(hmc_parameters), workspace)
