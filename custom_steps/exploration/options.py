"""The sizes and budgets of the exploration."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExplorationOptions:
    """All budgets count work, so that the draws do not depend on a clock."""

    pilot_count: int = 16
    """They miss one of two equal basins once in 30,000 runs."""
    sweep_count: int = 60
    """Componentwise sweeps that bring each pilot from its start into a basin."""
    run_fraction: float = 0.5
    """The sweeps may take this fraction of the run's evaluations, or `min_seconds` if more."""
    min_seconds: float = 0.1
    max_swept_size: int = 100
    """Shared columns cost an evaluation each, so only this many are swept."""
    reference_step_count: int = 200
    """The length of the trace with which the pilots are compared."""
    batch_length: int = 5
    max_batch_count: int = 10
    """A pilot that has not joined the reference after this many batches may be in another mode."""
    trace_round_counts: tuple[int, int] = (20, 120)
    """Rounds of a batch and some sweeps: to cluster such pilots, and then to fit their modes."""
    max_trace_elements: int = 2**22
    min_log_mass: float = -8.5
    """A mode with a smaller log share of the mass is far below any Monte Carlo error."""
    max_jump_seconds: float = 5e-3
    """The estimated time of one annealed jump, which bounds its number of temperatures."""
    max_log_weight_gap: float = 3.0
    """The gap between reverse and forward log weights at which a fifth of the jumps succeed."""
    max_usable_gap: float = 12.0
    """With a larger gap, under one jump in fifty succeeds."""
