"""Samplers from BlackJAX and emcee, in the forms that `check_kernel` and `calibrate` take."""

import arviz as az
import blackjax
import emcee
import jax.numpy as jnp
import numpy as np

from validation import observed


def make_kernel(build):
    def step(log_density, x, key):
        sampler = build(log_density, jnp.ones(x.size))
        return sampler.step(key, sampler.init(x))[0].position

    return step


def unadjusted_langevin(log_density, x, key):
    return blackjax.sgld(lambda x, _: log_density.gradient(x)).step(key, x, None, 0.5)


def unadjusted_hamiltonian(log_density, x, key):
    return blackjax.sghmc(lambda x, _: log_density.gradient(x), 3).step(key, x, None, 0.7)


ADJUSTED = {
    "random walk": make_kernel(lambda f, ones: blackjax.normal_random_walk(f, ones)),
    "MALA": make_kernel(lambda f, ones: blackjax.mala(f, 0.5)),
    "HMC": make_kernel(lambda f, ones: blackjax.hmc(f, 0.4, ones, 4)),
    "NUTS": make_kernel(lambda f, ones: blackjax.nuts(f, 0.4, ones)),
    "Barker": make_kernel(lambda f, ones: blackjax.barker(f, 1.0)),
}
UNADJUSTED = {"SGLD": unadjusted_langevin, "SGHMC": unadjusted_hamiltonian}


class StretchWithoutJacobian(emcee.moves.StretchMove):
    """The control: the stretch move without its factor of z to the dimension less one."""

    def get_proposal(self, *arguments):
        candidates, factors = super().get_proposal(*arguments)
        return candidates, 0 * factors


MOVES = {
    "stretch": emcee.moves.StretchMove,
    "walk": emcee.moves.WalkMove,
    "differential evolution": emcee.moves.DEMove,
    "snooker": emcee.moves.DESnookerMove,
    "stretch without its Jacobian": StretchWithoutJacobian,
}


def sample_ensemble(move, model, seed, walkers=16, steps=200):
    """Sample the built-in problem "correlated" with one of emcee's moves."""
    y, design = observed(model, "y"), np.array([[1, 1], [1, 2.0]])
    mean, sd = np.array([-1, 0.5]), np.array([1.5, 1])

    def log_density(x):
        return -(((x - mean) / sd) ** 2 + ((y - x @ design.T) / 1.2) ** 2).sum(axis=1) / 2

    stream = np.random.RandomState(seed)
    start = emcee.State(stream.normal(mean, sd, (walkers, 2)), random_state=stream.get_state())
    sampler = emcee.EnsembleSampler(walkers, 2, log_density, moves=move(), vectorize=True)
    sampler.run_mcmc(start, steps)
    intercept, slope = sampler.get_chain(discard=steps // 4).T
    return az.from_dict({"posterior": {"intercept": intercept, "slope": slope}})
