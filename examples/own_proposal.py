"""An asymmetric proposal inside ``pm.sample``, on a Poisson rate whose posterior is known."""

import numpy as np
import pymc as pm
from scipy import stats

import custom_steps as cs
import validation

counts = np.array([0, 2, 1, 0])


def propose(rate, rng):
    return rate * np.exp(rng.normal(size=rate.shape))


def log_trans_prob(rate, candidate):
    """The log-normal density of the candidate, up to a constant."""
    return np.sum(-np.log(candidate) - np.log(candidate / rate) ** 2 / 2)


with pm.Model():
    pm.Poisson("counts", pm.Gamma("rate", alpha=2, beta=1), observed=counts)
    step = cs.MetropolisHastings(proposal=cs.Proposer(propose, log_trans_prob))
    idata = pm.sample(3000, step=step, chains=4, cores=1, random_seed=1, progressbar=False)

exact = stats.gamma(2 + counts.sum(), scale=1 / (1 + len(counts)))
check = validation.compare_to_exact(idata, {"rate": exact})
print(check)
