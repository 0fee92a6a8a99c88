"""Time the ``hastings`` command as a user meets it, and the redraw of the notebook's explorer."""

import contextlib
import io
import os
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from scipy.special import expit

from benchmarks.tables import print_table

ANES_PATH = str(Path(__file__).parents[1] / "examples" / "anes96.csv")
COMMANDS = {
    "--help": ["--help"],
    "demo": ["demo"],
    "proportion": ["proportion", "49", "100", "--seed", "1"],
    "fit, 944 rows": [
        "fit",
        ANES_PATH,
        "vote ~ PID + age + C(educ)",
        "--seed",
        "1",
        "--save",
        "a.nc",
    ],
    "report, of that fit": ["report", "a.nc"],
    "compare, 2 models": ["compare", ANES_PATH, "vote ~ PID", "vote ~ PID + income", "--seed", "1"],
    "fit, 1,000,000 rows": ["fit", "large.csv", "y ~ a + b + c + group", "--seed", "1"],
}


def write_large_table(path: Path, rows: int = 1_000_000) -> None:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 8)).round(5), columns=list("abcdefgh"))
    frame["group"] = rng.choice(["north", "south", "east"], rows)
    frame.assign(y=rng.binomial(1, expit(frame["a"]))).to_csv(path, index=False)


def time_command(arguments: list[str], directory: str) -> dict[str, float]:
    """Run twice, first with empty caches of compiled code."""
    command, measurements = Path(sysconfig.get_path("scripts")) / "hastings", {}
    with tempfile.TemporaryDirectory() as cache:
        caches = {"NUMBA_CACHE_DIR": cache, "PYTENSOR_FLAGS": f"base_compiledir={cache}"}
        for state in ("cold", "warm"):
            start = time.perf_counter()
            process = psutil.Popen(
                [command, *arguments],
                cwd=directory,
                env=os.environ | caches,
                stdout=subprocess.DEVNULL,
            )
            # The system's own peak for a child would include this process's memory.
            peak = 0
            while process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    peak = max(peak, process.memory_info().rss)
                time.sleep(0.005)
            if process.wait():
                raise RuntimeError(f"hastings {arguments} failed")
            measurements[f"{state} (s)"] = time.perf_counter() - start
    return measurements | {"peak MB, warm": peak / 1e6}


def time_slowest_redraw() -> float:
    """Time what the explorer does for new settings, once the notebook has drawn each target."""
    from scipy import stats

    import custom_steps as cs
    import ppl_models as models
    from validation.teaching import plot_step_sizes, plot_walks

    seconds = []
    for target in (models.standard_normal(), models.correlated_normal(), models.two_modes()):
        plot_step_sizes(target, 0.5).savefig(io.BytesIO())
        for proposal in (
            cs.RandomWalk(2),
            cs.RandomWalk(2, "uniform"),
            cs.Independent(stats.norm()),
        ):
            start = time.perf_counter()
            plot_walks(target, {"": proposal}, draws=2000).savefig(io.BytesIO())
            seconds.append(time.perf_counter() - start)
    return max(seconds)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_large_table(Path(directory) / "large.csv")
        rows = [
            {"task": name} | time_command(arguments, directory)
            for name, arguments in COMMANDS.items()
        ]
    print_table(
        pd.DataFrame(
            [*rows, {"task": "explorer, slowest redraw", "warm (s)": time_slowest_redraw()}]
        )
    )


if __name__ == "__main__":
    main()
