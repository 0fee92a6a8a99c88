"""The evidence on one kernel and one model, gathered a round of replicates at a time."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from custom_steps.toolkit import check_counts

from . import statistics
from .movement import compute_squared_jumps, count_duplicates, is_confined
from .outcome import check_level
from .quantities import Quantities
from .runner import Batch, KernelProfile, PilotJob
from .testbed import Testbed
from .workers import Workers

_PILOT_DRAWS = 4000
_REFERENCES = 8  # fresh draws for each run; they cost far less than its steps
_RUNS_PER_TUNING = 250
_MIN_RUNS = 1000
_NUMBERS_PER_EVALUATION = 100  # scoring a row of this size costs about as much as a density
_MIN_DUPLICATES = (
    5  # so many runs never end on one real number, or outside the support, by rounding alone
)


@dataclass(frozen=True)
class Settings:
    """The options of a check, for one model."""

    steps: int
    tune: int | None
    reversible: bool
    replicates: int | None
    level: float
    max_runs: int  # the default `replicates` for the cheapest of kernels

    def __post_init__(self) -> None:
        check_counts(100, replicates=self.replicates)
        check_counts(1, steps=self.steps)
        check_counts(0, tune=self.tune)
        check_level(self.level)


@dataclass(frozen=True)
class PilotRun:
    """The measurements of a kernel's pilot run."""

    profile: KernelProfile
    replicates: int  # the minimum for a pass
    jump_where_tuned: float  # mean squared, of the slowest coordinate
    confined: bool


def check_no_point_masses(testbed: Testbed, rng: np.random.Generator) -> None:
    """Raise ValueError if exact draws of a continuous parameter repeat themselves."""
    rows = testbed.draw(rng, _PILOT_DRAWS)
    for column in testbed.real:
        # In single precision many values repeat. A point mass stands out from the tenth commonest.
        counts = count_duplicates(rows[:, column])
        if counts[0] >= (_MIN_DUPLICATES - 1) * (counts[9] if len(counts) > 9 else 1):
            raise ValueError(
                f"The model cannot be simulated: draws of {testbed.coordinates[column]} repeat one "
                "value. Its prior has a point mass, or is too extreme for floats."
            )


class Trial:
    """Short runs from exact posterior draws, beside fresh draws of the joint distribution."""

    def __init__(
        self,
        quantities: Quantities,
        workers: Workers,
        settings: Settings,
        rng: np.random.Generator,
    ) -> None:
        self._testbed = testbed = quantities.testbed
        self._quantities, self._workers, self._settings, self._rng = (
            quantities,
            workers,
            settings,
            rng,
        )
        pilot = testbed.draw(rng, _PILOT_DRAWS)
        self._pilot = np.sort(quantities(pilot), axis=0)
        quartiles = np.quantile(pilot, [0.25, 0.75], axis=0)
        self._scale = np.where(np.ptp(quartiles, axis=0) > 0, np.ptp(quartiles, axis=0), 1)
        self._pilot_job = PilotJob(
            pilot[0], _build_history_trials(testbed, pilot[1:]), settings.tune
        )
        self._rounds: list[dict[str, np.ndarray]] = []
        self.runs = 0
        self._impossible: dict[str, str] = {}  # by quantity, what no correct kernel does to it

    def run_pilot(self) -> PilotRun:
        """Profile the kernel, and choose the number of replicates from its cost."""
        (profile,) = self._workers.map("profile_kernel", [self._pilot_job], "pilot run")
        cost = max(1, round(profile.evaluations + self._testbed.size / _NUMBERS_PER_EVALUATION))
        affordable = max(_MIN_RUNS, self._settings.max_runs // cost // _MIN_RUNS * _MIN_RUNS)
        chain = profile.chain
        rows = np.tile(self._pilot_job.tuning_row, (len(chain), 1))
        rows[:, : self._testbed.dimension] = chain
        where_tuned = (
            compute_squared_jumps(self._testbed, rows[:-8], rows[8:], self._scale)
            .mean(axis=0)
            .min()
        )
        confined = is_confined(chain[:, self._testbed.real])
        return PilotRun(profile, self._settings.replicates or affordable, where_tuned, confined)

    def extend(self, runs: int, profile: KernelProfile) -> None:
        """Run replicates until there are `runs`, in rounds that keep the memory bounded."""
        max_round_size = max(_RUNS_PER_TUNING, 200_000 // self._testbed.size)
        while self.runs < runs:
            self._run_round(min(runs - self.runs, max_round_size), profile)

    def _run_round(self, count: int, profile: KernelProfile) -> None:
        rng, settings = self._rng, self._settings
        tunings = -(-count // _RUNS_PER_TUNING)
        rows = self._testbed.draw(rng, tunings + count * (1 + _REFERENCES))
        tuning_rows, starts, fresh = np.split(rows, [tunings, tunings + count])
        lengths = np.full((count, 1), settings.steps)
        if settings.reversible:
            lengths = np.column_stack([lengths, rng.integers(settings.steps + 1, size=count)])
        self.runs += count
        states = self._run(tuning_rows, starts, lengths, profile, f"replicates up to {self.runs:,}")
        for column in np.flatnonzero(~np.isfinite(states).all(axis=(0, 1, 2))):
            self._impossible[self._testbed.coordinates[column]] = "not finite"
        states = np.nan_to_num(states, posinf=0, neginf=0)
        # (runs, states, columns): the start, then each arm in turn, all with the run's own data.
        paths = np.repeat(starts[:, None], 1 + states[0, ..., 0].size, axis=1)
        paths[:, 1:, : self._testbed.dimension] = states.reshape(count, -1, self._testbed.dimension)
        self._score(paths, lengths, fresh)

    def _run(
        self,
        tuning_rows: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray,
        profile: KernelProfile,
        title: str,
    ) -> np.ndarray:
        # A kernel tuned on one data set may not move on another, so each run takes the tuning
        # whose data are nearest. The choice never looks at its parameters, and so biases nothing.
        data = slice(self._testbed.dimension, None)
        scaled = [np.arcsinh(rows / self._scale)[:, data] for rows in (starts, tuning_rows)]
        ties = 1e-9 * self._rng.random((len(starts), len(tuning_rows)))
        nearest = (cdist(*scaled) + ties).argmin(axis=1)
        tune, seeds = self._settings.tune, self._rng.integers(2**63, size=len(tuning_rows)).tolist()
        batches = [
            Batch(
                tuning_rows[i],
                starts[nearest == i],
                lengths[nearest == i],
                tune,
                profile.reset,
                profile.rewind,
                seeds[i],
            )
            for i in np.unique(nearest)
        ]
        states = np.concatenate(self._workers.map("run", batches, title))
        return states[np.argsort(np.argsort(nearest, kind="stable"))]

    def _score(self, paths: np.ndarray, lengths: np.ndarray, fresh: np.ndarray) -> None:
        steps = self._settings.steps
        values = self._quantities(paths)
        levels = statistics.compute_percentiles(values[:, : steps + 1], self._pilot)
        reference = statistics.compute_percentiles(self._quantities(fresh), self._pilot)
        # Every state of a correct run has the joint distribution, so each can be averaged in.
        visited = statistics.compute_mean_scores(levels[:, 1:])
        start, end = paths[:, 0], paths[:, steps]
        results = {
            "paired": visited - statistics.compute_mean_scores(levels[:, :1]),
            "two-sample": visited
            - statistics.compute_mean_scores(reference.reshape(len(paths), _REFERENCES, -1)),
            "ends": levels[:, -1],
            "reference": reference,
            "jumps": compute_squared_jumps(self._testbed, start[:500], end[:500], self._scale),
            "arrivals": np.where(end == start, np.nan, end)[:, self._testbed.real],
            "departures": start[:, self._testbed.real],
            "outside": ~np.isfinite(self._testbed.log_density(end)),
        }
        if self._settings.reversible:
            # By reversibility the two arms join into one chain, with the start at a random index.
            backward = (np.arange(steps) >= steps - lengths[:, 1:])[..., None]
            others = np.where(backward, values[:, :steps:-1], values[:, 1 : steps + 1])
            results["rank"] = statistics.compute_random_ranks(values[:, 0], others, self._rng)
        self._rounds.append(results)
        if self._concatenate_rounds("outside").sum() >= _MIN_DUPLICATES:
            self._impossible["the point"] = "outside the support"
        ends = self._concatenate_rounds("departures").T, self._concatenate_rounds("arrivals").T
        for column, departures, arrivals in zip(self._testbed.real, *ends, strict=True):
            # Exact draws show how often values repeat by rounding, as they do in single precision.
            if count_duplicates(arrivals)[0] >= _MIN_DUPLICATES * count_duplicates(departures)[0]:
                self._impossible.setdefault(
                    self._testbed.coordinates[column], "concentrated on one value"
                )

    def find_slowest_coordinate(self) -> tuple[str, float]:
        """Return the coordinate that moves least, and its mean squared jump."""
        means = self._concatenate_rounds("jumps").mean(axis=0)
        return self._testbed.coordinates[means.argmin()], float(means.min())

    def compute_findings(self, analyses: int) -> pd.DataFrame:
        """Test all runs so far. The p-values allow for `analyses` interim analyses."""
        names = self._quantities.names
        tables = [
            statistics.run_zero_mean_test(self._concatenate_rounds(x), names, x)
            for x in ("two-sample", "paired")
        ]
        tables.append(
            statistics.run_two_sample_test(
                self._concatenate_rounds("ends"), self._concatenate_rounds("reference"), names
            )
        )
        if self._settings.reversible:
            tables.append(statistics.run_rank_test(self._concatenate_rounds("rank"), names))
        if self._impossible:
            results = {
                "quantity": list(self._impossible),
                "direction": [*self._impossible.values()],
            }
            tables.insert(0, pd.DataFrame(results).assign(test="support", p_value=0.0))
        return statistics.summarise_findings(tables, analyses)

    def compute_uniforms(self, findings: pd.DataFrame) -> dict[str, np.ndarray]:
        """Return values that should be uniform, one a run, for the strongest findings."""
        names = self._quantities.names
        ends, reference = (self._concatenate_rounds(name) for name in ("ends", "reference"))
        ends, reference = (x + 1e-9 * self._rng.random(x.shape) for x in (ends, reference))
        levels = statistics.compute_percentiles(ends, np.sort(reference, axis=0))
        results = {}
        for row in findings.dropna().drop_duplicates("column").head(6).itertuples():
            column = int(row.column)
            if row.test == "rank":
                results[f"{names[column]}: rank of the start"] = self._concatenate_rounds("rank")[
                    :, column
                ]
            else:
                results[names[column]] = levels[:, column]
        return results

    def _concatenate_rounds(self, name: str) -> np.ndarray:
        return np.concatenate([results[name] for results in self._rounds])


def _build_history_trials(testbed: Testbed, rows: np.ndarray) -> np.ndarray:
    # The densest starts go first: a slice sampler that remembers a higher density never returns.
    densest = rows[np.argsort(-testbed.log_density(rows))[:60]].reshape(20, 3, -1)
    # Sorted, a discrete start often follows a past at the same point, but with other data.
    starts = rows[:120][np.lexsort(rows[:120, : testbed.dimension].T)]
    return np.vstack([densest, np.stack([starts, np.roll(starts, 1, 0), rows[-120:]], axis=1)])
