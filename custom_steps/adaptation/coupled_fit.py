"""Centring the conditional Laplace approximation on the hyperparameters' marginal mode."""

from dataclasses import dataclass

import numpy as np

from custom_steps.adaptation.base import Adaptation, UnsuitedError
from custom_steps.adaptation.context import WarmupContext
from custom_steps.approximations.laplace import fit_laplace
from custom_steps.conditionals.coupled.expansion import ExpansionBuilder
from custom_steps.conditionals.coupled.gaussian import Expansion
from custom_steps.spaces.whitened import HyperparameterSpace, WhitenedSpace


@dataclass(frozen=True)
class CoupledFitOptions:
    """The placement of the knots, and the tests that the approximation must pass."""

    coarse_knots: tuple[float, ...] = (-1, 0, 1)
    final_knots: tuple[float, ...] = (-4, -1.5, 0, 1.5, 4)
    max_knot_unit: float = 0.5
    """Knots are in standard deviations of the marginal, capped at this."""
    max_iterations: int = 10
    max_step: float = 2.0
    """Of the centre in one iteration, on the unconstrained scale."""
    test_point_count: int = 8
    test_draw_count: int = 3
    max_log_weight_sd: float = 1.2
    """With a larger error of the marginal at fixed whitened values, few candidates are accepted."""
    min_hyperparameter_sd: float = 0.15
    """If every posterior sd is smaller, there is no funnel to remove."""


_OPTIONS = CoupledFitOptions()


class CoupledFitAdaptation(Adaptation):
    """Its `init` raises `UnsuitedError` if the latent variables are far from normal."""

    learns = shared = True
    max_tuning_steps = 0

    def __init__(self, whitened_space: WhitenedSpace) -> None:
        self._whitened_space = whitened_space

    @np.errstate(all="ignore")
    def init(self, context: WarmupContext) -> Expansion:
        whitened_space, rng = self._whitened_space, context.rngs[0]
        builder = ExpansionBuilder(
            whitened_space.block, whitened_space.hyper, whitened_space.diagonal_size
        )
        point = whitened_space.block.target.origin
        widths = np.full(whitened_space.hyper.size, _OPTIONS.max_knot_unit)
        knots = _OPTIONS.coarse_knots
        for _ in range(_OPTIONS.max_iterations):
            if (expansion := builder.expand(point, np.outer(widths, knots))) is None:
                raise UnsuitedError("the effects' conditional has no Laplace approximation")
            space = HyperparameterSpace(whitened_space, expansion)
            centre = point[whitened_space.hyper.columns]
            laplace = fit_laplace(space.log_marginal, centre, np.diag(widths), rng)
            if knots is _OPTIONS.final_knots:
                break
            step = (laplace.centres[0] - centre).clip(-_OPTIONS.max_step, _OPTIONS.max_step)
            point = space.fit_conditional(centre + step[None]).unwhiten(np.zeros(1))[0]
            if (np.abs(step) < _OPTIONS.max_knot_unit).all():
                widths = np.minimum(
                    np.linalg.norm(laplace.bases[0], axis=1), _OPTIONS.max_knot_unit
                )
                knots = _OPTIONS.final_knots
                if widths.max() < _OPTIONS.min_hyperparameter_sd:
                    raise UnsuitedError("the hyperparameters are too well determined to need it")
        else:
            raise UnsuitedError("the hyperparameters' marginal mode was not found")
        values = (
            laplace.centres
            + rng.standard_normal((_OPTIONS.test_point_count, len(centre))) @ laplace.bases[0].T
        )
        draws = rng.standard_normal((_OPTIONS.test_draw_count, whitened_space.size))
        errors = [space.log_marginal(values, draw) - space.log_marginal(values) for draw in draws]
        if not np.median(np.std(errors, axis=1)) < _OPTIONS.max_log_weight_sd:
            raise UnsuitedError("the effects' conditional is far from normal")
        context.search_modes(space, point)
        context.initialize_at_modes(space)
        return expansion
