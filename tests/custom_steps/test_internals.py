"""Tests that fail when PyTensor or numba change the internals that the project relies on."""

import os
import subprocess
import sys
from typing import NamedTuple

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import toposort
from pytensor.link.numba.dispatch import numba_funcify
from pytensor.raise_op import Assert

from custom_steps.internals import (
    Matrix,
    Vector,
    call_bound,
    get_function_address,
    get_stored_value,
    jit_entry_point,
    jit_graph,
    jit_internal,
    linking,
    unpack_record,
)
from custom_steps.internals.object_mode import uses_object_mode
from custom_steps.internals.routines import BoundFunction, Routine

pytestmark = pytest.mark.slow


def compile_routine(build):
    x, floats, ints = pt.dvector(), pt.dvector(), pt.lvector()
    function, calls_python = jit_graph([x, floats, ints], build(x, floats, ints))
    return Routine(
        get_function_address(function), np.array([10.0]), np.array([3]), function
    ), calls_python


def test_a_graph_is_called_by_address_with_its_strides_and_exceptions():
    routine, calls_python = compile_routine(
        lambda x, floats, ints: (Assert("negative")(x, x[0] > 0) * floats[0] + ints[0])[::-1]
    )
    assert not calls_python
    assert routine.map(np.array([[1.0, 2.0]]), 2).tolist() == [[23, 13]]
    with pytest.raises(AssertionError, match="negative"):
        routine.map(np.array([[-1.0, 2.0]]), 2)


def test_python_op_is_detected():
    double = pytensor.wrap_py([pt.dvector], [pt.dvector])(lambda x: 2 * x)
    routine, calls_python = compile_routine(lambda x, floats, ints: double(x))
    assert calls_python
    assert routine.map(np.array([[4.0]]), 1) == 8


class ObjectModeOp(pytensor.graph.Op):
    """An Op whose numba implementation calls Python, about which PyTensor does not warn."""

    itypes = otypes = [pt.dvector]  # noqa: RUF012

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.cbrt(inputs[0])


@numba_funcify.register(ObjectModeOp)
def funcify_object_mode_op(op, **_):
    @numba.njit
    def call_python(x):
        with numba.objmode(result="float64[:]"):
            result = np.cbrt(x)
        return result

    return numba.njit(lambda x: call_python(x))


PYTHON_OP = pytensor.wrap_py([pt.dvector], [pt.dvector])(np.cbrt)
INPUT = pt.dvector()


def iterate(step, x):
    return pytensor.scan(step, outputs_info=x, n_steps=3, return_updates=False)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (ObjectModeOp(), True),
        (lambda x: iterate(PYTHON_OP, x), True),
        (OpFromGraph([INPUT], [iterate(ObjectModeOp(), INPUT)]), True),
        (lambda x: pt.vectorize(PYTHON_OP, "(n)->(n)")(x.reshape((2, -1))), True),
        (lambda x: pt.searchsorted(x, x, sorter=x.argsort()), True),
        (lambda x: iterate(pt.erfcx, x), False),
        (lambda x: pt.linalg.cholesky(pt.outer(x, x)), False),
    ],
)
def test_object_mode_is_detected_from_the_graph(build, expected):
    assert uses_object_mode(toposort([build(pt.dvector())])) == expected


def test_stock_numba_is_used_if_a_private_name_is_missing(monkeypatch):
    def compile_function():
        function = jit_entry_point(lambda x: x + 1)
        function._cache = NullCache()
        assert function(1) == 2
        return type(function.overloads[numba.int64,].library)

    assert compile_function() is linking._DeferredLibrary
    monkeypatch.setattr(linking, "_LIBRARY_NAMES", [*linking._LIBRARY_NAMES, "_renamed"])
    monkeypatch.setattr(linking, "can_defer_emission", linking.can_defer_emission.__wrapped__)
    assert compile_function() is JITCodeLibrary


class Inner(NamedTuple):
    count: int
    table: Matrix


class Record(NamedTuple):
    scale: float
    anything: object
    inner: Inner
    rng: np.random.Generator


def test_packed_record_is_unpacked_by_compiled_code():
    @jit_internal()
    def read(handle: int, out: Vector) -> float:
        record = unpack_record(Record, handle)
        out[0], out[1] = record.rng.random(), record.rng.integers(0, 10)
        return record.scale * record.inner.table[1, record.inner.count]

    table, out = np.arange(6.0).reshape(2, 3), np.empty(2)
    bound = BoundFunction(read, Record(0.5, "text", Inner(2, table), np.random.default_rng(1)))
    assert numba.njit(lambda handle, out: call_bound(handle, (out,)))(bound.handle, out) == 2.5
    reference_rng = np.random.default_rng(1)
    assert out.tolist() == [reference_rng.random(), reference_rng.integers(0, 10)]
    with pytest.raises(TypeError, match="Expected a contiguous"):
        BoundFunction(read, Record(0.5, None, Inner(2, table.T), reference_rng))


HELPER = """
from numba.extending import register_jitable
SHIFT = {shift}
@register_jitable
def scale():
    return {scale}
"""
CALLER = """
from custom_steps.internals import jit_entry_point
from helper import SHIFT, scale
@jit_entry_point
def total():
    return scale() + SHIFT
print(total(), total.stats.cache_hits.total())
"""


def test_disk_cache_is_invalidated_by_changes_in_other_files(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)
    for scale, shift, hits in [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 5, 0)]:
        (tmp_path / "helper.py").write_text(HELPER.format(scale=scale, shift=shift))
        printed = subprocess.check_output([sys.executable, "-B", tmp_path / "caller.py"], text=True)
        assert printed.split() == [str(scale + shift), str(hits)]


def test_disk_cache_tolerates_a_renamed_class(tmp_path):
    (tmp_path / "caller.py").write_text(
        "from custom_steps.internals import jit_entry_point\nfrom helper import instance\n"
        "print(jit_entry_point(lambda record: record.x)(instance))"
    )
    for name in ("Old", "New"):
        (tmp_path / "helper.py").write_text(
            f"import collections\n{name} = collections.namedtuple('{name}', 'x')\n"
            f"instance = {name}(3)"
        )
        assert subprocess.check_output([sys.executable, "-B", tmp_path / "caller.py"]) == b"3\n"


def test_a_function_that_borrows_cannot_allocate():
    def allocate():
        return np.empty(3).size

    with pytest.raises(numba.core.errors.TypingError, match="empty"):
        jit_entry_point(allocate, borrows=True)()


def test_set_value_replaces_the_stored_object():
    shared = pytensor.shared(np.zeros(2))
    before = get_stored_value(shared)
    assert get_stored_value(shared) is before
    shared.set_value(np.ones(2))
    assert get_stored_value(shared) is not before


USER_NUMBA_SCRIPT = """
import numba, numpy as np, pymc as pm, custom_steps as cs
with pm.Model():
    pm.Normal("a")
    cs.sample(10, quiet=True, compute_convergence_checks=False)
@numba.njit
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
print(numba.njit(lambda: fibonacci(10) + len(np.empty(3)))())
"""


def test_user_numba_code_compiles_after_sampling():
    assert subprocess.check_output([sys.executable, "-c", USER_NUMBA_SCRIPT], text=True) == "58\n"


PYMC_SCRIPT = """
import numpy as np, pymc as pm, custom_steps as cs
with pm.Model():
    pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), observed=[0, 1, 1])
    step = cs.MetropolisHastings()
    print(pm.sample(5, tune=0, chains=1, step=step, quiet=True).posterior.sizes["draw"])
"""


def test_pymc_compiles_and_runs_with_cold_and_warm_caches(tmp_path):
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    for _ in ("cold", "warm"):
        command = [sys.executable, "-W", "ignore", "-c", PYMC_SCRIPT]
        assert subprocess.check_output(command, env=environment, text=True) == "5\n"
