"""Adapting the group conditional: its interpolation nodes, and its groups' further modes."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import ArpackNoConvergence, eigsh

from custom_steps.adaptation.base import Adaptation
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.window import Window
from custom_steps.approximations.shrinkage import shrink_moments
from custom_steps.conditionals.grouped.assignments import AssignmentFit, fit_assignments
from custom_steps.conditionals.grouped.binding import CrossedPrecision, GroupParameters
from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.conditionals.grouped.interpolation import InterpolationNodes, place_nodes
from custom_steps.conditionals.grouped.mixture import bind_mixture, fit_mixture
from custom_steps.search.group_modes import find_group_modes
from custom_steps.spaces.group_marginal import GroupMarginalSpace

MAX_EIGENDIRECTIONS = 4


@dataclass(frozen=True)
class GroupFitOptions:
    """When the fit is renewed, and what is searched for."""

    first_window_length: int = 100
    max_drift: float = 1.0
    """The nodes are replaced if the whitened mean and scale change by more, in squared norm."""
    max_eigenvalue: float = 0.35
    """Updating one factor at a time mixes slowly along directions of z with less precision."""
    scanned_window_count: int = 2
    """The groups are scanned again after so many windows, at new values of the other variables."""
    start_offsets: tuple[float, ...] = (0, -2, -1, -0.5, 0.5, 1, 2)
    """Along each shared parameter: the starts of a search that allows for the groups' modes."""


_OPTIONS = GroupFitOptions()


class GroupFitAdaptation(Adaptation):
    """Places the nodes around the marginal's mode, and again if the chain converges elsewhere.

    `movable_columns` are the conditional's discrete columns that this sampler updates.
    """

    learns = shared = True

    def __init__(
        self,
        conditional: GroupConditional,
        space: GroupMarginalSpace | None,
        movable_columns: np.ndarray,
    ) -> None:
        self._conditional, self._space, self._movable_columns = conditional, space, movable_columns

    def init(self, context: WarmupContext) -> GroupParameters:
        conditional = self._conditional
        fits = self._fit_assignments(context)
        dominant = self._fit_dominant_mode(context)
        fits = fits or [dominant]
        node_sets = [
            place_nodes(
                conditional, position, centre, factor, conditional.fit_from_scratch(position)[0]
            )
            for position, centre, factor, _ in fits
        ]
        position = fits[0].position
        parameters = GroupParameters(
            node_sets,
            np.array([fit.log_mass for fit in fits]),
            find_group_modes(conditional, position, node_sets, [], context.rngs[0]),
            self._analyse_crossed_factors(position, node_sets[0]),
        )
        if parameters.components and self._space and context.tunes:
            self._search_mixture(self._space, parameters, context)
        return parameters

    def get_first_window_length(self, parameters: GroupParameters) -> int:
        return _OPTIONS.first_window_length

    def update(self, parameters: GroupParameters, window: Window) -> GroupParameters:
        conditional, position = self._conditional, window.positions[-1]
        parameters = self._follow_chain(parameters, window)
        if window.index < _OPTIONS.scanned_window_count and len(conditional.conditioning_columns):
            node_sets, _, components, _ = parameters
            rng = window.create_rng()
            components = find_group_modes(conditional, position, node_sets, components, rng)
            return parameters._replace(components=components)
        return parameters

    def _fit_assignments(self, context: WarmupContext) -> list[AssignmentFit]:
        """Fit the probable discrete values, and start the chains at the most probable."""
        conditional, columns = self._conditional, self._movable_columns
        if not (len(conditional.discrete_columns) and context.tunes):
            return []
        fits = fit_assignments(conditional, context.positions[0], context.rngs[0])
        for chain in np.flatnonzero(~context.pinned) if fits else []:
            position = context.positions[chain].copy()
            for moved in (columns, conditional.shared_columns, conditional.layout.pattern.columns):
                position[moved] = fits[0].position[moved]
            if conditional.terms.target.evaluate_or_neg_inf(position[None])[0] > -np.inf:
                context.positions[chain] = position
        return fits

    def _fit_dominant_mode(self, context: WarmupContext) -> AssignmentFit:
        """Search the shared parameters' marginal, and move the chains to its modes."""
        conditional, centre, factor = self._conditional, np.empty(0), np.eye(0)
        if self._space:
            modes = context.initialize_at_modes(self._space).modes
            dominant = modes.weights.argmax()
            centre, factor = modes.means[dominant], modes.factors[dominant]
        elif context.tunes:
            for chain in np.flatnonzero(~context.pinned):
                position = context.positions[chain]
                context.positions[chain] = conditional.move_to_conditional_means(position)
        (position,) = conditional.embed_shared(centre[None], context.positions[0])
        return AssignmentFit(position, centre, factor, 0.0)

    def _search_mixture(
        self, space: GroupMarginalSpace, parameters: GroupParameters, context: WarmupContext
    ) -> None:
        """Repeat the search of the marginal, which was made with one mode of each group."""
        conditional, nodes = self._conditional, parameters.node_sets[0]
        space = space.with_mixture(
            bind_mixture(conditional, parameters.node_sets, parameters.components)
        )
        starts = nodes.centre + np.kron(np.eye(space.size), np.c_[list(_OPTIONS.start_offsets)])
        log_densities = space.create_search_problem(context.positions[0]).log_density(starts)
        (start,) = conditional.embed_shared(starts[[log_densities.argmax()]], context.positions[0])
        context.discard_search(space)
        context.search_modes(space, start)
        context.initialize_at_modes(space)

    def _follow_chain(self, parameters: GroupParameters, window: Window) -> GroupParameters:
        """Replace the nodes if the chain has left them, or other kernels have moved it."""
        conditional, position = self._conditional, window.positions[-1].copy()
        node_sets, discrete_columns = list(parameters.node_sets), conditional.discrete_columns
        fitted_count = len(conditional.shared_columns) + len(discrete_columns)
        is_stale = len(conditional.conditioning_columns) > fitted_count
        if self._space and not len(discrete_columns):
            (nodes,), path = node_sets, window.get_path(self._space)
            if path.ess > 2 * len(nodes.centre):
                whitened = (path.points - nodes.centre) @ nodes.whitening.T
                covariance = np.atleast_2d(np.cov(whitened.T))
                shift, scale = shrink_moments(whitened.mean(axis=0), covariance, path.ess)
                drift = shift @ shift + np.square(scale - np.eye(len(shift))).sum()
                is_stale |= drift > _OPTIONS.max_drift
                centre, factor = nodes.centre + nodes.factor @ shift, nodes.factor @ scale
                node_sets = [nodes._replace(centre=centre, factor=factor)]
        if not is_stale:
            return parameters
        if parameters.components:
            return self._move_mixture(parameters, position, node_sets[0])
        for index, nodes in reversed(list(enumerate(node_sets))):
            position[discrete_columns] = nodes.assignment
            start = nodes.get_central_fit(conditional.layout.pattern)
            node_sets[index] = place_nodes(conditional, position, nodes.centre, nodes.factor, start)
        crossed = self._analyse_crossed_factors(position, node_sets[0])
        return parameters._replace(node_sets=node_sets, crossed=crossed)

    def _move_mixture(
        self, parameters: GroupParameters, position: np.ndarray, nodes: InterpolationNodes
    ) -> GroupParameters:
        """Place every component at the centre of `nodes`, unless one loses a mode there."""
        conditional, (node_sets, _, components, _) = self._conditional, parameters
        (point,) = conditional.embed_shared(nodes.centre[None], position)
        point[conditional.discrete_columns] = nodes.assignment
        (fits, _, weights), _ = fit_mixture(bind_mixture(conditional, node_sets, components), point)
        if not weights[1:, :-1][np.array([c.is_active for c in components]) > 0].all():
            return parameters
        first, *others = (
            place_nodes(conditional, point, nodes.centre, nodes.factor, fit) for fit in fits
        )
        moved = [c._replace(nodes=new) for c, new in zip(components, others, strict=True)]
        return parameters._replace(node_sets=[first, *node_sets[1:]], components=moved)

    @np.errstate(all="ignore")
    def _analyse_crossed_factors(
        self, position: np.ndarray, nodes: InterpolationNodes
    ) -> CrossedPrecision:
        conditional, layout, empty = self._conditional, self._conditional.layout, np.empty(0)
        if not layout.crossed:
            return CrossedPrecision(empty, empty, empty, np.empty((0, layout.size)), empty)
        (point,) = conditional.embed_shared(nodes.centre[None], position)
        fit = nodes.get_central_fit(layout.pattern)
        precision = conditional.get_whitened_precision(point, fit).tocoo()
        sizes = [factor.columns.size for factor in layout.factors]
        levels = np.repeat(np.arange(len(sizes)), sizes)
        is_between = levels[precision.row] != levels[precision.col]
        indices = precision.row[is_between], precision.col[is_between]
        coupling = sparse.csr_array((precision.data[is_between], indices), precision.shape)
        start = np.random.default_rng(0).standard_normal(layout.size)
        try:
            values, vectors = eigsh(
                precision.tocsr(), MAX_EIGENDIRECTIONS, which="SA", v0=start, tol=0.01
            )
        except ArpackNoConvergence as error:
            values, vectors = error.eigenvalues, error.eigenvectors
        is_small = values < _OPTIONS.max_eigenvalue
        return CrossedPrecision(
            coupling.data,
            coupling.indices,
            coupling.indptr,
            np.ascontiguousarray(vectors.T[is_small]),
            # Finite differences can leave an eigenvalue that is too small, or negative.
            np.maximum(np.abs(values[is_small]), 1e-4),
        )
