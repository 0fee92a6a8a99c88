"""Elimination of the counts that exact sums determine, such as a multinomial's last."""

from dataclasses import replace

import numpy as np

from custom_steps.toolkit import Target, find_constraints, find_lattice

from .integrand import Integrand


def eliminate_determined_counts(integrand: Integrand, target: Target) -> Integrand:
    """Return `integrand` without the coordinates that linear equalities determine from the others.

    The sum is unchanged, but a proposal no longer has to hit the constraints by chance.
    """
    columns, is_discrete = integrand.columns, target.discrete[integrand.columns]
    constraints = find_constraints(target, min_inequality_width=np.inf).select_equalities()
    is_usable = constraints.count_columns(columns) == constraints.count_columns()
    constraints = constraints.select(is_usable)
    matrix, draws = constraints.matrix[:, columns], integrand.draws.reshape(-1, len(columns))
    matrix = matrix[(draws @ matrix.T == constraints.bounds).all(axis=0)]
    basis, kept = find_lattice(matrix, np.arange(len(columns)))
    # Otherwise a constraint such as 2 a + 3 b = 12 leaves gaps in the values of those kept.
    is_bijective = basis[:, kept].nnz == len(kept) and (basis[:, kept].diagonal() == 1).all()
    if len(kept) == len(columns) or not is_bijective:
        return integrand
    offset = (draws[0] - draws[0, kept] @ basis) * is_discrete
    return replace(
        integrand,
        draws=integrand.draws[..., kept],
        columns=columns[kept],
        log_density=lambda rows: integrand.log_density(rows @ basis + offset),
    )
