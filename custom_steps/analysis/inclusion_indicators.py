"""Detection of inclusion indicators, which select coefficients or their priors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from custom_steps.analysis.term_sums import evaluate_term_sums
from custom_steps.analysis.terms import TermBlock, Terms
from custom_steps.target import Target, Variable
from custom_steps.target.block import Block

_MIN_INDICATOR_COUNT, _MAX_INDICATOR_COUNT = 3, 1000
"""Fewer indicators are summed out. For more, the Hessian is too expensive."""
_MAX_STATE_COUNT, _MAX_FIXED_COEFFICIENT_COUNT = 4, 32


class InclusionIndicators(NamedTuple):
    """Element j of `indicators` controls element j of the first variable of `coefficients`."""

    indicators: Block
    coefficients: Block
    """The controlled coefficients, then those that are always included, such as an intercept."""

    @property
    def state_count(self) -> int:
        """The number of values of an indicator."""
        return int(self.indicators.target.period[self.indicators.columns[0]])

    def get_term_cells(self) -> np.ndarray:
        """Return the cell of each term.

        Cell j has the terms that depend only on coefficient j and its indicator. The next cell has
        those that depend on several coefficients, and the last those that depend on none.
        """
        terms, size = Terms.from_target(self.indicators.target), self.coefficients.size
        owners = np.zeros(terms.target.size + 1, int)
        for block in self:
            owners[block.columns] = np.arange(block.size)
        cells = np.full(terms.count, size + 1)
        for term_block in terms.blocks:
            block_cells = cells[term_block.terms]
            for variable in (*self.indicators.variables, *self.coefficients.variables):
                columns = term_block.dependencies.get(
                    variable, np.empty((len(block_cells), 0), int)
                )
                if columns is None and variable.size > 1:
                    block_cells[:] = size
                    continue
                for column in [variable.columns.start] if columns is None else columns.T:
                    is_exclusive = (block_cells == size + 1) | (block_cells == owners[column])
                    block_cells[:] = np.where(
                        column < 0, block_cells, np.where(is_exclusive, owners[column], size)
                    )
        return cells


def find_inclusion_indicators(
    target: Target, discrete: Sequence[Variable], continuous: Sequence[Variable]
) -> InclusionIndicators | None:
    """Pair a discrete variable with a continuous one. The result affects only the proposal."""
    for indicator in discrete:
        period = target.period[indicator.columns]
        if not (
            _MIN_INDICATOR_COUNT <= indicator.size <= _MAX_INDICATOR_COUNT
            and 1 < period[0] <= _MAX_STATE_COUNT
        ):
            continue
        for coefficient in continuous:
            is_matching = (
                coefficient.size == indicator.size
                and not coefficient.has_dependent_elements
                and not np.ptp(period)
            )
            if is_matching and _controls_coefficient(target, indicator, coefficient):
                dense_blocks = [
                    block
                    for block in Terms.from_target(target).blocks
                    if _depends_on_all(block, coefficient)
                ]
                fixed = [
                    variable
                    for variable in continuous
                    if variable is not coefficient
                    and variable.transform is None
                    and variable.size <= _MAX_FIXED_COEFFICIENT_COUNT
                    if any(
                        variable in block.dependencies and block.source is not coefficient.rv
                        for block in dense_blocks
                    )
                ]
                return InclusionIndicators(
                    Block(target, [indicator]), Block(target, [coefficient, *fixed])
                )
    return None


def _depends_on_all(term_block: TermBlock, variable: Variable) -> bool:
    return term_block.dependencies.get(variable, ()) is None


def _controls_coefficient(target: Target, indicator: Variable, coefficient: Variable) -> bool:
    """Return whether `indicator` selects the prior of `coefficient`, or can exclude it."""
    if coefficient.circular:
        return False
    terms = Terms.from_target(target)
    cells = np.zeros(terms.count, int)
    for term_block in terms.blocks:
        if (
            term_block.source is coefficient.rv
            and term_block.dependencies.get(indicator) is not None
        ):
            return True
        cells[term_block.terms] = _depends_on_all(term_block, indicator) and _depends_on_all(
            term_block, coefficient
        )
    if not cells.any():
        return False
    states = np.arange(target.period[indicator.columns.start]).repeat(2)[:, None]
    points, out = np.tile(target.origin, (len(states), 1)), np.empty((len(states), 2))
    points[:, indicator.columns] = target.lower[indicator.columns] + states
    points[1::2, coefficient.columns] += np.linspace(0.1, 0.2, coefficient.size)
    sums = terms.bind_sums(cells)
    evaluate_term_sums(sums.handle, points, out)
    is_unchanged = out[::2, 1] == out[1::2, 1]
    return bool(is_unchanged.any() and not is_unchanged.all())
