"""A plain Metropolis step, and variants of it that are each wrong in one way.

They work on any continuous model. `benchmarks.sampler_tests` and the tests share them.
"""

from functools import partial

import numpy as np
import pymc as pm
from pymc.pytensorf import join_nonshared_inputs
from pymc.step_methods.compound import BlockedStep

from custom_steps.target import Target


class Walk(BlockedStep):
    """A correct random walk on all variables, written as a bare step."""

    scale = 1.0

    def __init__(self, vars=None, model=None, **kwargs):
        model = pm.modelcontext(model)
        self.vars = model.value_vars
        point = model.initial_point()
        self.shapes = {var.name: point[var.name].shape for var in self.vars}
        (density,), vector = join_nonshared_inputs(point, [self.target(model)], self.vars)
        self.density = pm.compile([vector], density)
        self.density.trust_input = True

    def target(self, model):
        return model.logp()

    def propose(self, x):
        return x + self.scale * self.rng.normal(size=x.size)

    def log_ratio(self, x, y):
        return self.density(y) - self.density(x)

    def accepts(self, x, y):
        return np.log(self.rng.random()) < self.log_ratio(x, y)

    def move(self, x):
        y = self.propose(x)
        return y if self.accepts(x, y) else x

    def step(self, point):
        x = self.move(np.concatenate([point[name] for name in self.shapes], axis=None))
        moved, start = {}, 0
        for name, shape in self.shapes.items():
            moved[name] = x[start : (start := start + point[name].size)].reshape(shape)
        return moved, [{}]


class HastingsMissing(Walk):
    """Independent N(0, 1.5^2) candidates, accepted as if they were symmetric."""

    weight = 0

    def propose(self, x):
        return 1.5 * self.rng.normal(size=x.size)

    def log_ratio(self, x, y):
        return super().log_ratio(x, y) + self.weight * (y @ y - x @ x) / (2 * 1.5**2)


class HastingsReversed(HastingsMissing):
    weight = -1


class JacobianMissing(Walk):
    def target(self, model):
        return model.logp(jacobian=False)


class JacobianDoubled(Walk):
    def target(self, model):
        return 2 * model.logp() - model.logp(jacobian=False)


class PriorIgnored(Walk):
    def target(self, model):
        return model.logp() - model.logp(model.free_RVs, jacobian=False)


class PriorCountedTwice(Walk):
    def target(self, model):
        return model.logp() + model.logp(model.free_RVs, jacobian=False)


class DataIgnored(Walk):
    def target(self, model):
        return model.varlogp


class LikelihoodTempered(Walk):
    """The log likelihood is weighted by 0.8."""

    def target(self, model):
        return model.varlogp + 0.8 * model.datalogp


class CacheNeverUpdated(Walk):
    """The current density is computed at the chain's first step only."""

    def setup_chain(self, rng, tune, draws):
        super().setup_chain(rng, tune, draws)
        self.current = None

    def log_ratio(self, x, y):
        if self.current is None:
            self.current = self.density(x)
        self.proposed = self.density(y)
        return self.proposed - self.current


class CacheUpdatedOnRejection(CacheNeverUpdated):
    def accepts(self, x, y):
        accepted = super().accepts(x, y)
        self.current = self.proposed
        return accepted


class ClippedAtBound(Walk):
    """Candidates are clipped to [-3, 3]."""

    def propose(self, x):
        return np.clip(super().propose(x), -3, 3)


class RedrawnUntilInside(Walk):
    """A walk on a variable with no transform, redrawn until it is inside the support."""

    def propose(self, x):
        while not np.isfinite(self.density(y := super().propose(x))):
            pass
        return y


class RandomNumberReused(Walk):
    """One uniform number both sets the step and decides whether it is taken."""

    def move(self, x):
        u = self.rng.random(x.size)
        y = x + 3 * (u - 0.5)
        return y if np.log(u[0]) < self.log_ratio(x, y) else x


class RetriedUntilAccepted(Walk):
    """Rejections are never recorded."""

    def move(self, x):
        while not self.accepts(x, y := self.propose(x)):
            pass
        return y


class ScaleDependsOnState(Walk):
    def propose(self, x):
        return x + (0.5 + 0.5 * np.abs(x)) * self.rng.normal(size=x.size)


class AdaptsForEver(Walk):
    """Independent candidates are centred on the chain's recent average, even after tuning."""

    centre = 0.0

    def propose(self, x):
        self.centre = 0.7 * self.centre + 0.3 * x
        return self.centre + self.rng.normal(size=x.size)

    def log_ratio(self, x, y):
        hastings = np.sum((y - self.centre) ** 2 - (x - self.centre) ** 2) / 2
        return super().log_ratio(x, y) + hastings


class LogOfUniformForgotten(Walk):
    def accepts(self, x, y):
        return self.rng.random() < self.log_ratio(x, y)


class RatioDamped(Walk):
    """The log acceptance ratio is multiplied by 0.85."""

    def log_ratio(self, x, y):
        return 0.85 * super().log_ratio(x, y)


class SometimesUnchecked(Walk):
    """One candidate in 25 is taken without the test."""

    def accepts(self, x, y):
        return self.rng.random() < 0.04 or super().accepts(x, y)


class StepsOffCentre(Walk):
    """The steps have a mean of 0.05 standard deviations."""

    def propose(self, x):
        return super().propose(x) + 0.05


class _Skewed(pm.step_methods.metropolis.Proposal):
    def __call__(self, rng=None):
        return rng.exponential(size=np.size(self.s)) - 1


skewed_stock_metropolis = partial(pm.Metropolis, proposal_dist=_Skewed)


class Leapfrog(Walk):
    """A correct Hamiltonian step, which with one leapfrog step is Langevin's."""

    scale, steps = 0.8, 3
    final_momentum_weight = 0.5

    def __init__(self, vars=None, model=None, **kwargs):
        super().__init__(vars, model, **kwargs)
        self.gradient = Target.from_model(model).evaluate_gradient

    def propose(self, x):
        before = momentum = self.rng.normal(size=x.size)
        for _ in range(self.steps):
            momentum = (
                momentum + self.scale * (1 - self.final_momentum_weight) * self.gradient(x)[1]
            )
            x = x + self.scale * momentum
            momentum = momentum + self.scale * self.final_momentum_weight * self.gradient(x)[1]
        self.hastings = (before @ before - momentum @ momentum) / 2
        return x

    def log_ratio(self, x, y):
        return super().log_ratio(x, y) + self.hastings


class ReverseDensityMissing(Leapfrog):
    """Langevin candidates, accepted as if they were symmetric."""

    steps = 1

    def log_ratio(self, x, y):
        return Walk.log_ratio(self, x, y)


class IntegratorNotReversible(Leapfrog):
    """Symplectic Euler steps, which keep volume but do not retrace their path."""

    final_momentum_weight = 0.0
