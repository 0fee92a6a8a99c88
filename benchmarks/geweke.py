"""False alarms and power of Geweke's test beside R's coda, and false alarms of the verdicts.

Needs Rscript with the coda package.
"""

import subprocess
import tempfile

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

import validation
from benchmarks.tables import print_table
from tests.validation.processes import simulate_ar1

CHAINS = 2000
RUNS = 200
CODA = """
arguments <- commandArgs(TRUE)
n <- as.integer(arguments[2])
chains <- matrix(readBin(arguments[1], "double", file.size(arguments[1]) / 8), nrow = n)
cat(apply(chains, 2, function(chain) coda::geweke.diag(chain)$z))
"""


def run_coda(chains: np.ndarray) -> np.ndarray:
    with tempfile.NamedTemporaryFile() as file:
        chains.tofile(file.name)
        command = ["Rscript", "-e", CODA, file.name, str(chains.shape[1])]
        return np.array(
            subprocess.check_output(command, text=True).replace("NA", "nan").split(), float
        )


def measure_alarms(label: str, chains: np.ndarray) -> dict[str, str]:
    z = validation.geweke(xr.Dataset({"x": (("chain", "draw"), chains)}))["x"].values
    return {
        "Chains": label,
        "Alarms": f"{np.mean(abs(z) > 1.96):.1%}",
        "Too short": f"{np.isnan(z).mean():.1%}",
        "coda's alarms": f"{np.mean(abs(run_coda(chains)) > 1.96):.1%}",
    }


def measure_verdicts(
    rng: np.random.Generator, family: str, rho: float, *shape: int
) -> dict[str, str]:
    exact = {"normal": stats.norm(), "lognormal": stats.lognorm(1), "Poisson": stats.poisson(0.5)}
    results = []
    for _ in range(RUNS):
        values = exact[family].ppf(stats.norm.cdf(simulate_ar1(rng, rho, *shape)))
        run = {"x": np.moveaxis(values, 0, -1)}
        comparison = validation.compare_to_exact(run, {"x": exact[family]})
        results.append([validation.convergence(run).verdict, comparison.verdict])
    convergence, comparison = np.mean(np.array(results) == "fail", axis=0)
    return {
        "Right draws": f"{shape[0]} {family}, {shape[1]} x {shape[2]:,} draws, rho {rho}",
        "`convergence` fails": f"{convergence:.1%}",
        "`compare_to_exact` fails": f"{comparison:.1%}",
    }


def main() -> None:
    rng = np.random.default_rng(1)
    sizes = [(1000, 0), (1000, 0.5), (1000, 0.9), (1000, 0.97), (1000, 0.99), (10_000, 0.99)]
    rows = [
        measure_alarms(f"n {n:,}, rho {rho}", simulate_ar1(rng, rho, CHAINS, n)) for n, rho in sizes
    ]
    rows.append(measure_alarms("n 1,000, lognormal", rng.lognormal(size=(CHAINS, 1000))))
    print_table(pd.DataFrame(rows))

    time = np.linspace(0, 1, 1000)
    drifts = {
        "trend of 0.5 sd, rho 0": (0, 0.5 * time),
        "trend of 2 sd, rho 0.9": (0.9, 2 * time),
        "first 10% off by 1 sd, rho 0.5": (0.5, time < 0.1),
        "start 10 sd away, rho 0.9": (0.9, 10 * 0.9 ** np.arange(1000)),
        "start 100 sd away, rho 0.9": (0.9, 100 * 0.9 ** np.arange(1000)),
    }
    rows = [
        measure_alarms(label, simulate_ar1(rng, rho, CHAINS, 1000) + drift)
        for label, (rho, drift) in drifts.items()
    ]
    print_table(pd.DataFrame(rows))

    runs = [
        ("normal", 0.9, 1, 1, 10_000),
        ("normal", 0.7, 10, 4, 1000),
        ("lognormal", 0.7, 10, 4, 1000),
        ("Poisson", 0.7, 10, 4, 1000),
    ]
    print_table(pd.DataFrame([measure_verdicts(rng, *run) for run in runs]))


if __name__ == "__main__":
    main()
