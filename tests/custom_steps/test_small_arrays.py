"""The plain loops for small matrices, against NumPy."""

import numpy as np
import pytensor.tensor as pt

from custom_steps.target.graphs import CompiledGraph
from custom_steps.target.rewrites import small_arrays


def compute_products_and_sums(vector):
    tall, square = vector[:15].reshape((5, 3)), vector[15:].reshape((3, 3))
    return [tall @ square, tall @ square[0], tall.T @ tall[:, 1], tall.sum(0), tall.sum(1)]


def test_every_loop_equals_numpy(monkeypatch):
    selected, select = set(), small_arrays._select_function

    def record_selection(node):
        selected.add(select(node))
        return select(node)

    monkeypatch.setattr(small_arrays, "_select_function", record_selection)
    vector, point = pt.vector(shape=(24,)), np.random.default_rng(0).normal(size=24)
    routine = CompiledGraph(vector, compute_products_and_sums(vector)).routine()
    expected = np.concatenate(compute_products_and_sums(point), axis=None)
    np.testing.assert_allclose(routine.map(point[None], len(expected))[0], expected, rtol=1e-12)
    assert len(selected - {None}) == 4
