"""Grouped products give the reference's results, and compile for each kind of card."""

import functools
import importlib.util

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax.ops._internal import grouped_linear
from burnjax.ops.backends.xla.cuda import grouped_matmul
from burnjax.ops.backends.xla.cuda.table import ALGORITHMS
from burnjax.testing.assertions import assert_close
from tests.accelerators.triton.helpers import (
    assert_as_the_reference,
    assert_within_a_rounding,
    names,
)
from tests.helpers import normal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_transposed", [True, False])
@pytest.mark.parametrize("check", [assert_as_the_reference, assert_within_a_rounding])
def test_uneven_and_empty_groups_and_rows_of_none(launches, check, is_transposed):
    sizes, weight = np.int32([0, 17, 1, 0, 16]), normal(5, 19, 35, seed=1)
    function = functools.partial(grouped_linear, sizes=sizes, is_transposed=is_transposed)
    check(function, normal(37, 19), weight.mT if is_transposed else weight)
    assert names(launches) == {"grouped_matmul", "grouped_matmul_tn"}


@pytest.mark.parametrize(
    ("kernel", "other"),
    [
        ("grouped_matmul", (3, 20, 500)),
        ("grouped_matmul_nt", (3, 500, 20)),
        ("grouped_matmul_tn", (5, 500)),
    ],
)
def test_the_check_on_first_use_runs_the_same_variant(launches, key, kernel, other):
    (row,) = (x for x in ALGORITHMS if x.kernel.name == kernel)
    real = normal(5, 20), normal(*other), np.int32([1, 1, 3])
    jax.eval_shape(functools.partial(row.run, bj.Backend()), *real)
    small = grouped_matmul.example(key, *real)
    results = [run(bj.Backend(), *small) for run in (row.run, row.kernel.plain)]
    assert_close("The result", *results, "the reference", 1e-5)
    assert launches[0]["C"] == launches[1]["C"]


@pytest.mark.skipif(not importlib.util.find_spec("jax_triton"), reason="Needs jax-triton.")
@pytest.mark.parametrize(
    ("card", "rows", "dtype", "precision"),
    [
        (90, 4096, "bfloat16", None),
        *(
            pytest.param(card, *rest, marks=pytest.mark.release)
            for card in (80, 89, 90, 100)
            for rest in [
                (4096, "float16", None),
                (2, "bfloat16", None),
                (4096, "float32", None),
                (4096, "float32", "highest"),
            ]
        ),
    ],
)
def test_the_kernels_fit_the_card(card, rows, dtype, precision):
    from tests.accelerators.triton.test_compilation import assert_fits, both_passes

    def step(x, weight, sizes):
        with jax.default_matmul_precision(precision):
            return both_passes(lambda x, w: grouped_linear(x, w, sizes, True), x, weight)

    types = ((rows, 2048), dtype), ((8, 768, 2048), dtype), ((8,), "int32")
    kernels = ["matmul", "matmul", "matmul_tn"]
    assert_fits(card, kernels, step, *(jax.ShapeDtypeStruct(*x) for x in types))
