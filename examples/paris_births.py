"""Laplace's question: were girls less than half of the births in Paris from 1745 to 1770?"""

import custom_steps as cs
import ppl_models
import validation

with ppl_models.beta_bernoulli(**ppl_models.PARIS):
    idata = cs.sample(random_seed=1)

check = validation.compare_to_exact(idata, {"theta": ppl_models.beta_posterior(**ppl_models.PARIS)})
print(check)
print(f"Fraction of draws below one half: {float((idata.posterior['theta'] < 0.5).mean()):.4f}")
