import jax
import jax.numpy as jnp

import burnjax as bj
from burnjax import nn, ops
from tests.helpers import make_block, make_tied


def test_print_shows_the_tree_with_shapes_and_counts(key):
    linear = nn.LinearConfig(2, 1000)
    model = jax.eval_shape(
        lambda: nn.Sequential(linear.init(key), linear.init(key), ops.relu, make_tied())
    )
    assert str(model).splitlines() == [
        "Sequential()  # 6,004 parameters",
        "  layers: list of 4  # 6,004 parameters",
        "    0-1, each: Linear(weight=float32[2, 1000], bias=float32[1000], layout='row')"
        "  # 3,000 parameters",
        "    2: relu",
        "    3: Tied(embedding=float32[2, 2])  # 4 parameters",
        "      head: Linear(weight=tied to layers.3.embedding, layout='row')  # 4 parameters",
    ]


def test_print_copes_with_whatever_a_tree_map_leaves(key):
    assert "gamma=(4,)" in str(jax.tree.map(jnp.shape, make_block(key)))


def test_the_summary_lists_each_array_once():
    class Model(bj.Module):
        tied: bj.Module
        seen: bj.State
        table: jax.Array

    model = Model(make_tied().no_grad(), bj.State(0), jnp.zeros(500, "bfloat16"))
    assert bj.summary(model).splitlines() == [
        "id                                 kind      shape   dtype     frozen  bytes",
        "tied.embedding = tied.head.weight  Param     [2, 2]  float32   yes        16",
        "seen                               State     []      int32     no          4",
        "table                              constant  [500]   bfloat16          1,000",
        "4 parameters, 0 of them trainable; 1,020 bytes in all",
    ]


class Holder(bj.Module):
    parts: object
    note: object = None


def test_showing_a_module_reads_no_array():
    weight = bj.Param(jnp.zeros(2))
    model = Holder([jnp.zeros(3), {"a": (weight, weight)}])
    for array in jax.tree.leaves(model):
        array.delete()
    expected = "Holder(parts=[float32[3], {'a': (float32[2], tied to parts.1.a.0)}])"
    assert str(model) == f"{expected}  # 2 parameters"
