"""Adapting only the step size of HMC, where the space supplies the mass matrix."""

from dataclasses import dataclass

import numpy as np

from custom_steps.adaptation.base import Adaptation
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.hmc_adaptation import MAX_RETRIES, pool_adapted_values
from custom_steps.adaptation.hmc_parameters import (
    STEP_SIZE_COLUMN,
    HmcAdaptationState,
    HmcParameters,
)
from custom_steps.adaptation.window import Window
from custom_steps.approximations.mass_matrix import MassMatrix


@dataclass(frozen=True)
class StepSizeOptions:
    """The settings of a `StepSizeAdaptation`."""

    target_accept: float = 0.8
    integration_time: float = 1.7
    """Just over a quarter of a standard normal's period, after which a draw is independent."""
    first_window_length: int = 100
    max_step_count: int = 32


_DEFAULT_OPTIONS = StepSizeOptions()


class StepSizeAdaptation(Adaptation):
    """Tunes the step size for a fixed integration time."""

    learns = True
    max_tuning_steps = 1000

    def __init__(self, options: StepSizeOptions = _DEFAULT_OPTIONS) -> None:
        self._options = options

    def init(self, context: WarmupContext) -> HmcAdaptationState:
        options = self._options
        parameters = HmcParameters(
            MassMatrix.from_scales(np.empty(0)),
            options.integration_time / 2,
            options.max_step_count,
            options.integration_time,
            is_whitened=True,
            max_retries=MAX_RETRIES,
            target_accept=context.target_accept or options.target_accept,
        )
        return HmcAdaptationState(parameters)

    def get_first_window_length(self, parameters: HmcAdaptationState) -> int:
        return self._options.first_window_length

    def update(self, parameters: HmcAdaptationState, window: Window) -> HmcAdaptationState:
        if not len(window.info):
            return parameters
        step_size = pool_adapted_values(window.info[None, :, STEP_SIZE_COLUMN])
        return HmcAdaptationState(parameters.current._replace(step_size=step_size))

    def finalize(self, parameters: HmcAdaptationState) -> HmcAdaptationState:
        return HmcAdaptationState(parameters.current._replace(target_accept=0.0))
