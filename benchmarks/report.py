"""Time the diagnostics and the report on long runs and on many parameters."""

import tempfile
import time
from functools import partial
from pathlib import Path

import arviz_base
import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.tables import print_table
from tests.validation.processes import simulate_ar1
from validation import compare_to_exact, convergence, geweke, report


def measure(parameters: int, draws: int, page: Path) -> dict[str, object]:
    rng = np.random.default_rng(1)
    values = np.moveaxis(simulate_ar1(rng, 0.5, parameters, 4, draws), 0, -1)
    rates = {"acceptance_rate": rng.random((4, draws))}
    idata = arviz_base.from_dict({"posterior": {"x": values}, "sample_stats": rates})
    jobs = {
        "geweke": geweke,
        "convergence": convergence,
        "compare_to_exact": partial(compare_to_exact, exact={"x": stats.norm()}),
        "report": partial(report, path=page),
    }
    row: dict[str, object] = {"Parameters": parameters, "Draws": f"4 x {draws:,}"}
    for name, job in jobs.items():
        start = time.process_time()
        job(idata)
        row[f"`{name}`, s"] = time.process_time() - start
    return row | {"Page, MB": page.stat().st_size / 1e6}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sizes = [(1, 1000), (1, 250_000), (1, 1_000_000), (8, 250_000), (200, 1000)]
        print_table(pd.DataFrame([measure(*size, Path(directory, "page.html")) for size in sizes]))
