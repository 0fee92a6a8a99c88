"""The finite ranges of discrete variables and angles."""

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pymc.distributions.discrete import DiscreteUniformRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile.builders import OpFromGraph
from pytensor.scan.op import Scan
from pytensor.tensor.random.basic import (
    BernoulliRV,
    BetaBinomialRV,
    BinomialRV,
    CategoricalRV,
    GeometricRV,
    NegBinomialRV,
    PoissonRV,
)

from custom_steps.target.coordinates import Variable
from custom_steps.target.graphs import find_dependents
from custom_steps.target.operations import Graph, get_op_properties, get_operands
from custom_steps.target.traversal import Visit, inline_inner_graph, memoise_walk, visit_all


def find_finite_range(variable: Variable, model: Model) -> tuple[Graph, Graph] | None:
    """Return the lower bound and the length of a range in which a random walk may wrap around.

    The length is zero for an element whose range is infinite.
    """
    if variable.circular:
        return -np.pi, 2 * np.pi
    if not variable.discrete:
        return None
    if (count := memoise_walk(_visit_category_count)(variable.rv)) is not None:
        return 0, model.replace_rvs_by_values([count])[0]
    op, inputs = variable.op, variable.rv.owner.inputs
    if isinstance(op, DiscreteUniformRV):
        bounds = inputs[2:]
    elif isinstance(op, BinomialRV | BetaBinomialRV):
        bounds = [pt.as_tensor(0), inputs[2]]
    elif isinstance(op, TruncatedRV):
        bounds = inputs[-2:]
        if isinstance(op.base_rv_op, PoissonRV | NegBinomialRV | GeometricRV | BinomialRV):
            bounds = [pt.maximum(bounds[0], 0), bounds[1]]
    else:
        return None
    if find_dependents(bounds, model.basic_RVs).intersection(bounds):
        return None
    lower = pt.ceil(bounds[0].astype("float64"))
    length = pt.floor(bounds[1].astype("float64")) - lower + 1
    return pt.where(pt.isinf(lower), 0, lower), pt.where(pt.isinf(length), 0, length)


def _visit_category_count(graph: Graph) -> Visit[Graph, Graph | None]:
    """Return a K such that every element is in 0, ..., K - 1, also for a chain built by `scan`."""
    if graph.owner is None:
        return None
    op, inputs = graph.owner.op, graph.owner.inputs
    if isinstance(op, BernoulliRV):
        return pt.constant(2)
    if isinstance(op, CategoricalRV):
        return inputs[-1].shape[-1]
    if isinstance(op, OpFromGraph):
        return (yield inline_inner_graph(op, inputs)[graph.index])
    if isinstance(op, Scan) and not (op.info.n_mit_mot or op.info.as_while):
        # Only shapes are read, so the first step is representative.
        recurrent = zip(op.outer_mitsot(inputs), op.info.mit_sot_in_slices, strict=True)
        sequences = [*op.outer_seqs(inputs), *(state for state, taps in recurrent for _ in taps)]
        step_inputs = [sequence[0] for sequence in (*sequences, *op.outer_sitsot(inputs))]
        step_inputs += [*op.outer_untraced_sit_sot(inputs), *op.outer_non_seqs(inputs)]
        return (yield inline_inner_graph(op, step_inputs)[graph.index])
    if not get_op_properties(graph).is_selection:
        return None
    counts = yield from visit_all(get_operands(graph))
    if not counts or any(count is None for count in counts):
        return None
    return counts[0] if len(counts) == 1 else pt.stack(counts).max()
