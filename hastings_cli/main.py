"""The arguments of the ``hastings`` command, and its exit status.

Each command imports its work only when it runs, so that ``--help`` never waits for PyMC.
"""

import atexit
import gc
import io
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

BAD_INPUT = 2
NOT_CONVERGED = 3

app = typer.Typer(
    help="Metropolis-Hastings for PyMC: checked posteriors, model evidence and reports.",
    epilog=f"Exit status: 0 done, {BAD_INPUT} bad input, {NOT_CONVERGED} not converged.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # drawing boxes around the help would double its time
    context_settings={"help_option_names": ["-h", "--help"]},
)

TableFile = Annotated[Path, Argument(help="A CSV, TSV or xlsx table.", exists=True, dir_okay=False)]
Decimal = Annotated[
    Literal[".", ","] | None, Option(help="The decimal mark, where the table is ambiguous.")
]
Sheet = Annotated[str | None, Option(help="By default, the first sheet that has the columns.")]
Encoding = Annotated[
    str | None, Option(help="Such as cp1250. Text that is not Unicode is otherwise a guess.")
]
Family = Annotated[
    Literal["logistic", "gaussian", "poisson", "negative-binomial"],
    Option(help="The outcome's distribution: for yes/no or successes, measurements, or counts."),
]
Weights = Annotated[
    str | None, Option(metavar="COLUMN", help="How often each row occurs, in a frequency table.")
]
PriorScale = Annotated[
    float,
    Option(
        help="Prior sd of the change over one sd of a predictor: in log odds, log rates or sds "
        "of the outcome."
    ),
]
PRIOR_HELP = "in original units, for all coefficients or for one. Repeatable."
PriorMean = Annotated[list[str] | None, Option(metavar="[NAME=]X", help=f"Prior mean {PRIOR_HELP}")]
PriorSd = Annotated[list[str] | None, Option(metavar="[NAME=]X", help=f"Prior sd {PRIOR_HELP}")]
PriorGroupSd = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]X",
        help="Half-normal scale of the sd between groups, for all effects or for one, such as "
        "'1|site=0.5'. Repeatable.",
    ),
]
LkjEta = Annotated[float, Option(help="Shape of the LKJ prior on group effects' correlations.")]
Draws = Annotated[int | None, Option(min=1, help="Draws per chain. By default, as many as needed.")]
Tune = Annotated[int | None, Option(min=0, help="Steps per chain before the first kept draw.")]
Seed = Annotated[int | None, Option(min=0, help="Makes the run repeatable.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a page to share.")]
Save = Annotated[Path | None, Option(metavar="FILE.nc", help="Save the draws for ArviZ.")]
Json = Annotated[bool, Option("--json", help="Print only JSON.")]


@app.command()
def fit(
    file: TableFile,
    formula: Annotated[
        str,
        Argument(help='Such as "y ~ x + C(sex) + (1 | site)" or "cbind(successes, failures) ~ x".'),
    ],
    family: Family = "logistic",
    weights: Weights = None,
    prior_scale: PriorScale = 2.5,
    prior_mean: PriorMean = None,
    prior_sd: PriorSd = None,
    prior_group_sd: PriorGroupSd = None,
    lkj_eta: LkjEta = 2.0,
    draws: Draws = None,
    tune: Tune = None,
    seed: Seed = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    hypothesis: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT",
            help='A Bayes factor for a statement on coefficients, such as "age > 0", "age == 0" '
            'or "abs(age) < 0.1". Repeatable.',
        ),
    ] = None,
    against: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="The alternative. By default the complement or, for ==, the whole model.",
        ),
    ] = None,
    effects: Annotated[bool, Option("--effects", help="List every group's effects.")] = False,
    predict: Annotated[
        Path | None,
        Option(metavar="NEW.csv", help="Rows to predict for.", exists=True, dir_okay=False),
    ] = None,
    predictions: Annotated[
        Path | None, Option(metavar="OUT.csv", help="Where the predictions go.")
    ] = None,
    report: Report = None,
    save: Save = None,
    json: Json = False,
) -> None:
    """Fit a logistic, linear, Poisson or negative binomial regression."""
    from .destinations import Destinations
    from .regressions import Priors, read_new, read_problems
    from .tables.files import Dialect

    if against is not None and not hypothesis:
        raise ValueError("--against is the alternative to a --hypothesis, and needs one.")
    destinations = Destinations(file, report, save, predict, predictions)
    priors = Priors(prior_scale, prior_mean, prior_sd, prior_group_sd, lkj_eta)
    dialect = Dialect(decimal, sheet, encoding)
    table, (problem,) = read_problems(file, [formula], family, weights, priors, dialect)
    new = read_new(predict, problem.design, dialect, table) if predict else None

    from .fit import run
    from .hypotheses import Hypotheses
    from .runs import Sampling

    sampling = Sampling(draws, tune, seed, quiet=json)
    hypotheses = Hypotheses(hypothesis or [], against)
    _exit_unless_converged(
        run(table, problem, new, hypotheses, sampling, destinations, effects, json)
    )


@app.command()
def compare(
    file: TableFile,
    formulas: Annotated[list[str], Argument(help="Two or more, with the same outcome.")],
    family: Family = "logistic",
    weights: Weights = None,
    prior_scale: PriorScale = 2.5,
    prior_mean: PriorMean = None,
    prior_sd: PriorSd = None,
    prior_group_sd: PriorGroupSd = None,
    lkj_eta: LkjEta = 2.0,
    draws: Draws = None,
    tune: Tune = None,
    seed: Seed = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    report: Report = None,
    save: Save = None,
    json: Json = False,
) -> None:
    """Compare regressions by Bayes factors and LOO."""
    from .destinations import Destinations
    from .regressions import Priors, read_problems
    from .tables.files import Dialect

    if len(formulas) < 2 or len(set(formulas)) < len(formulas):
        raise ValueError("Pass two or more different formulas, each in quotes.")
    destinations = Destinations(file, report, save)
    priors = Priors(prior_scale, prior_mean, prior_sd, prior_group_sd, lkj_eta)
    dialect = Dialect(decimal, sheet, encoding)
    table, problems = read_problems(file, formulas, family, weights, priors, dialect)

    from .compare import run
    from .runs import Sampling

    _exit_unless_converged(
        run(table, problems, Sampling(draws, tune, seed, quiet=json), destinations, json)
    )


# A negative count is then refused as a count, not as an unknown option.
@app.command(context_settings={"ignore_unknown_options": True})
def proportion(
    data: Annotated[
        list[str],
        Argument(
            metavar="[TABLE] SUCCESSES TRIALS",
            help="Two counts; or a table of groups and its two columns of counts, which by "
            "default are successes and trials.",
        ),
    ],
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Names the groups. By default each row is one.")
    ] = None,
    alpha: Annotated[float, Option(help="First parameter of the Beta prior.")] = 1.0,
    beta: Annotated[float, Option(help="Second parameter of the Beta prior.")] = 1.0,
    proposal: Annotated[
        Literal["auto", "prior", "normal", "uniform"],
        Option(help="The sampler's choice, draws from the prior, or a random walk's step."),
    ] = "auto",
    step: Annotated[
        float | None, Option(help="The walk's sd or half-width in theta. By default, tuned.")
    ] = None,
    draws: Draws = None,
    tune: Tune = None,
    seed: Seed = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    report: Report = None,
    save: Save = None,
    json: Json = False,
) -> None:
    """Estimate one proportion, or the shrunken rates of many groups."""
    from .destinations import Destinations

    if len(data) == 2 and all(count.isdecimal() for count in data):
        if group:
            raise ValueError("--group names a column, so it needs a table.")
        file = None
    elif len(data) in (1, 3) and Path(data[0]).is_file():
        if proposal != "auto" or step is not None:
            raise ValueError("--proposal and --step are for one proportion, not for a table.")
        file = Path(data[0])
    else:
        raise ValueError(
            "Pass successes and trials as two whole numbers, or a table that exists and the names "
            f"of those two columns, not: {' '.join(data)}"
        )
    destinations = Destinations(file, report, save)

    from . import group_rates, rates
    from .runs import Sampling
    from .tables.files import Dialect

    sampling = Sampling(draws, tune, seed, quiet=json)
    if file:
        successes, trials = data[1:] or ["successes", "trials"]
        dialect = Dialect(decimal, sheet, encoding)
        table, counts = group_rates.read_groups(file, successes, trials, group, dialect)
        _exit_unless_converged(
            group_rates.run(table, counts, (alpha, beta), sampling, destinations, json)
        )
    else:
        study = {"successes": int(data[0]), "trials": int(data[1]), "alpha": alpha, "beta": beta}
        chosen = rates.choose_proposal(proposal, step)
        _exit_unless_converged(rates.run(study, chosen, sampling, destinations, json))


@app.command()
def report(
    file: Annotated[
        Path, Argument(help="A saved ArviZ result (netCDF).", exists=True, dir_okay=False)
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE.html", help="By default, beside the result."),
    ] = None,
) -> None:
    """Write the HTML report for a saved result."""
    from .destinations import Destinations
    from .report import run

    page = output or file.with_suffix(".html")
    Destinations(file, report=page)
    run(file, page)


@app.command()
def demo(
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="DIRECTORY", help="For the figures; else ./hastings-demo."
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, help="For the chains and the simulated data.")] = 1,
) -> None:
    """Run the classic studies against their exact answers."""
    from .demo import run

    _exit_unless_converged(run(output, seed))


def _exit_unless_converged(converged: bool) -> None:
    if not converged:
        raise typer.Exit(NOT_CONVERGED)


def main() -> None:
    """Run the command. A mistake in the input ends in one message, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Imports and long tables make millions of objects and few cycles: look for those less often.
    gc.set_threshold(200_000)
    # Every file is closed by then, and collecting at exit would take a third of a short run.
    atexit.register(gc.freeze)
    # Figures only go to files, so no display is needed.
    os.environ["MPLBACKEND"] = "agg"
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _print_to_stderr(
            f"Note: {message}", "yellow"
        )
        for meant_for_programmers in (DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", meant_for_programmers)
        # The models run on numba, which does not use that BLAS.
        warnings.filterwarnings("ignore", "PyTensor could not link to a BLAS")
        try:
            app(prog_name="hastings")
        except (ValueError, OSError, MemoryError) as error:
            _print_to_stderr(f"Error: {error}", "red")
            sys.exit(BAD_INPUT)


def _print_to_stderr(message: str, style: str) -> None:
    from .terminal import print_text

    print_text(message, style, stderr=True)
