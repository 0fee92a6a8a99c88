"""Batched evaluation equals PyTensor's evaluation at one point at a time."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.conditional.op import ifelse
from pytensor.scan import until

from custom_steps.target import batches
from custom_steps.target.batches import BatchFunction

DATA = pt.as_tensor(np.arange(10.0) ** 2)
CUBE = np.arange(24.0).reshape(2, 3, 4)


@pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
def select_positive(x):
    return x[x > 0]


def run_scan(x, step, **options):
    return pytensor.scan(step, outputs_info=x[0], return_updates=False, **options)


# Functions of a real vector x of length 4 and an integer k from 1 to 3.
VECTORISED = {
    "gather": lambda x, k: DATA[k] * x[k] + x[[0, 0, 3]].sum(),
    "reshape": lambda x, k: x.reshape((x.shape[0] // 2, -1)).T.ravel().cumsum(),
    "separated indices": lambda x, k: (x * CUBE)[[0, 1], :, [1, 3]],
    "scatter": lambda x, k: pt.zeros(5)[k].set(x[0]) + pt.zeros(5)[[1, 1]].inc(x[:2]),
    "sort": lambda x, k: pt.sort(x)[1] + pt.argsort(x) + pt.argmax(x * CUBE, axis=(0, 2)).sum(),
    "softmax": lambda x, k: pt.special.softmax(pt.outer(x, x), axis=None),
    "solve": lambda x, k: pt.linalg.solve(pt.outer(x, x) + pt.eye(4), x),
    "join": lambda x, k: pt.concatenate([x, DATA, pt.stack([x[0], k]), pt.diff(x)]),
    "constant mask": lambda x, k: x[np.array([True, False, True, True])],
    "diagonal": lambda x, k: pt.diag(pt.outer(x, x), 1).sum() + pt.diag(x),
    "scan": lambda x, k: run_scan(x, lambda new, old: old / 2 + new, sequences=x),
    "constant": lambda x, k: DATA.sum(),
}
LOOPED = {
    "mask": lambda x, k: x[x > 0].sum(),
    "masked data": lambda x, k: DATA[20 * x[0] < DATA].sum(),
    "masked assignment": lambda x, k: x[x > 0].set(0),
    "mask length": lambda x, k: x[x > 0].shape[0],
    "nonzero": lambda x, k: pt.nonzero(x > 0)[0].sum(),
    "slice": lambda x, k: DATA[:k].sum() + x[k:].mean(),
    "stride": lambda x, k: x[::k].sum(),
    "arange": lambda x, k: pt.arange(k).sum(),
    "alloc": lambda x, k: pt.ones(k).sum() + pt.eye(k).sum(),
    "repeat": lambda x, k: pt.repeat(x, k).sum() + pt.tile(x, k).sum(),
    "roll": lambda x, k: pt.roll(x, k),
    "unique": lambda x, k: pt.unique(x.round()).sum(),
    "bincount": lambda x, k: pt.bincount(abs(x).astype(int)).max(),
    "list": lambda x, k: pt.choose(k % 2, [x, -x]),
    "median": lambda x, k: pt.median(x),
    "lazy branch": lambda x, k: ifelse(k < 2, x[k + 2], x[0]),
    "scan length": lambda x, k: run_scan(x, lambda old: old + 1, n_steps=k).sum(),
    "while loop": lambda x, k: run_scan(x, lambda old: (old + 1, until(old > 0)), n_steps=9).sum(),
    "python op": lambda x, k: select_positive(x).sum(),
}


def create_function(build):
    x, k = pt.vector("x", shape=(4,)), pt.lscalar("k")
    output = build(x, k)
    rng = np.random.default_rng(0)
    points = np.c_[rng.normal(size=(60, 4)), rng.integers(1, 4, 60)]
    points[0] = 1  # Results of length 1 would broadcast to this row's length.
    return BatchFunction([x, k], [(4,), ()], [output, x + 1]), points, ([x, k], output)


def assert_matches_pytensor(build):
    function, points, graph = create_function(build)
    with pytensor.config.change_flags(cxx=""):
        reference = pytensor.function(*graph, mode="FAST_COMPILE", on_unused_input="ignore")
        expected = np.array([reference(point[:4], int(point[4])) for point in points])
    actual, shifted = function(points)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual - expected, 0, atol=1e-12)
    np.testing.assert_array_equal(shifted, points[:, :4] + 1)


@pytest.mark.parametrize("name", VECTORISED)
def test_fixed_shape_expressions_are_vectorised(name, monkeypatch):
    monkeypatch.delattr(batches._OutputGroup, "_row_function")
    assert_matches_pytensor(VECTORISED[name])


@pytest.mark.parametrize("name", LOOPED)
def test_value_dependent_shapes_and_branches(name):
    assert_matches_pytensor(LOOPED[name])


@pytest.mark.parametrize("offset", [0, 2**60])
def test_compiled_evaluation_keeps_integers_exact(offset, monkeypatch):
    monkeypatch.setattr(batches, "_MIN_COMPILED_ITERATIONS", 1)
    assert_matches_pytensor(lambda x, k: pt.arange(k).sum() + np.int64(offset))


def test_an_output_of_varying_shape_is_rejected():
    function, points, _ = create_function(lambda x, k: x[:k])
    with pytest.raises(ValueError, match="must be the same at every draw"):
        function(points)


def test_a_ratio_of_exponentials_does_not_overflow():
    function, points, _ = create_function(lambda x, k: pt.exp(x) / (1 + pt.exp(x)))
    np.testing.assert_array_equal(function(points + 1000)[0], 1)
