"""A rewrite that makes matrix operations return NaN where numba's would raise during a chain.

PyMC's densities map that NaN to zero density, as they do for a failed Cholesky factorisation.
"""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable, node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.tensor.linalg.decomposition.eigen import Eig
from pytensor.tensor.linalg.decomposition.svd import SVD
from pytensor.tensor.linalg.inverse import MatrixInverse, MatrixPinv
from pytensor.tensor.linalg.products import Expm
from pytensor.tensor.linalg.summary import Det, SLogDet

_FINITE_INPUT_OPS = (Det, SLogDet, MatrixPinv, SVD, Eig, Expm)
BEFORE_FUSION = 48.5
"""A position among PyTensor's rewrites, after the algebraic ones, which could undo this one."""


@node_rewriter(None)
def _replace_raising_op(_: object, node: Apply) -> list[Variable] | None:
    op = getattr(node.op, "core_op", node.op)
    if not isinstance(op, (MatrixInverse, *_FINITE_INPUT_OPS)):
        return None
    (matrix,) = node.inputs
    if isinstance(op, MatrixInverse):
        identity = pt.eye(matrix.shape[-1], dtype=node.outputs[0].dtype)
        results = [pt.linalg.solve(matrix, identity, b_ndim=2)]
    else:
        is_finite = (abs(matrix) < np.inf).all(axis=(-2, -1))
        results = node.op(pt.where(is_finite[..., None, None], matrix, 0), return_list=True)
        results = [
            pt.where(pt.shape_padright(is_finite, result.ndim - is_finite.ndim), result, np.nan)
            for result in results
        ]
    pairs = zip(node.outputs, results, strict=True)
    return [old.type.filter_variable(new.astype(old.dtype)) for old, new in pairs]


SINGULAR_MATRIX_REWRITE = in2out(_replace_raising_op, ignore_newtrees=True), BEFORE_FUSION
