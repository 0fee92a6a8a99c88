"""Computing an `Expansion` by finite differences of each term's gradient."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pytensor.graph import ancestors
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from scipy.sparse.linalg import LinearOperator

from custom_steps.conditionals.coupled.gaussian import Expansion
from custom_steps.internals.routines import Routine
from custom_steps.target.block import Block


@dataclass(frozen=True)
class ExpansionOptions:
    """The finite-difference steps and stopping rules of the expansion."""

    step: float = 1e-4
    """In conditional standard deviations."""
    initial_step: float = 1e-6
    """On the unconstrained scale, until the standard deviations are known."""
    min_correlation: float = 1e-8
    """A smaller correlation is finite-difference error, and is set to zero."""
    max_hessian_updates: int = 8
    max_lbfgs_iterations: int = 25
    gain_tolerance: float = 0.5
    """In log density."""
    gradient_tolerance: float = 0.02
    """In whitened coordinates."""


_OPTIONS = ExpansionOptions()


class _Term(NamedTuple):
    gradient: Routine
    coordinates: np.ndarray
    """The latent coordinates that the term reads."""
    reads_hyper: np.ndarray
    """A mask of the hyperparameters that it reads."""


class ExpansionBuilder:
    """Expands the log density to second order in the latent variables, for the current data.

    Matrices are stored as the Cholesky factor is: the dense block's columns, then the diagonal.
    """

    def __init__(self, latent: Block, hyper: Block, diagonal_size: int) -> None:
        self._target = target = latent.target
        self._latent = latent.columns
        self._hyper = hyper.columns
        self._diagonal_size = diagonal_size
        gradient = target.get_gradient(target.variables)
        self._gradient, self._terms = gradient.routine(target.density), []
        for term_index, graphs in enumerate(gradient.terms):
            is_read, term_inputs = np.zeros(target.size, bool), set(ancestors(graphs))
            for variable in target.variables:
                is_read[variable.columns] = variable.value in term_inputs
            if len(coordinates := np.flatnonzero(is_read[self._latent])):
                term_gradient = gradient.get_term_routine(target.density, term_index)
                self._terms.append(_Term(term_gradient, coordinates, is_read[self._hyper]))
        self._steps = np.full(latent.size, _OPTIONS.initial_step)

    def expand(self, point: np.ndarray, offsets: np.ndarray) -> Expansion | None:
        """Expand at the hyperparameters of `point`, with a row of knot `offsets` for each.

        Return None if the latent variables have no regular mode.
        """
        for _ in range(_OPTIONS.max_hessian_updates):
            hessians = [self._compute_hessian(term, point) for term in self._terms]
            precision = np.sum(hessians, axis=0)
            if not np.isfinite(precision).all() or not precision[:, -1].all():
                return None
            self._steps = _OPTIONS.step / np.sqrt(np.abs(precision[:, -1]))
            covariance_root = _create_covariance_root(precision)
            point, gain = self._maximise_latent(point, covariance_root)
            if gain < _OPTIONS.gain_tolerance:
                break
        else:
            return None

        term_offsets = np.cumsum([0, *(len(term.coordinates) for term in self._terms)])
        changes = np.zeros((*offsets.shape, len(self._latent) + term_offsets[-1]))
        middle = offsets.shape[1] // 2
        for axis, column in enumerate(self._hyper):
            for knot_order in (range(middle + 1, offsets.shape[1]), reversed(range(middle))):
                knot_point = point.copy()
                for knot in knot_order:
                    knot_point[column] = point[column] + offsets[axis, knot]
                    knot_point = self._maximise_latent(knot_point, covariance_root)[0]
                    shift = (knot_point - point)[self._latent]
                    changes[axis, knot] = np.hstack(
                        [shift, *self._iter_log_scales(knot_point, axis, hessians)]
                    )
        term_entries = map(
            self._list_entries, self._terms, hessians, term_offsets[:-1], strict=True
        )
        entries, *indices = map(np.concatenate, zip(*term_entries, strict=True))
        row_indices, column_indices, storage_indices = (
            array.astype(np.uint32) for array in indices
        )
        tables = point[self._hyper, None] + offsets, changes.reshape(offsets.size, -1)
        dense_size = len(self._latent) - self._diagonal_size
        return Expansion(
            point[self._latent],
            entries,
            row_indices,
            column_indices,
            storage_indices,
            *tables,
            dense_size,
        )

    def _compute_hessian(self, term: _Term, point: np.ndarray) -> np.ndarray:
        """Return a term's negative Hessian. One difference serves the whole diagonal block."""
        diagonal_size, steps = self._diagonal_size, self._steps
        dense = term.coordinates[term.coordinates >= diagonal_size]
        points = np.tile(point, (len(dense) + 2, 1))
        points[np.arange(len(dense)), self._latent[dense]] += steps[dense]
        points[-2, self._latent[:diagonal_size]] += steps[:diagonal_size]
        gradients = term.gradient.map(points, len(point))[:, self._latent]
        differences = gradients[-1] - gradients[:-1]
        matrix = np.zeros((len(steps), len(steps) - diagonal_size + 1))
        matrix[:, dense - diagonal_size] = differences[:-1].T / steps[dense]
        dense_block = matrix[diagonal_size:, :-1] = (
            matrix[diagonal_size:, :-1] + matrix[diagonal_size:, :-1].T
        ) / 2
        matrix[:, -1] = np.append(
            differences[-1, :diagonal_size] / steps[:diagonal_size], dense_block.diagonal()
        )
        return matrix

    def _list_entries(self, term: _Term, hessian: np.ndarray, start: int) -> tuple[np.ndarray, ...]:
        """Return the nonzero upper-triangular entries, with their scale and storage indices."""
        scales, (size, width) = np.sqrt(np.abs(hessian[:, -1])), hessian.shape
        is_nonzero = np.triu(
            np.abs(hessian[:, :-1])
            > _OPTIONS.min_correlation * np.outer(scales, scales[self._diagonal_size :]),
            1 - self._diagonal_size,
        )
        storage_indices = np.flatnonzero(np.column_stack([is_nonzero, scales > 0]))
        rows, columns = np.divmod(storage_indices, width)
        indices = np.zeros(size, int)
        indices[term.coordinates] = start + np.arange(len(term.coordinates))
        other_rows = np.where(columns == width - 1, rows, self._diagonal_size + columns)
        return hessian.flat[storage_indices], indices[rows], indices[other_rows], storage_indices

    def _iter_log_scales(
        self, point: np.ndarray, axis: int, hessians: Sequence[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yield each term's log scale factors at `point`, relative to the centre."""
        for term, initial in zip(self._terms, hessians, strict=True):
            updated = self._compute_hessian(term, point) if term.reads_hyper[axis] else initial
            log_scales = np.log(updated[:, -1] / initial[:, -1])[term.coordinates] / 2
            yield np.where(np.isfinite(log_scales), log_scales, 0)

    def _maximise_latent(
        self, point: np.ndarray, covariance_root: LinearOperator
    ) -> tuple[np.ndarray, float]:
        """Maximise over the latent variables by preconditioned L-BFGS; also return the gain."""
        rows = point[None].copy()

        def compute_objective(whitened: np.ndarray) -> tuple[float, np.ndarray]:
            rows[0, self._latent] = point[self._latent] + covariance_root @ whitened
            gradients = covariance_root.rmatvec(
                self._gradient.map(rows, len(point))[0, self._latent]
            )
            return initial - self._target.evaluate_or_neg_inf(rows)[0], -gradients

        (initial,) = self._target.evaluate_or_neg_inf(rows)
        options = {"maxiter": _OPTIONS.max_lbfgs_iterations, "gtol": _OPTIONS.gradient_tolerance}
        result = minimize(
            compute_objective,
            np.zeros(len(self._latent)),
            jac=True,
            method="L-BFGS-B",
            options=options,
        )
        if not result.fun < 0:
            return point.copy(), 0.0
        rows[0, self._latent] = point[self._latent] + covariance_root @ result.x
        return rows[0], -result.fun


def _create_covariance_root(precision: np.ndarray) -> LinearOperator:
    """Return a square root of the inverse of `precision`, or of its diagonal if indefinite."""
    size, diagonal_size = len(precision), len(precision) + 1 - precision.shape[1]
    scales, columns = np.abs(precision[:, -1]) ** -0.5, np.zeros((size, size - diagonal_size))
    coefficients = precision[:diagonal_size, :-1] * scales[:diagonal_size, None] ** 2
    with suppress(np.linalg.LinAlgError):
        lower = np.linalg.cholesky(
            precision[diagonal_size:, :-1] - precision[:diagonal_size, :-1].T @ coefficients
        )
        root = solve_triangular(lower, np.eye(len(lower)), lower=True).T
        columns, scales[diagonal_size:] = np.vstack([-coefficients @ root, root]), 0
    return LinearOperator(
        (size, size),
        lambda z: scales * z + columns @ z[diagonal_size:],
        lambda u: scales * u + np.append(np.zeros(diagonal_size), u @ columns),
        dtype=float,
    )
