"""A discrete change point in a series of counts, checked against its exact posterior."""

import numpy as np
import pymc as pm
from scipy import special, stats

import custom_steps as cs
import validation

weeks = np.arange(80)
counts = np.random.default_rng(1).poisson(np.where(weeks < 50, 3.0, 1.5))

with pm.Model():
    change = pm.DiscreteUniform("change", 1, len(weeks) - 1)
    before, after = pm.Exponential("before", 1), pm.Exponential("after", 1)
    pm.Poisson("counts", pm.math.where(weeks < change, before, after), observed=counts)
    idata = cs.sample(target_ess=4000, random_seed=1, progressbar=False)

# Each rate integrates out: a total of s in n weeks leaves s! / (n + 1)^(s + 1).
changes, early = weeks[1:], counts.cumsum()[:-1]
totals, lengths = np.array([early, counts.sum() - early]), np.array([changes, changes[::-1]])
log_weights = (special.gammaln(totals + 1) - (totals + 1) * np.log(lengths + 1)).sum(axis=0)
exact = stats.rv_discrete(values=(changes, special.softmax(log_weights))).freeze()

check = validation.compare_to_exact(idata, {"change": exact})
print(check)
