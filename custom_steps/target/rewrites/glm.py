"""Recognition of likelihoods with a logit or log link, however the model expresses them.

Such a likelihood is removed from the PyTensor graph and evaluated by `glm_kernel`. If its linear
predictor is affine in a few quantities, the graph computes only those, and the kernel multiplies
them by a design matrix that is extracted from the predictor once for each data set.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from math import ceil

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.basic import BernoulliRV, BinomialRV, PoissonRV
from scipy.special import gammaln

from custom_steps.internals import get_function_address
from custom_steps.internals.routines import Routine
from custom_steps.target.batchability import Batchability
from custom_steps.target.coordinates import Coordinates
from custom_steps.target.graphs import (
    Graph,
    NumpyFunction,
    find_dependents,
    get_scalar_op,
    stabilise_graphs,
)
from custom_steps.target.operations import get_op_properties
from custom_steps.target.rewrites import glm_kernel as kernel
from custom_steps.target.rewrites.affine import Design, find_affine_inputs, is_design_compact
from custom_steps.target.rewrites.simd import aligned_empty

_TILE_ELEMENTS = 4096


class Regression:
    """An observed variable whose likelihood the GLM kernel evaluates.

    Attributes
    ----------
    outputs
        The expressions that the compiled graph must pass to the kernel.
    row_count
        The number of observations when it was created.
    """

    def __init__(
        self,
        family: int,
        predictor: Graph,
        data: Sequence[Graph],
        coordinates: Coordinates,
        vector: Graph,
    ) -> None:
        self.family, self.predictor, self._coordinates = family, predictor, coordinates
        inputs = find_affine_inputs(predictor, find_dependents([predictor], [vector]), vector)
        # A design needs inputs of fixed shape, which x[x > 0] does not have.
        if not Batchability([vector], inputs).ragged.isdisjoint(inputs):
            inputs = [predictor]
        self._function = NumpyFunction([vector], [*data, predictor, *inputs])
        counts, _, predictor_value, *input_values = self._function(coordinates.origin)
        self.row_count = counts.size
        row_count, column_count = predictor_value.size, sum(value.size for value in input_values)
        is_tall = column_count < row_count and is_design_compact(predictor, row_count, column_count)
        self.design = Design(predictor, inputs) if is_tall else None
        self.outputs = inputs if self.design else [predictor]

    @classmethod
    def from_rv(cls, rv: Graph, coordinates: Coordinates, vector: Graph) -> Regression | None:
        """Return the regression of the observed `rv`, or None if the kernel does not apply."""
        model, op = coordinates.model, rv.owner.op
        # The graph is faster than the kernel for a single observation.
        if type(op) not in (BernoulliRV, BinomialRV, PoissonRV) or all(rv.broadcastable):
            return None
        parameters = rv.owner.inputs[-2:] if type(op) is BinomialRV else [1, rv.owner.inputs[-1]]
        graphs = [model.rvs_to_values[rv], *map(pt.as_tensor, parameters)]
        graphs = model.replace_rvs_by_values(graphs)
        counts, trials, mean = coordinates.substitute_vector(graphs, vector)
        family = kernel.POISSON if type(op) is PoissonRV else kernel.BINOMIAL
        inverse_link = ps.Exp if family == kernel.POISSON else ps.Sigmoid
        predictor = _find_predictor(mean, inverse_link)
        if predictor is None:  # It may be written out, as 1 / (1 + exp(-x)).
            predictor = _find_predictor(stabilise_graphs([mean])[0], inverse_link)
        if predictor is None or find_dependents([counts, trials], [vector]) & {counts, trials}:
            return None
        regression = cls(family, predictor, [counts, trials], coordinates, vector)
        return regression if regression.row_count > 1 else None

    def get_rows(self) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the likelihood's constant, and the count and trials of each predictor element."""
        return self._merge_rows(*self._function(self._coordinates.origin)[:3])

    def _merge_rows(
        self, counts: np.ndarray, trials: np.ndarray, predictor: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        counts, trials, _ = np.broadcast_arrays(
            counts.astype(float), trials.astype(float), predictor
        )
        is_binomial = self.family == kernel.BINOMIAL
        if (counts < 0).any() or (is_binomial and (counts > trials).any()):
            constant = -np.inf
        else:
            constant = -gammaln(counts + 1).sum()
            if is_binomial:
                constant += (gammaln(trials + 1) - gammaln(trials - counts + 1)).sum()
        # Rows that share a predictor element by broadcasting enter only through their totals.
        shape = (1,) * (counts.ndim - predictor.ndim) + predictor.shape
        broadcast_axes = tuple(axis for axis, length in enumerate(shape) if length == 1)
        return constant, counts.sum(broadcast_axes), trials.sum(broadcast_axes)

    def build_tiles(self) -> tuple[float, np.ndarray, list[int]]:
        """Return the likelihood's constant, the tiles of the current data, and their descriptor."""
        counts, trials, predictor, *inputs = self._function(self._coordinates.origin)
        constant, counts, trials = self._merge_rows(counts, trials, predictor)
        row_count = predictor.size
        output_count = sum(value.size for value in inputs) if self.design else row_count
        column_count = (
            kernel.UNROLL_FACTOR * ceil(output_count / kernel.UNROLL_FACTOR) if self.design else 0
        )
        line_count = kernel.DESIGN + column_count
        max_tile_rows = np.clip(_TILE_ELEMENTS // line_count // 32 * 32, 64, kernel.MAX_TILE_ROWS)
        tile_count = ceil(row_count / max_tile_rows)
        # A tile fills whole SIMD registers, unless there are too few rows.
        tile_rows = row_count if row_count < 8 else 32 * ceil(row_count / tile_count / 32)
        tiles = np.zeros((tile_count, line_count, tile_rows))
        padded = np.zeros(tile_count * tile_rows)
        for index, values in enumerate(chain([counts, trials], self._iter_design(inputs))):
            padded[:row_count] = values.ravel()
            tiles[:, index] = padded.reshape(tile_count, tile_rows)
        is_bernoulli = self.family == kernel.BINOMIAL and np.isin(trials, (0, 1)).all()
        family = kernel.BERNOULLI if is_bernoulli else self.family
        return constant, tiles, [family, output_count, column_count, tile_count, tile_rows]

    def _iter_design(self, inputs: list[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the offset, then each column of the design."""
        if self.design:
            columns = self.design.iter_columns([value.shape for value in inputs])
            yield np.clip(next(columns), -kernel.MAX_PREDICTOR, kernel.MAX_PREDICTOR)
            yield from columns


def bind_likelihood_kernel(regressions: Sequence[Regression]) -> Routine:
    """Return the GLM kernel, bound to the current data of `regressions`."""
    layouts = (regression.build_tiles() for regression in regressions)
    constants, tiles, descriptors = zip(*layouts, strict=True)
    stride = 1 + sum(descriptor[1] for descriptor in descriptors)
    floats = aligned_empty(1 + sum(array.size for array in tiles))
    np.concatenate([*tiles, sum(constants)], axis=None, out=floats)
    ints = np.concatenate([[stride], *descriptors], dtype=np.int64)
    return Routine(get_function_address(kernel.add_likelihoods), floats, ints)


def _find_predictor(mean: Graph, inverse_link: type) -> Graph | None:
    """Return x if `mean` is `inverse_link`(x), apart from copies and changes of axes."""
    shuffles = []
    while mean.owner and not isinstance(get_scalar_op(mean), inverse_link):
        if isinstance(mean.owner.op, DimShuffle):
            shuffles.append(mean.owner.op)
        elif not get_op_properties(mean).is_identity:
            return None
        mean = mean.owner.inputs[0]
    if mean.owner is None:
        return None
    predictor = mean.owner.inputs[0]
    for shuffle in reversed(shuffles):
        predictor = shuffle(predictor)
    return predictor
