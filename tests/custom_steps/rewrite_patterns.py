"""Random models around each pattern that a rewrite recognises, and around near misses."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

DTYPES = "bool", "uint8", "int8", "int16", "uint32", "int64", "uint64", "float32", "float64"
ROW_COUNT, COLUMN_COUNT = 120, 3


class ModelGenerator:
    """Random data and expressions of `beta` (a vector), `scale` and the discrete `level`."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.beta = pm.Normal("beta", shape=COLUMN_COUNT)
        self.scale = pm.HalfNormal("scale")
        self.level = pm.Binomial("level", 3, 0.5)

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def evaluate_one(self, *functions):
        return self.choose(*functions)()

    def make_data(self, shape=None, low=0, high=4, dtype=None):
        """Return a constant or shared array. By default it broadcasts against the rows."""
        shape = self.choose((), (1,), (ROW_COUNT,)) if shape is None else shape
        dtype = dtype or self.choose(*DTYPES)
        values = self.rng.uniform(low, high, shape)
        values = np.asarray(values > (low + high) / 2 if dtype == "bool" and not low else values)
        if self.rng.random() < 0.6 or 1 in shape:
            return pt.constant(values.astype(dtype))
        return pm.Data(f"data_{self.rng.integers(10**9)}", values.astype(dtype))

    def make_positive(self):
        """Return a positive divisor, whose square may overflow its dtype."""
        dtype, low = self.choose(("int8", 100), ("uint8", 200), ("int64", 4e9), ("float64", 1))
        return self.make_data(low=low, high=1.2 * low, dtype=dtype)

    def make_predictor(self):
        """Return a vector that is affine in a few quantities, or nearly so."""
        beta, design = self.beta, self.make_data((ROW_COUNT, COLUMN_COUNT))
        x, y = self.make_data((ROW_COUNT,)), self.make_data()
        groups = self.rng.integers(COLUMN_COUNT, size=ROW_COUNT)
        predictor = self.evaluate_one(
            lambda: design @ beta,
            lambda: (design * beta).sum(axis=1),
            lambda: beta[groups.astype(self.choose("uint8", "int64"))] - y,
            lambda: beta[0] * x / self.make_positive() - beta[1] * y,
            lambda: design @ beta.cumsum() + self.level * x,
            lambda: design @ beta.cumprod(),
            lambda: design @ beta[1:].inc(self.scale),
            lambda: pt.where(x, beta[0], y * beta[2]),
            lambda: pt.where(beta[0] > x, beta[1], beta[2]),
            lambda: x * beta[beta > 0].sum(),
            lambda: x * beta[: self.level].sum() + beta[2],
            lambda: design @ pt.floor(beta * 3) + beta[0] ** 2,
            lambda: x / (1 + self.scale) + ((beta[0] > 0) | (beta[1] > 0)),
            lambda: pt.concatenate([beta[0] * x[:50], x[50:]]),
        )
        return predictor / 4

    def make_matrix(self):
        """Return a tall matrix with a few columns."""
        data = self.make_data((ROW_COUNT, COLUMN_COUNT))
        return self.evaluate_one(
            lambda: data * self.beta,
            lambda: self.make_predictor()[:, None] - self.beta,
            lambda: pt.concatenate([data[:, :1], pt.exp(data * self.beta / 4)[:, :0:-1]], axis=1),
            lambda: pt.special.softmax(data * self.beta, axis=self.choose(0, 1, -1)),
            lambda: data @ pt.outer(self.beta, self.beta[::-1]),
            lambda: pt.broadcast_to(pt.exp(self.beta), (ROW_COUNT, COLUMN_COUNT)) - data,
        )


def add_normal_likelihood(g):
    sigma = g.evaluate_one(g.make_positive, lambda: g.scale, lambda: g.scale * g.make_positive())
    size = g.choose(1, 1e10)
    observed = size * g.rng.normal(size=g.choose((ROW_COUNT,), (2, ROW_COUNT)))
    pm.Normal("y", size * g.make_predictor(), sigma, observed=observed)


def add_sum_of_squares(g):
    residuals = (g.make_predictor() - g.make_data()) / g.choose(1, g.scale, g.make_positive())
    squares = g.choose(pt.sqr(residuals), residuals**2, residuals**4, residuals * residuals)
    term = g.evaluate_one(
        lambda: g.make_data() - squares,
        lambda: -squares * g.make_positive() * g.make_positive(),
        lambda: -squares.sum() / g.make_positive() - g.make_data(),
        lambda: pt.where(g.make_data(low=1), -squares, g.choose(-np.inf, 0.0)),
        lambda: g.beta[:, None] - squares,
        lambda: -squares.reshape((2, -1)).T.sum(axis=1),
        lambda: -1 / (1 + squares.sum()),
    )
    pm.Potential("y", term)


def add_glm_likelihood(g):
    predictor, shape = g.make_predictor(), g.choose((ROW_COUNT,), (2, ROW_COUNT))
    predictor = g.choose(predictor, predictor, predictor[0], predictor[None, :][0])
    counts = g.rng.integers(2, size=shape).astype(g.choose(*DTYPES))
    mean = g.choose(pt.sigmoid(predictor), 1 / (1 + pt.exp(-predictor)), pt.sigmoid(predictor) / 2)
    trials = g.make_data(low=1, high=120, dtype=g.choose("uint8", "int8", "int64"))
    g.evaluate_one(
        lambda: pm.Bernoulli("y", mean, observed=counts),
        lambda: pm.Binomial("y", trials, mean, observed=counts),
        lambda: pm.Binomial("y", trials + g.level.astype("int64"), mean, observed=counts),
        lambda: pm.Poisson("y", pt.exp(predictor) * g.choose(1, trials), observed=counts),
    )


def add_log_gamma_difference(g):
    x, a, b = g.scale * g.choose(1, 3e4), g.make_data(), g.make_data(low=1, dtype="uint8")
    shifted = g.choose(x + a, 2 * (x + a) - x, x + b, x + b * np.uint8(99))
    addend = g.evaluate_one(
        g.make_data,
        lambda: g.scale > 1,
        lambda: (g.beta[0] > 0) | (g.beta[1] > 0),
        lambda: b * np.uint8(99),
        lambda: (g.scale * 3).astype("uint8"),
        lambda: (g.scale > 0.5) * pt.log(g.scale),
        lambda: pt.exp(g.beta[0]),
    )
    term = pt.gammaln(shifted) - pt.gammaln(x) - addend
    pm.Potential("y", g.choose(term, 0.5 * term, -term, pt.logaddexp(term, g.beta[0])))


def add_column_reduction(g):
    matrix, rows = g.make_matrix(), np.arange(ROW_COUNT)
    columns = g.rng.integers(COLUMN_COUNT, size=ROW_COUNT)
    counts = g.make_data((ROW_COUNT, COLUMN_COUNT), dtype=g.choose("uint8", "int8", "bool"))
    exponentials = pt.exp(matrix / 9)
    term = g.evaluate_one(
        lambda: pt.logsumexp(matrix, axis=g.choose(0, 1, None)),
        lambda: pt.special.log_softmax(matrix, axis=1)[rows, columns.astype("uint8")],
        lambda: exponentials[g.rng.permutation(rows), columns - COLUMN_COUNT],
        lambda: exponentials.prod(axis=1) + exponentials.max(axis=-1) + exponentials.sum(),
        lambda: (exponentials > 1).sum(axis=1) * g.scale + (exponentials > 1).all(axis=1),
        lambda: (counts * (exponentials > 1)).sum(axis=1) + exponentials.min(axis=1),
        lambda: exponentials[g.rng.random(ROW_COUNT) > 0.5].sum(axis=1),
    )
    pm.Potential("y", term)


def add_simd_function(g):
    base = g.make_data((ROW_COUNT,), low=1, high=6, dtype="int64").astype("float64")
    exponent = g.level.astype("float64")
    term = g.evaluate_one(
        lambda: pt.floor(base**exponent) + (base**exponent).astype("int64") % 2,
        lambda: pt.eq((-base) ** exponent, -8) + pt.sqrt((base + 1) ** (exponent + 1) - 2),
        lambda: pt.floor((base**2) ** (exponent / 2)) + pt.ceil((1 / 2**base) ** -exponent) / 1e3,
        lambda: pt.eq(pt.gammaln(base + exponent), 0) + pt.floor(pt.exp(base * exponent * 0)),
        lambda: pt.floor(pt.ceil(base * g.scale) ** pt.ceil(base / 2)),
        lambda: (-base * g.scale) ** exponent + base**g.scale + pt.log1p(base * g.scale),
    )
    pm.Potential("y", term * g.beta[0])


def add_scalar_sums(g):
    a, b = pt.sin(g.make_predictor()).sum(), (g.make_data((ROW_COUNT,)) > g.beta[0]).sum()
    c, weight = g.make_data((ROW_COUNT,)).sum(), g.make_data((), low=1)
    term = g.evaluate_one(
        lambda: a - b - c,
        lambda: (a + b) / weight - a * weight * g.scale,
        lambda: a * b + weight,
        lambda: weight / (1 + b) - (a + a),
        lambda: pt.where(g.scale > 0, a - c, -np.inf) * weight,
    )
    pm.Potential("y", term)


def add_parameter_check(g):
    """Add a distribution whose parameter can be invalid in only some of its elements."""
    observed = g.rng.normal(size=(ROW_COUNT, COLUMN_COUNT))
    sigma = g.choose(g.beta + 0.7, pt.exp(g.beta), pt.maximum(g.beta + 0.7, 0))
    term = pm.logp(pm.Normal.dist(g.scale, sigma), observed)
    term = g.evaluate_one(
        lambda: term * g.choose(1, 0.5),
        lambda: pt.logsumexp(term, axis=1),
        lambda: pt.logaddexp(term, -3.0),
        lambda: term[:, 0],
        lambda: pt.where(np.array([True, False, True]), term, 0),
    )
    pm.Potential("y", term)


def add_matrix_function(g):
    matrix = pt.outer(g.beta, g.beta) + 5 * np.eye(COLUMN_COUNT) + g.make_data((COLUMN_COUNT,)) / 4
    matrix = g.choose(matrix, pt.stack([matrix, 2 * matrix]))
    function = g.choose(pt.linalg.inv, pt.linalg.det)
    pm.Potential("y", function(matrix))


PATTERNS = [
    *(add_normal_likelihood, add_sum_of_squares, add_glm_likelihood, add_log_gamma_difference),
    *(add_column_reduction, add_simd_function, add_scalar_sums, add_parameter_check),
]


def build_model(pattern, seed):
    with pm.Model() as model:
        generator = ModelGenerator(seed)
        pattern(generator)
        pm.Deterministic("predictor", generator.make_predictor())
        pm.Deterministic("row_sums", pt.exp(generator.make_matrix() / 9).sum(axis=1))
    return model
