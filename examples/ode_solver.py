"""An epidemic's rates from daily counts, through a SciPy ODE solver that has no gradient."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.integrate import odeint

import custom_steps as cs
import validation

days = np.arange(15.0)


def get_derivatives(state, _, contact, recovery):
    susceptible, infected = state
    infections = contact * susceptible * infected
    return [-infections, infections - recovery * infected]


@pytensor.wrap_py(itypes=[pt.dscalar] * 3, otypes=[pt.dvector])
def solve_epidemic(contact, recovery, initial):
    rates = float(contact), float(recovery)
    return 1000 * odeint(get_derivatives, [1.0, initial], days, rates)[:, 1]


infected = [2, 9, 21, 74, 191, 308, 335, 281, 204, 139, 95, 52, 41, 22, 13]  # Invented counts.

with pm.Model() as model:
    contact, recovery = pm.LogNormal("contact", 0, 0.5), pm.LogNormal("recovery", -1, 0.5)
    curve = pm.Deterministic(
        "curve", solve_epidemic(contact, recovery, pm.LogNormal("initial", -6))
    )
    pm.NegativeBinomial("infected", mu=curve, alpha=pm.Gamma("alpha", 2, 0.02), observed=infected)
    # This solver is fast, so the surrogate has to be requested. Pass checkpoint="calls.db" to be
    # able to continue after a kill.
    idata = cs.sample(proposal=cs.Surrogate(), random_seed=1)

print(idata.sample_stats.attrs["evaluations"], "calls of the solver")
print(validation.log_evidence(idata, model))
check = validation.convergence(idata)
print(check)
