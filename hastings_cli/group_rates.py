"""``hastings proportion`` on a table of groups: rates shrunk by a hierarchical Beta-Binomial."""

from pathlib import Path

import pandas as pd

import ppl_models
import validation
from validation import regression

from .destinations import Destinations
from .regressions import describe_rows, get_row_fields
from .runs import Sampling, get_convergence_fields, get_evidence_fields, get_fields, write_files
from .tables.files import Dialect
from .tables.reading import Table, read_table
from .terminal import VERDICT_STYLES, print_json, print_table, print_text

POPULATION = {"mu": "mean rate", "rho": "correlation within a group", "kappa": "concentration"}


def read_groups(
    file: Path, successes: str, trials: str, group: str | None, dialect: Dialect
) -> tuple[Table, pd.DataFrame]:
    """Return the table, and each group's counts. Without a `group` column, each row is a group."""
    formula = f"p(`{successes}`, `{trials}`) ~ 1" + (f" + (1 | `{group}`)" if group else "")
    table = read_table(file, [formula], dialect)
    design = ppl_models.design_matrix(formula, table.frame)
    counts = pd.DataFrame({"successes": design.y, "trials": design.trials})
    if design.groups:
        (term,) = design.groups
        names = pd.Index([term.levels[index][0] for index in term.index], name=group)
    else:
        names = design.frame.index.map(str)
    return table, counts.groupby(names, sort=False).sum()


def run(
    table: Table,
    counts: pd.DataFrame,
    prior: tuple[float, float],
    sampling: Sampling,
    to: Destinations,
    json: bool,
) -> bool:
    """Sample, print and write the files. Return whether the run converged on the exact answer."""
    data = counts["successes"], counts["trials"]
    groups = list(counts.index)
    model = ppl_models.hierarchical_beta_binomial(*data, *prior, groups=groups, collapsed=True)
    exact = ppl_models.hierarchical_quadrature(*data, *prior)
    idata = sampling.run(model)
    check = validation.convergence(idata, list(exact.marginals), model=model)
    agreement = validation.compare_to_exact(idata, exact.marginals)
    evidence = sampling.estimate_evidence(idata, model)
    idata["posterior"]["theta"] = ppl_models.draw_rates(idata, *data, sampling.seed)
    rates = counts.assign(observed=data[0] / data[1])
    rates = rates.join(regression.summarize_intervals(idata["posterior"]["theta"]))
    # The concentration has no mean, so all three are given by their quantiles.
    shares = {"median": 0.5, "lower": 0.025, "upper": 0.975}
    population = idata["posterior"].to_dataset()[list(POPULATION)].to_dataframe()
    population = population.quantile(list(shares.values())).set_axis(list(shares)).T
    title = f"{len(counts):,} rates, shrunk by a hierarchical Beta-Binomial"

    if json:
        document = {
            "groups": rates.to_dict("index"),
            **population.to_dict("index"),
            "rows": get_row_fields(table),
            "exact": {"log_evidence": exact.log_evidence},
            "agreement": get_fields(agreement, "verdict", "reason"),
            "convergence": get_convergence_fields(check),
            "log_evidence": get_evidence_fields(evidence),
        }
        print_json(document)
    else:
        print_text(title, "bold")
        print_text(describe_rows(table))
        print_table(regression.format_table(rates))
        print_text("The population of rates, Beta(mu kappa, (1 - mu) kappa):")
        labels = {name: f"{name}, {meaning}" for name, meaning in POPULATION.items()}
        print_table(population.rename(index=labels, columns=regression.HEADINGS))
        for result in (agreement, check):
            print_text(result.headline(), VERDICT_STYLES[result.verdict])
        print_text(
            f"{evidence.headline()}\nThe log evidence by quadrature is {exact.log_evidence:.4f}."
        )
    write_files(
        idata,
        to,
        json,
        model=model,
        exact=exact.marginals,
        evidence=evidence,
        var_names=["mu", "rho", "theta"],
        title=title,
        tables={"Observed and shrunken rates": regression.format_table(rates)},
    )
    return check.verdict == agreement.verdict == "pass"
