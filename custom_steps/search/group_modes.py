"""A scan of every group's conditional at once, for modes that its fit does not cover.

Groups are independent given the other variables, so one evaluation of the density serves a point on
a line through each group. Local maxima along the lines are refined by compass search and then by
Newton's method. The prior and the likelihood are also scanned separately: a narrow peak of one
stands out even where the other is steep.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from custom_steps.analysis.term_sums import evaluate_term_sums
from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.conditionals.grouped.interpolation import InterpolationNodes, place_nodes
from custom_steps.conditionals.grouped.mixture import (
    MIN_SQUARED_SEPARATION,
    ModeComponent,
    bind_mixture,
    fit_mixture,
)
from custom_steps.target.block import Block

_POSTERIOR, _PRIOR, _LIKELIHOOD = range(3)
_BATCH_ELEMENTS = 2**20


@dataclass(frozen=True)
class ScanOptions:
    """The extent and resolution of the scan."""

    grid_size: int = 300
    """The points of each of a line's two grids: one is geometric, and one uniform."""
    geometric_reach: float = 300.0
    uniform_reach: float = 6.0
    """In units of the prior's spread."""
    prior_draw_count: int = 24
    max_posterior_peaks: int = 16
    max_factor_peaks: int = 3
    """For each line: the peaks of the conditional, and those of the prior or the likelihood."""
    compass_iterations: int = 12
    newton_iterations: int = 20
    max_components: int = 24
    min_log_mass: float = -25.0
    """Relative to the group's known modes. It applies only if no other variable can change it."""


_OPTIONS = ScanOptions()


@np.errstate(all="ignore")
def find_group_modes(
    conditional: GroupConditional,
    position: np.ndarray,
    node_sets: Sequence[InterpolationNodes],
    components: Sequence[ModeComponent],
    rng: np.random.Generator,
) -> list[ModeComponent]:
    """Return `components`, then components for the further modes that exist at `position`."""
    layout, result = conditional.layout, list(components)
    if conditional.is_log_concave:
        return result
    (centre,) = conditional.get_shared(position[None])
    known_fits, known_masks = _fit_known_modes(conditional, position, node_sets, components)
    position = position.copy()
    position[layout.pattern.columns] = known_fits[0, : layout.size]
    for index, offset in enumerate(layout.group_offsets[:-1]):
        scan = _FactorScan(conditional, index, position, known_fits[0])
        groups = slice(offset, layout.group_offsets[index + 1])
        modes = scan.find_new_modes(known_fits, known_masks[:, groups], rng)
        for start, is_found in modes[: _OPTIONS.max_components - len(result)]:
            is_active = np.zeros(layout.group_offsets[-1])
            is_active[groups] = is_found
            nodes = place_nodes(conditional, position, centre, node_sets[0].factor, start)
            result.append(ModeComponent(nodes, is_active))
    return result


def _fit_known_modes(
    conditional: GroupConditional,
    position: np.ndarray,
    node_sets: Sequence[InterpolationNodes],
    components: Sequence[ModeComponent],
) -> tuple[np.ndarray, np.ndarray]:
    """Return each component's converged fit at `position`, and the mask of its groups."""
    masks = [np.ones(conditional.layout.group_offsets[-1]), *(c.is_active for c in components)]
    if components:
        starts = fit_mixture(bind_mixture(conditional, node_sets, components), position)[0].fits
    else:  # Most models have no mixture, so its functions are not compiled.
        starts = node_sets[0].get_central_fit(conditional.layout.pattern)[None]
    return conditional.refine(np.tile(position, (len(starts), 1)), starts)[0], np.array(masks) > 0


class _FactorScan:
    """The conditionals of one factor's groups. Values have the shape (rows, groups, width)."""

    def __init__(
        self, conditional: GroupConditional, index: int, position: np.ndarray, fit: np.ndarray
    ) -> None:
        self._conditional, self._position, self._fit = conditional, position, fit
        self._factor = factor = conditional.layout.factors[index]
        start = conditional.layout.levels[index].start
        self._mean_indices = start + np.arange(factor.columns.size).reshape(factor.columns.shape)
        self._scale_indices = conditional.layout.size + self._mean_indices
        self._means, self._scales = fit[self._mean_indices], np.exp(fit[self._scale_indices])
        is_prior = np.zeros(conditional.terms.count, bool)
        for block in conditional.terms.blocks:
            is_prior[block.terms] = any(block.source is v.rv for v in factor.variables)
        self._sums = conditional.terms.bind_sums(2 * factor.term_groups + is_prior)

    def find_new_modes(
        self, known_fits: np.ndarray, known_masks: np.ndarray, rng: np.random.Generator
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return fits, each with a mask of the groups in which it is at a new mode."""
        known = [
            (fit[self._mean_indices], np.exp(fit[self._scale_indices]), mask)
            for fit, mask in zip(known_fits, known_masks, strict=True)
        ]
        min_log_mass = self._evaluate(self._means[None])[_POSTERIOR, 0] + _OPTIONS.min_log_mass
        min_log_mass += np.log(self._scales).sum(axis=1)
        if len(self._conditional.conditioning_columns):
            min_log_mass[:] = -np.inf
        fits, log_masses = [], []
        for values, scales in self._iter_starts(rng):
            fit, log_mass = self._refine(values, scales)
            means, scales = fit[self._mean_indices], np.exp(fit[self._scale_indices])
            is_new = log_mass > min_log_mass
            for known_means, known_scales, mask in known:
                distances = ((means - known_means) / np.minimum(scales, known_scales)) ** 2
                is_new &= ~mask | (distances.sum(axis=1) > MIN_SQUARED_SEPARATION)
            if is_new.any():
                known.append((means, scales, is_new))
                fits.append(fit)
                log_masses.append(np.where(is_new, log_mass, -np.inf))
        return self._pack_modes(np.array(fits), np.array(log_masses)) if fits else []

    def _pack_modes(
        self, fits: np.ndarray, log_masses: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Combine every group's heaviest new mode in one fit, its next in another, and so on."""
        packed, groups = [], np.arange(log_masses.shape[1])
        for rows in np.argsort(-log_masses, axis=0):
            if (is_found := log_masses[rows, groups] > -np.inf).any():
                fit = self._fit.copy()
                for indices in (self._mean_indices[is_found], self._scale_indices[is_found]):
                    fit[indices] = fits[rows[is_found, None], indices]
                packed.append((fit, is_found))
        return packed

    def _evaluate(self, values: np.ndarray) -> np.ndarray:
        """Return the log posterior, prior and likelihood, each by row and group."""
        points = np.tile(self._position, (len(values), 1))
        points[:, self._factor.columns] = values
        sums = np.empty((len(values), 2 * len(self._means) + 2))
        evaluate_term_sums(self._sums.handle, points, sums)
        likelihood, prior = sums[:, :-2:2], sums[:, 1:-2:2]
        results = np.array([prior + likelihood, prior, likelihood])
        return np.where(results < np.inf, results, -np.inf)

    def _iter_starts(self, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield values and scales. A group for which there is no start has the value NaN."""
        draws, width = self._draw_prior(rng), self._means.shape[1]
        centre = np.median(draws, axis=0)
        spread = np.fmax(np.quantile(abs(draws - centre), 0.7, axis=0), self._scales)
        grid = np.linspace(-1, 1, _OPTIONS.grid_size)[:, None]
        oblique = rng.standard_normal((2 * (width - 1), width))
        for axis in np.vstack([np.eye(width), oblique / abs(oblique).max(axis=1, keepdims=True)]):
            direction = axis * (spread + abs(centre - self._means))
            resolution = 1 / abs(direction / self._scales).max(axis=1)
            growth = np.arcsinh(_OPTIONS.geometric_reach / resolution)
            yield from self._scan_line(direction, grid, resolution, growth)
            yield from self._scan_line(direction, _OPTIONS.uniform_reach * grid)
        if width > 1:  # Lines cover only a small part of several dimensions.
            yield from ((draw, np.minimum(self._scales, spread / 20)) for draw in draws)

    def _draw_prior(self, rng: np.random.Generator) -> np.ndarray:
        """Return draws of the prior, or of a broad normal if the prior cannot be drawn from."""
        target, count = self._conditional.terms.target, _OPTIONS.prior_draw_count
        block = Block(target, [v for v in target.variables if v in self._factor.variables])
        draws = np.reshape(
            target.draw_prior(rng, count, block.variables, self._position), (-1, block.size)
        )
        draws = block.embed(draws, self._position)[:, self._factor.columns]
        noise = rng.standard_normal((count - len(draws), *self._means.shape))
        return np.concatenate([draws, self._means + 3 * (1 + abs(self._means)) * noise])

    def _scan_line(
        self,
        direction: np.ndarray,
        grid: np.ndarray,
        resolution: np.ndarray | None = None,
        growth: np.ndarray | None = None,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the highest peaks on `grid`, or on ``resolution * sinh(growth * grid)``."""
        groups = np.arange(len(self._means))

        def get_offsets(indices: np.ndarray) -> np.ndarray:
            offsets = grid[indices, 0] + 0 * groups
            return offsets if resolution is None else resolution * np.sinh(growth * offsets)

        def evaluate(offsets: np.ndarray) -> np.ndarray:
            return self._evaluate(self._means + offsets[..., None] * direction)

        heights = np.full((3, _OPTIONS.max_posterior_peaks, len(groups)), -np.inf)
        peaks = np.ones(heights.shape, int)
        batch_size = 8 + _BATCH_ELEMENTS // len(self._position)
        for start in range(0, len(grid) - 2, batch_size):
            indices = np.arange(start, min(start + batch_size + 2, len(grid)))[:, None]
            values = evaluate(get_offsets(indices))
            left, middle, right = values[:, :-2], values[:, 1:-1], values[:, 2:]
            # Rounding error makes local maxima on a plateau.
            is_peak = (middle >= np.maximum(left, right)) & (2 * middle - left - right > 1e-6)
            heights = np.concatenate([heights, np.where(is_peak, middle, -np.inf)], axis=1)
            peaks = np.concatenate([peaks, np.broadcast_to(indices[1:-1], middle.shape)], axis=1)
            order = np.argsort(-heights, axis=1, kind="stable")[:, : _OPTIONS.max_posterior_peaks]
            heights, peaks = (np.take_along_axis(array, order, 1) for array in (heights, peaks))
        heights[
            [_PRIOR, _LIKELIHOOD], 0 if resolution is None else _OPTIONS.max_factor_peaks :
        ] = -np.inf
        for series, rank in np.argwhere((heights > -np.inf).any(axis=2)):
            height, peak = heights[series, rank], peaks[series, rank]
            is_peak, offset = height > -np.inf, get_offsets(peak)
            scale = step = (get_offsets(peak + 1) - get_offsets(peak - 1)) / 2
            if series == _POSTERIOR:  # The line's origin is the known mode.
                is_peak &= abs(offset) > np.maximum(
                    step, 1 / abs(direction / self._scales).max(axis=1)
                )
            if not is_peak.any():
                continue
            for _ in range(_OPTIONS.compass_iterations):
                step = step / 2
                left, right = evaluate(offset + np.outer([-1, 1], step))[series]
                scale = np.where(2 * height - left - right > 1, step, scale)
                best = np.array([height, left, right]).argmax(axis=0)
                offset = offset + np.array([0, -1, 1])[best] * step
                height = np.max([height, left, right], axis=0)
            values = self._means + np.where(is_peak, offset, np.nan)[:, None] * direction
            yield values, np.where(direction != 0, abs(scale[:, None] * direction), self._scales)

    def _refine(self, values: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return Newton's fit from a start, and each group's log mass: -inf unless at a mode."""
        has_start = self._evaluate(np.where(np.isnan(values), self._means, values)[None])[0, 0]
        has_start = (has_start > -np.inf) & ~np.isnan(values).any(axis=1)
        start = self._fit.copy()
        start[self._mean_indices[has_start]] = values[has_start]
        start[self._scale_indices[has_start]] = np.log(scales[has_start])
        (fit,), _ = self._conditional.refine(
            self._position[None], start, max_iterations=_OPTIONS.newton_iterations
        )
        means, log_scales = fit[self._mean_indices], fit[self._scale_indices]
        axes = np.eye(means.shape[1])
        displacements = 2 * np.vstack([0 * axes[0], axes, -axes])[:, None] * np.exp(log_scales)
        height, *neighbours = self._evaluate(means + displacements)[_POSTERIOR]
        is_mode = has_start & (height > np.max(neighbours, axis=0))
        return fit, np.where(is_mode, height + log_scales.sum(axis=1), -np.inf)
