"""From pilots that disagree to weighted modes, and the jumps between them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from custom_steps.approximations.clusters import label_modes
from custom_steps.approximations.factor_model import FactorModel
from custom_steps.conditionals.annealing import Annealer, AnnealingLayout
from custom_steps.exploration.pilots import Draws, Pilots
from custom_steps.exploration.region import Region
from custom_steps.kernels.annealed_jumps import AnnealedJumps, JumpParameters

PATH_COUNT = 32  # For each mode and each number of temperatures.
TEMPERATURE_COUNTS = (0, 3, 8, 20, 50, 120, 300)
MIN_MODE_DRAWS = 30
OVERLAP_BATCH_COUNT = 6
ENTROPY_ERROR = 30.0  # With one more for each coordinate, it bounds the error of a crude log mass.
LIGHT_MODE_FRACTION = 0.1  # These jumps go by the roots of the masses, as a small one may be low.


@dataclass(frozen=True)
class Mode:
    """A region that the selected kernel does not leave."""

    draws: Draws
    is_reference: bool = False
    """Whether the kernel was tuned here."""
    has_pinned_start: bool = False
    """Whether a chain has to start here, so that it needs a jump out however light the mode is."""
    mass: float = np.nan
    """The estimated share of the posterior, or NaN if annealing could not estimate it."""


class ModeSet(NamedTuple):
    """The modes that hold the mass, the heaviest first, and the jumps that connect them."""

    modes: list[Mode]
    jumps: JumpParameters | None = None


def find_mode_set(
    pilots: Pilots,
    reference: Draws,
    pinned: np.ndarray,
    kernel: AnnealedJumps,
    requires_jumps: bool,
) -> ModeSet:
    """Compare the pilots and `pinned` starts with `reference`; weigh those that stay apart."""
    context, options = pilots.context, pilots.options
    unabsorbed = pilots.find_unabsorbed(np.vstack([pinned, pilots.points]), reference)
    modes = [Mode(reference, is_reference=True)]
    if unabsorbed:
        context.report_phase("Comparing modes")
        points = np.array(list(unabsorbed.values()))
        traces = pilots.sample_locally(points, reference, options.trace_round_counts[0])
        flags = (index < len(pinned) for index in unabsorbed)
        modes += [Mode(t, has_pinned_start=flag) for t, flag in zip(traces, flags, strict=True)]
        modes = _drop_far_lighter(_merge_overlapping(modes), kernel.layout)
    if len(modes) > 1 or requires_jumps:
        points = np.array([mode.draws.points[-1] for mode in modes])
        traces = pilots.sample_locally(points, reference, options.trace_round_counts[1])
        modes = [replace(mode, draws=trace) for mode, trace in zip(modes, traces, strict=True)]
        modes = [part for mode in modes for part in _split_clusters(mode, kernel.layout)]
        modes = _drop_far_lighter(_merge_overlapping(modes), kernel.layout)
    if len(modes) == 1 and not requires_jumps:
        return ModeSet([replace(modes[0], mass=1.0)])
    mode_set = _weigh_modes(modes, pilots, kernel.layout)
    return mode_set if len(mode_set.modes) > 1 or requires_jumps else ModeSet(mode_set.modes)


def _merge_overlapping(modes: list[Mode]) -> list[Mode]:
    """Keep one trace of each mode, the earliest in the list."""
    kept: list[tuple[Mode, Region]] = []
    for mode in modes:
        points = mode.draws.points[len(mode.draws.points) // 2 :]
        batches = np.array_split(points, min(OVERLAP_BATCH_COUNT, len(points)))
        for index, (other, region) in enumerate(kept):
            if np.any([region.find_overlaps(batch) for batch in batches], axis=0).all():
                is_pinned = other.has_pinned_start or mode.has_pinned_start
                kept[index] = replace(other, has_pinned_start=is_pinned), region
                break
        else:
            kept.append((mode, Region(mode.draws.points)))
    return [mode for mode, _ in kept]


def _drop_far_lighter(modes: list[Mode], layout: AnnealingLayout) -> list[Mode]:
    """Drop the modes whose mean log density is too low for any plausible entropy to make up."""
    log_masses = np.array(
        [
            np.median(mode.draws.log_densities) + layout.fit_mode(mode.draws.points).entropy
            for mode in modes
        ]
    )
    is_kept = log_masses > log_masses.max() - ENTROPY_ERROR - layout.target.size
    return [
        mode for mode, kept in zip(modes, is_kept, strict=True) if kept or mode.has_pinned_start
    ]


def _split_clusters(mode: Mode, layout: AnnealingLayout) -> list[Mode]:
    """Separate the modes that a trace has moved between, so that each gets an approximation."""
    points, log_densities = mode.draws
    factors = points[:, layout.continuous[: layout.factor_count]]
    if not (factors := factors[:, np.ptp(factors, axis=0) > 0]).size:
        return [mode]
    labels = label_modes(factors, log_densities)
    sizeable = np.flatnonzero(np.bincount(labels) >= MIN_MODE_DRAWS)
    return [replace(mode, draws=mode.draws.take(labels == label)) for label in sizeable] or [mode]


def _weigh_modes(modes: list[Mode], pilots: Pilots, layout: AnnealingLayout) -> ModeSet:
    """Add temperatures until the masses are bracketed tightly, dropping the negligible modes."""
    options, fits = pilots.options, [layout.fit_mode(mode.draws.points) for mode in modes]
    sweep_seconds = layout.sweep_evaluation_count * (pilots.evaluation_seconds + 1e-6)
    max_count = max(options.max_jump_seconds / (2 * sweep_seconds), TEMPERATURE_COUNTS[2])
    weights = np.full(len(modes), 1 / len(modes))
    for temperature_count in (count for count in TEMPERATURE_COUNTS if count <= max_count):
        lower, estimates, upper = _bracket_log_masses(
            modes, fits, weights, temperature_count, pilots, layout
        )
        is_heavy = ~(upper < lower.max() + options.min_log_mass)
        is_heavy[lower.argmax()] = True  # The bounds of an unconverged trace can cross.
        gap = float(np.max((upper - lower)[is_heavy]))
        kept = np.flatnonzero(is_heavy | [mode.has_pinned_start for mode in modes])
        masses = softmax(np.nan_to_num(estimates[kept], nan=-1e300, neginf=-1e300))
        modes, fits = [modes[index] for index in kept], [fits[index] for index in kept]
        roots = np.sqrt(masses) + 1e-3
        weights = (1 - LIGHT_MODE_FRACTION) * masses + LIGHT_MODE_FRACTION * roots / roots.sum()
        is_decided = len(modes) == 1 < len(is_heavy)
        if is_decided or gap < options.max_log_weight_gap or pilots.is_out_of_time():
            break
    is_usable = len(modes) == 1 or gap < options.max_usable_gap
    jumps = JumpParameters(fits, weights, temperature_count) if is_usable else None
    return ModeSet(
        [replace(modes[i], mass=masses[i] if is_usable else np.nan) for i in np.argsort(-masses)],
        jumps,
    )


@np.errstate(invalid="ignore")
def _bracket_log_masses(
    modes: list[Mode],
    fits: list[FactorModel],
    weights: np.ndarray,
    temperature_count: int,
    pilots: Pilots,
    layout: AnnealingLayout,
) -> np.ndarray:
    """Return rows of lower bounds, estimates and upper bounds (bidirectional Monte Carlo)."""
    annealer, brackets = Annealer(layout, fits, weights, pilots.rng), []
    for index, mode in enumerate(modes):
        rows = np.linspace(0, len(mode.draws.points) - 1, PATH_COUNT).astype(int)
        forward, reverse = annealer.get_log_weights(
            index, temperature_count, mode.draws.points[rows]
        )
        # A path that starts outside the support has no weight, and is a mere rejection.
        finite = forward[np.isfinite(forward)]
        lower = np.median(finite) + np.log(len(finite) / PATH_COUNT) if len(finite) else -np.inf
        estimate = (logsumexp(forward) - logsumexp(-reverse)) / 2
        brackets.append((lower, estimate, np.median(reverse)))
    return np.array(brackets).T
