"""``hastings proportion``: the Beta-Bernoulli study on the user's counts."""

from typing import Any

import custom_steps as cs
import ppl_models
import validation

from .destinations import Destinations
from .runs import Sampling, get_convergence_fields, get_evidence_fields, get_fields, write_files
from .terminal import VERDICT_STYLES, print_json, print_table, print_text


def choose_proposal(name: str, step: float | None) -> cs.Proposal | None:
    """Turn the options into a proposal. A step size alone asks for a normal step."""
    if name == "prior" and step is not None:
        raise ValueError("--step is the size of a random walk's step: --proposal prior has none.")
    if name == "prior":
        return cs.FromPrior()
    if name == "auto" and step is None:
        return None
    return cs.RandomWalk(step, step="uniform" if name == "uniform" else "normal")


def describe(study: dict[str, Any]) -> str:
    """State the data, the prior and the exact posterior."""
    data = "{successes:,} successes in {trials:,} trials, prior Beta({alpha:g}, {beta:g})"
    a, b = ppl_models.beta_posterior(**study).args
    return f"{data.format_map(study)}, exact posterior Beta({a:.15g}, {b:.15g})"


def run(
    study: dict[str, Any],
    proposal: cs.Proposal | None,
    sampling: Sampling,
    to: Destinations,
    json: bool,
) -> bool:
    """Sample, print and write the files. Return whether the run converged on the exact answer."""
    model, exact = ppl_models.beta_bernoulli(**study), {"theta": ppl_models.beta_posterior(**study)}
    exact_evidence = ppl_models.beta_log_evidence(**study)
    idata = sampling.run(model, proposal=proposal)
    check, agreement = validation.convergence(idata), validation.compare_to_exact(idata, exact)
    evidence = sampling.estimate_evidence(idata, model)
    statistics = agreement.table.loc["theta", ["sampled", "exact", "mcse"]]

    if json:
        print_json(
            {
                "theta": statistics["sampled"].to_dict(),
                "exact": statistics["exact"].to_dict() | {"log_evidence": exact_evidence},
                "agreement": get_fields(agreement, "verdict", "reason"),
                "convergence": get_convergence_fields(check),
                "log_evidence": get_evidence_fields(evidence),
            }
        )
    else:
        print_text(describe(study), "bold")
        print_table(statistics.rename_axis("theta"), digits=6)
        for result in (agreement, check):
            print_text(result.headline(), VERDICT_STYLES[result.verdict])
        print_text(
            f"{evidence.headline()}\nThe exact log evidence of the count is {exact_evidence:.6f}."
        )
    write_files(idata, to, json, model=model, exact=exact, evidence=evidence, title=describe(study))
    return check.verdict == agreement.verdict == "pass"
