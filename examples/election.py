"""Does income help to explain the 1996 vote once party is known? A Bayes factor and a report."""

from pathlib import Path

import pandas as pd

import custom_steps as cs
import ppl_models
import validation

respondents = pd.read_csv(Path(__file__).with_name("anes96.csv"))

evidences = {}
for formula in ["vote ~ PID", "vote ~ PID + income"]:
    model = ppl_models.logistic_formula(formula, respondents)
    idata = cs.sample(model=model, random_seed=1)
    evidences[formula] = validation.log_evidence(idata, model=model, random_seed=1)

print(validation.compare_evidence(evidences))
check = validation.convergence(idata)
print(check)
validation.report(idata, "election.html", model=model)
