"""How often the 95% interval of `evaluate_hypothesis` covers the exact log Bayes factor.

Run as ``python -m benchmarks.hypothesis_coverage [repeats] [time limit in minutes]``.
"""

import sys
import time

import numpy as np
import pandas as pd

import validation
from benchmarks.tables import print_table
from tests import hypothesis_problems as problems

# Observed means that give log Bayes factors of about 0, 10 and 35 in magnitude.
OBSERVATIONS = {
    "direction": ([0.02, 0, 0], [0.4, 0, 0], [0.81, 0, 0]),
    "interval": ([0.24, 0, 0], [0.56, 0, 0], [0.94, 0, 0]),
    "order": ([0, 0.01, 0.02], [0.3, 0, -0.28], [-1.15, 0, 1.15]),
    "point": ([0.22, 0, 0], [0.5, 0, 0], [0.87, 0, 0]),
}


def run_case(kind: str, observed: list[float], rng: np.random.Generator) -> dict[str, object]:
    """Test one hypothesis on fresh exact draws of the posterior."""
    idata, expected = (
        problems.sample_means(observed, rng),
        problems.compute_means_log_factor(kind, observed),
    )
    result = validation.evaluate_hypothesis(
        idata,
        problems.MEANS_HYPOTHESES[kind],
        problems.get_means_model(),
        None,
        rng,
        progressbar=False,
    )
    return {
        "hypothesis": kind,
        "log Bayes factor": round(float(expected), 1),
        "is_covered": abs(result.estimate - expected) <= 1.96 * result.mcse,
        "squared_error": (result.estimate - expected) ** 2,
        "reliable": result.reliable,
    }


def main(repeat_count: float = 200, max_minutes: float = np.inf) -> None:
    rng, deadline = np.random.default_rng(1), time.monotonic() + 60 * max_minutes
    rows = []
    for _ in range(int(repeat_count)):
        rows += [
            run_case(kind, case, rng) for kind, cases in OBSERVATIONS.items() for case in cases
        ]
        if time.monotonic() > deadline:
            break
    table = (
        pd.DataFrame(rows)
        .groupby(["hypothesis", "log Bayes factor"], sort=False)
        .agg(
            repeats=("reliable", "size"),
            reliable=("reliable", "sum"),
            coverage=("is_covered", lambda is_covered: f"{is_covered.mean():.1%}"),
            RMSE=("squared_error", lambda squares: np.sqrt(squares.mean())),
        )
    )
    print_table(table.reset_index())


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
