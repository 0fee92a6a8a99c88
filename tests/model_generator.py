"""Random PyMC models, composed of ordinary parts, with data drawn from their own priors.

The parameters that generated a data set are an exact draw from its posterior, which
`tests.posterior_ranks` compares with a sampler's draws. Nothing here uses the code under test.
"""

from functools import cached_property, partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import ordered
from pymc.logprob.basic import conditional_logp

MAX_OBSERVATION = 2000
MAX_ROW_COUNT = 900
PYTHON_MODE = "FAST_COMPILE"  # Compiling would take longer than the few evaluations.


class ModelBuilder:
    """The design and the random choices from which the parts of one model are built."""

    def __init__(self, seed):
        self.rng, self.choices = np.random.default_rng(seed), []
        self.group_count = self.choose([3, 8, 8, 20, 20, 60, 150])
        group_size = min(self.choose([3, 6, 12, 30]), MAX_ROW_COUNT // self.group_count)
        self.row_count = self.group_count * group_size
        self.group = np.repeat(np.arange(self.group_count), group_size)
        if self.choose([False, False, True]):  # Unbalanced, possibly with empty groups.
            weights = self.rng.dirichlet(np.full(self.group_count, 2.0))
            self.group = self.rng.choice(self.group_count, self.row_count, p=weights)
        self.time = self.rng.uniform(0, 5, self.row_count)

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def choose_part(self, options):
        """Choose one of the names in `options`, and add it to the description."""
        self.choices.append(self.choose(list(options)))
        return self.choices[-1]

    def draw_covariate(self):
        return self.rng.normal(size=self.row_count)

    def draw_design(self):
        """Return a design matrix with equicorrelated columns."""
        column_count, correlation = self.choose([2, 3, 6, 12, 30]), self.choose([0, 0.5, 0.9])
        independent = self.rng.normal(size=(self.row_count, column_count))
        common = self.draw_covariate()[:, None]
        design = np.sqrt(1 - correlation) * independent + np.sqrt(correlation) * common
        return design / np.sqrt(column_count)

    def add_scale(self, name):
        return self.choose(
            [
                partial(pm.HalfNormal, sigma=0.8),
                partial(pm.Exponential, lam=2),
                partial(pm.LogNormal, mu=-0.7, sigma=0.5),
                partial(pm.Gamma, alpha=3, beta=5),
            ]
        )(name)

    def add_effects(self, name, size):
        """Add `size` exchangeable effects with an unknown scale."""
        family = self.choose_part(["normal", "normal", "normal", "Student-t", "Laplace"])
        distribution = {
            "normal": lambda scale: pm.Normal(name, 0, scale, shape=size),
            "Student-t": lambda scale: pm.StudentT(name, 4, mu=0, sigma=scale, shape=size),
            "Laplace": lambda scale: pm.Laplace(name, 0, scale, shape=size),
        }[family]
        scale = self.add_scale(f"{name}_scale")
        if self.choose_part(["centred", "non-centred"]) == "centred":
            return distribution(scale)
        return scale * distribution(1.0)


# Effects. Each returns its contribution to the predictor.


def add_intercepts(builder):
    return builder.add_effects("effect", builder.group_count)[builder.group]


def add_slopes(builder):
    slopes = builder.add_effects("slope", builder.group_count)
    return add_intercepts(builder) + slopes[builder.group] * builder.draw_covariate()


def add_correlated_slopes(builder):
    shape, scales = (builder.group_count, 2), pm.Gamma.dist(3, 5, shape=2)
    cholesky, _, _ = pm.LKJCholeskyCov("cholesky", n=2, eta=2, sd_dist=scales, store_in_trace=False)
    if builder.choose_part(["centred", "non-centred"]) == "centred":
        effects = pm.MvNormal("effect", np.zeros(2), chol=cholesky, shape=shape)
    else:
        effects = pm.Normal("effect", shape=shape) @ cholesky.T
    return effects[builder.group, 0] + effects[builder.group, 1] * builder.draw_covariate()


def add_nested_effects(builder):
    parent_count = max(2, builder.group_count // 5)
    parents = builder.add_effects("parent", parent_count)
    return add_intercepts(builder) + parents[builder.group % parent_count]


def add_crossed_effects(builder):
    level_count = builder.choose([4, 10, 30])
    level = builder.rng.integers(level_count, size=builder.row_count)
    return add_intercepts(builder) + builder.add_effects("crossed", level_count)[level]


def add_zero_sum_effects(builder):
    scale = builder.add_scale("effect_scale")
    return pm.ZeroSumNormal("effect", scale, shape=builder.group_count)[builder.group]


def add_series(builder):
    length, initial = builder.group_count, pm.Normal.dist(0, 0.5)
    scale = builder.add_scale("effect_scale")
    step_scale = 2 * scale / np.sqrt(length)
    match builder.choose_part(["random walk", "cumulative sum", "autoregression"]):
        case "random walk":
            series = pm.GaussianRandomWalk("effect", 0, step_scale, init_dist=initial, shape=length)
        case "cumulative sum":
            series = step_scale * pm.Normal("effect", shape=length).cumsum()
        case _:
            rho = pm.Uniform("rho", -0.9, 0.9, shape=1)
            series = pm.AR("effect", rho, scale, init_dist=initial, shape=length)
    return series[builder.group]


EFFECTS = {
    "intercepts": add_intercepts,
    "slopes": add_slopes,
    "correlated slopes": add_correlated_slopes,
    "nested effects": add_nested_effects,
    "crossed effects": add_crossed_effects,
    "zero-sum effects": add_zero_sum_effects,
    "series": add_series,
}


# Curves. Each returns its contribution to the predictor.


def add_linear_predictor(builder):
    design = builder.draw_design()
    return design @ pm.Normal("coefficient", shape=design.shape[1])


def add_decay(builder):
    return pm.Normal("amplitude", 0, 2) * pt.exp(-pm.LogNormal("rate", 0, 1) * builder.time)


def add_two_decays(builder):
    rate = pm.LogNormal("rate", 0, 1.5, shape=2)
    amplitude = pm.LogNormal("amplitude", 0.5, 0.4, shape=2)
    return pt.exp(-builder.time[:, None] * rate) @ amplitude


def add_group_decays(builder):
    log_rate = pm.Normal("log_rate", 0, 0.5) + builder.add_effects("decay", builder.group_count)
    return pm.LogNormal("amplitude", 0.7, 0.3) * pt.exp(
        -pt.exp(log_rate)[builder.group] * builder.time
    )


def add_saturation(builder):
    return pm.HalfNormal("maximum", 2) * builder.time / (pm.LogNormal("half_time") + builder.time)


def add_sigmoid(builder):
    argument = pm.Normal("steepness", 0, 3) * (builder.time - pm.Uniform("midpoint", 0, 5))
    return pm.Normal("amplitude", 0, 2) * pt.sigmoid(argument)


def add_sine(builder):
    angle = pm.Uniform("frequency", 0.5, 8) * builder.time + pm.Uniform("phase", -np.pi, np.pi)
    return pm.Normal("amplitude", 0, 1.5) * pt.sin(angle)


def add_square(builder):
    root = pm.Normal("root", 0.3, 1) + pm.Normal("root_slope", 0, 0.5) * builder.draw_covariate()
    return root**2 / 2


def add_product(builder):
    design = builder.draw_design()
    return pm.Normal("gain", 0.3, 1) * (design @ pm.Normal("coefficient", shape=design.shape[1]))


CURVES = {
    "linear": add_linear_predictor,
    "decay": add_decay,
    "two decays": add_two_decays,
    "group decays": add_group_decays,
    "saturation": add_saturation,
    "sigmoid": add_sigmoid,
    "sine": add_sine,
    "square": add_square,
    "product": add_product,
}


# Discrete variables. Each combines `curve` and `effects` into a predictor.


def add_coefficient_indicators(builder, curve, effects):
    design = builder.draw_design()
    probability = pm.Beta("inclusion", 2, 3) if builder.choose([False, True]) else 0.4
    included = pm.Bernoulli("included", probability, shape=design.shape[1])
    return curve + effects + design @ (included * pm.Normal("slab", 0, 2, shape=design.shape[1]))


def add_effects_indicator(builder, curve, effects):
    return curve + pm.Bernoulli("included", 0.5) * effects


def add_component_means(builder):
    component_count = builder.choose([2, 2, 3])
    if builder.choose_part(["ordered", "unordered"]) == "unordered":
        return pm.Normal("component", 0, 2, shape=component_count)
    initial = np.linspace(-1, 1, component_count)
    return pm.Normal("component", 0, 2, shape=component_count, transform=ordered, initval=initial)


def add_labels(builder, curve, effects, *, by_group):
    means = add_component_means(builder)
    size = builder.group_count if by_group else builder.row_count
    weights = pm.Dirichlet("weights", np.full(means.type.shape, 3.0))
    if builder.choose_part(["categorical", "categorical", "one-hot"]) == "one-hot":
        offsets = pm.Multinomial("label", 1, weights, shape=(size, *means.type.shape)) @ means
    else:
        offsets = means[pm.Categorical("label", weights, shape=size)]
    return curve + effects + (offsets[builder.group] if by_group else offsets)


def add_change_point(builder, curve, effects):
    period_count = builder.choose([10, 40, 200])
    is_after = builder.time * period_count / 5 >= pm.DiscreteUniform("change", 0, period_count)
    return curve + effects + pt.where(is_after, pm.Normal("jump", 0, 1.5), 0)


def add_latent_counts(builder, curve, effects):
    mean = builder.choose([2, 10, 60])
    count = pm.Poisson("count", pm.Gamma("count_mean", 20, 20 / mean), shape=builder.group_count)
    return curve + effects + ((count - mean) / np.sqrt(mean))[builder.group] / 2


def add_latent_total(builder, curve, effects):
    parts = pm.Multinomial("parts", pm.Poisson("total", 15), [0.5, 0.3, 0.2])
    return curve + effects + (parts[builder.group % 3] - 5) / 3


def add_model_choice(builder, curve, effects):
    line = pm.Normal("line_slope") * (builder.time - 2.5) / 2
    choice = pm.Categorical("choice", [0.5, 0.3, 0.2])
    return effects + pt.where(pt.eq(choice, 0), curve, pt.where(pt.eq(choice, 1), line, 0))


def add_markov_states(builder, curve, effects):
    """Give each group a state in each of five periods."""
    stay = pm.Beta("stay", 5, 2, shape=2)
    if builder.choose_part(["recurrent", "irreversible"]) == "recurrent":
        rows = [[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]
    else:
        rows = [[stay[0], 1 - stay[0], 0.0], [0.0, stay[1], 1 - stay[1]], [0.0, 0.0, 1.0]]
    transition = pt.stack([pt.stack(row) for row in rows])
    states = [np.zeros(builder.group_count, int)]
    for period in range(5):
        probabilities = transition[states[-1]]
        states.append(pm.Categorical(f"state{period}", probabilities, shape=builder.group_count))
    state = pt.stack(states[1:])[builder.time.astype(int), builder.group]
    return curve + effects + pm.Normal("state_effect", 1, 1) * pt.eq(state, 1)


DISCRETE_PARTS = {
    "coefficient indicators": add_coefficient_indicators,
    "effects indicator": add_effects_indicator,
    "row labels": partial(add_labels, by_group=False),
    "group labels": partial(add_labels, by_group=True),
    "change point": add_change_point,
    "latent counts": add_latent_counts,
    "latent total": add_latent_total,
    "model choice": add_model_choice,
    "Markov states": add_markov_states,
}


# Likelihoods. Each returns the distribution of the data, with its parameters bound.


def add_noise_scale(builder):
    return pm.LogNormal("sigma", np.log(builder.choose([0.1, 0.4, 1])), 0.4)


def add_normal(builder, predictor):
    return partial(pm.Normal, mu=predictor, sigma=add_noise_scale(builder))


def add_student_t(builder, predictor):
    nu = builder.choose([1, 3, None]) or 1 + pm.Gamma("nu", 2, 0.3)
    return partial(pm.StudentT, nu=nu, mu=predictor, sigma=add_noise_scale(builder))


def add_normal_mixture(builder, predictor):
    means = add_component_means(builder)
    weights = pm.Dirichlet("mixture_weights", np.full(means.type.shape, 3.0))
    sigma = add_noise_scale(builder)
    return partial(pm.NormalMixture, w=weights, mu=predictor[:, None] + means, sigma=sigma)


def add_bernoulli(builder, predictor):
    return partial(pm.Bernoulli, logit_p=predictor)


def add_binomial(builder, predictor):
    return partial(pm.Binomial, n=builder.choose([5, 40]), logit_p=predictor)


def add_poisson(builder, predictor):
    return partial(pm.Poisson, mu=pt.exp(1 + predictor / 2))


def add_negative_binomial(builder, predictor):
    return partial(pm.NegativeBinomial, mu=pt.exp(1 + predictor / 2), alpha=pm.Gamma("alpha", 4, 1))


def add_zero_inflated_poisson(builder, predictor):
    return partial(pm.ZeroInflatedPoisson, psi=pm.Beta("psi", 5, 2), mu=pt.exp(1 + predictor / 2))


def add_thinned_counts(builder, predictor):
    """The N-mixture model: each group's latent abundance is detected in part in each row."""
    abundance = pm.Poisson("abundance", pm.Gamma("density", 6, 0.6), shape=builder.group_count)
    return partial(pm.Binomial, n=abundance[builder.group], logit_p=predictor / 2)


LIKELIHOODS = {
    "normal": add_normal,
    "Student-t": add_student_t,
    "normal mixture": add_normal_mixture,
    "Bernoulli": add_bernoulli,
    "Binomial": add_binomial,
    "Poisson": add_poisson,
    "negative binomial": add_negative_binomial,
    "zero-inflated Poisson": add_zero_inflated_poisson,
    "thinned counts": add_thinned_counts,
}
CONTINUOUS_LIKELIHOODS = {"normal", "Student-t", "normal mixture"}


class GeneratedModel:
    """The model of one seed. Its data are a `pm.Data`, so that data sets share compiled code."""

    def __init__(self, seed):
        self.seed, builder = seed, ModelBuilder(seed)
        discrete = builder.choose([*DISCRETE_PARTS, *["no discrete part"] * 5])
        effect_names = [*EFFECTS, "intercepts"]
        if discrete != "effects indicator":
            effect_names += ["no effects"] * 4
        likelihood_names = [*LIKELIHOODS, "normal", "normal", "Student-t"]
        if discrete.endswith("labels"):  # Both would add component means.
            likelihood_names.remove("normal mixture")
        parts = []

        def describe_part():
            name, *details = builder.choices
            parts.append(f"{name} ({', '.join(details)})" if details else name)
            builder.choices.clear()

        with pm.Model() as self.model:
            add_effects = EFFECTS.get(builder.choose_part(effect_names))
            effects = add_effects(builder) if add_effects else 0
            describe_part()
            curve = CURVES[builder.choose_part([*CURVES, *["linear"] * 4])](builder)
            describe_part()
            add_discrete = DISCRETE_PARTS.get(builder.choose_part([discrete]))
            predictor = add_discrete(builder, curve, effects) if add_discrete else curve + effects
            describe_part()
            likelihood = builder.choose_part(likelihood_names)
            distribution = LIKELIHOODS[likelihood](builder, pm.Normal("intercept") + predictor)
            describe_part()
            dtype = float if likelihood in CONTINUOUS_LIKELIHOODS else int
            data = pm.Data("data", np.zeros(builder.row_count, dtype))
            distribution("y", observed=data, shape=builder.row_count)
        self._draw = pm.compile([], self.model.basic_RVs, mode=PYTHON_MODE, random_seed=seed)
        self.parameter_count = sum(value.size for value in self._draw()[:-1])
        self.description = (
            f"{'; '.join(parts)}; {builder.row_count} rows, {builder.group_count} groups, "
            f"{self.parameter_count} parameters"
        )

    def simulate_data(self, data_seed):
        """Set the model's data to a prior predictive draw; return the generating parameters.

        Rejecting on the data leaves the posterior unchanged. Rejecting unordered values of an
        `ordered` variable truncates the prior as that transform does.
        """
        names = [rv.name for rv in self.model.basic_RVs]
        transforms = self.model.rvs_to_transforms
        ordered_names = [rv.name for rv in self.model.free_RVs if transforms[rv] is ordered]
        generators = [
            shared
            for shared in self._draw.get_shared()
            if not isinstance(shared, pt.TensorVariable)
        ]
        rngs = np.random.default_rng([self.seed, data_seed]).spawn(len(generators))
        for generator, rng in zip(generators, rngs, strict=True):
            generator.set_value(rng)
        while True:
            values = dict(zip(names, map(np.array, self._draw()), strict=True))
            data = values.pop("y")
            is_ordered = all((np.diff(values[name]) > 0).all() for name in ordered_names)
            if is_ordered and np.abs(data).max() <= MAX_OBSERVATION:
                self.model.set_data("data", data)
                return values

    def compute_log_densities(self, parameters):
        """Return the joint log density and the log likelihood, on the constrained scale."""
        values = [parameters[rv.name] for rv in self.model.free_RVs]
        *log_priors, log_likelihood = self._log_terms(*values, self.model["data"].get_value())
        return sum(log_priors) + log_likelihood, log_likelihood

    @cached_property
    def _log_terms(self):
        values = {rv: rv.type() for rv in self.model.basic_RVs}
        terms = conditional_logp(values)
        outputs = [terms[value].sum() for value in values.values()]
        return pm.compile(list(values.values()), outputs, mode=PYTHON_MODE)
