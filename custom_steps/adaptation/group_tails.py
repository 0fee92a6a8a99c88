"""Adapting the tail weight of the groupwise proposal."""

from dataclasses import dataclass

import numpy as np

from custom_steps.adaptation.base import Adaptation
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.window import Window
from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.conditionals.grouped.layout import FactorLevel


@dataclass(frozen=True)
class GroupProposalOptions:
    """Each proposal is a pair: its degrees of freedom, and the probability of a random walk."""

    default_proposal: tuple[float, float] = (8.0, 0.04)
    poor_fit_proposal: tuple[float, float] = (3.0, 0.25)
    heavy_tail_proposal: tuple[float, float] = (0.8, 0.1)
    min_acceptance: float = 0.55
    """A group with a lower acceptance rate has a poor fit."""
    tail_distances: tuple[float, float] = (10.0, 300.0)
    """In the fit's scales."""
    min_tail_decreases: tuple[float, float] = (8.5, 27.0)
    """At those distances, the log density of a t with 4 degrees of freedom has decreased less."""


_OPTIONS = GroupProposalOptions()


class GroupProposalAdaptation(Adaptation):
    """The parameters are the degrees of freedom and the probability of a random-walk step."""

    learns = True

    def __init__(self, conditional: GroupConditional, level: FactorLevel) -> None:
        self._conditional, self._level = conditional, level

    def init(self, context: WarmupContext) -> np.ndarray:
        is_heavy = not self._conditional.is_normal and self._has_heavy_tails(context.positions[0])
        return np.array(_OPTIONS.heavy_tail_proposal if is_heavy else _OPTIONS.default_proposal)

    def update(self, parameters: np.ndarray, window: Window) -> np.ndarray:
        if window.info[-1:, 1].min(initial=1) < _OPTIONS.min_acceptance:
            return np.array(
                [min(parameters[0], _OPTIONS.poor_fit_proposal[0]), _OPTIONS.poor_fit_proposal[1]]
            )
        return parameters

    @np.errstate(all="ignore")
    def _has_heavy_tails(self, position: np.ndarray) -> bool:
        """Test each group for power-law tails, which warmup seldom visits and a chain sticks in."""
        conditional, layout = self._conditional, self._conditional.layout
        start, group_count, width, cell_groups, _ = self._level
        fit, _ = conditional.fit_from_scratch(position)
        whitened = np.zeros((1 + 4 * width, layout.size))
        whitened[1:, start : start + group_count * width] = np.tile(
            np.kron(np.kron(_OPTIONS.tail_distances, [1, -1])[:, None], np.eye(width)), group_count
        )
        points = np.tile(position, (len(whitened), 1))
        points[:, layout.pattern.columns] = (
            fit[: layout.size] + whitened @ conditional.get_covariance_root(fit).T
        )
        cells = conditional.evaluate_cells(points)
        decreases = [
            np.bincount(cell_groups, cells[0] - row, group_count + 1)[:-1] for row in cells[1:]
        ]
        near, far = np.reshape(decreases, (2, 2, -1))
        # Weak data truncate a power law early. One slowly decaying side may be exponential.
        return bool(
            (near.max(axis=0) < _OPTIONS.min_tail_decreases[0]).any()
            or (far < _OPTIONS.min_tail_decreases[1]).any()
        )
