"""What each layer and loss must withstand."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from burnjax import nn
from burnjax.testing.assertions import compiled
from tests.helpers import (
    assert_alike_on_explicit_axes,
    assert_trees_close,
    assert_trees_equal,
    drawn,
)
from tests.nn.catalogue import CATALOGUE, IMAGES, build


def test_the_catalogue_is_whole():
    configs = {name for name in nn.__all__ if name.endswith("Config")}
    assert {type(config).__name__ for config, _ in CATALOGUE} == configs


@pytest.mark.parametrize(
    ("config", "inputs"), CATALOGUE, ids=[type(config).__name__ for config, _ in CATALOGUE]
)
def test_a_layer_works_with_the_rest_of_the_framework(config, inputs, key):
    assert type(config).from_json(config.to_json()) == config
    layer = drawn(lambda: build(config, key))
    assert type(layer) is getattr(nn, re.sub("(Approximate)?Config", "", type(config).__name__))
    withstand(layer, inputs, key)


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize(
    ("config", "inputs"), CATALOGUE, ids=[type(config).__name__ for config, _ in CATALOGUE]
)
def test_a_layer_works_on_explicit_mesh_axes(config, inputs, key):
    assert_alike_on_explicit_axes(drawn(lambda: build(config, key)), *inputs)


def test_so_does_a_sequential(key):
    def chain():
        conv, norm = nn.Conv2dConfig((2, 3), 1).init(key), nn.BatchNormConfig(3).init()
        return nn.Sequential(conv, norm, jnp.tanh, nn.Dropout(0.5))

    withstand(drawn(chain), IMAGES, key)


def withstand(layer, inputs, key):
    def in_bfloat16(x):
        return x.astype("bfloat16") if jnp.issubdtype(x.dtype, jnp.floating) else x

    def run(layer, frozen, *inputs):
        others = [jnp.flip(x, 0) for x in inputs]
        return {
            "valid": [layer.valid()(*inputs), layer.valid()(*others)],
            "mapped": jax.vmap(layer.valid())(*map(jnp.stack, zip(inputs, others, strict=True))),
            "trained": layer.apply(*inputs, key=key)[0],
            "frozen": frozen.apply(*inputs, key=key)[1],
            "half": layer.map(lambda _, x: in_bfloat16(x)).valid()(*map(in_bfloat16, inputs)),
        }

    frozen = layer.no_grad()
    results = jax.tree.map(np.asarray, compiled(run)(layer, frozen, *inputs))
    output = results["valid"][0]
    assert all(np.isfinite(y).all() for y in jax.tree.leaves(results["trained"]))
    assert_trees_close(results["mapped"], jax.tree.map(lambda *ys: np.stack(ys), *results["valid"]))
    shapes = jax.eval_shape(lambda layer: layer.apply(*inputs, key=key)[0], layer)
    assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, output)
    assert {y.dtype.name for y in jax.tree.leaves(results["half"])} == {"bfloat16"}
    assert_trees_close(jax.tree.map(np.float32, results["half"]), output, 0.06)

    assert frozen.params() == {}
    assert_trees_equal(results["frozen"], frozen)
    blank = layer.map(lambda _, x: np.zeros(x.shape, x.dtype))
    assert_trees_equal(blank.load_record(layer.into_record()), layer)

    shown, count = repr(layer), sum(x.size for x in layer.params().values())
    for id, array in layer.into_record().items():
        assert f"{id.rpartition('.')[2]}={array.dtype}{list(array.shape)}" in shown
    assert re.findall(r"# (\d+) parameter", shown.splitlines()[0]) == [str(count)] * (count > 0)
