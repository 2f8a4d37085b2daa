import jax
import jax.numpy as jnp
import numpy as np
import pytest

import burnjax as bj
from burnjax import nn, ops
from tests.helpers import (
    assert_trees_close,
    assert_trees_equal,
    drawn,
    make_block,
    make_tied,
    normal,
)

X = normal(3, 4)


@pytest.fixture
def model(key):
    return drawn(lambda: nn.Sequential(make_block(key), ops.tanh, nn.LinearConfig(4, 2).init(key)))


def test_modules_are_named_by_their_ids_parents_first(model, key):
    block = ["layers.0", "layers.0.linear", "layers.0.norm", "layers.0.drop"]
    assert list(bj.named_modules(model)) == ["", *block, "layers.2"]
    assert bj.named_modules(model)[""] is model
    two_way = jax.eval_shape(nn.BiRnnConfig(2, 2, True).init, key)
    assert bj.named_modules(two_way)["forward"] is two_way.forward_


def test_map_modules_sees_children_first_and_changes_a_copy(model):
    seen = []

    def change(path, module):
        seen.append(path)
        if path == "layers.0":
            assert module.drop.prob == 0
        return module.replace(prob=0) if isinstance(module, nn.Dropout) else module

    changed = bj.map_modules(change, model)
    assert seen == ["layers.0.linear", "layers.0.norm", "layers.0.drop", "layers.0", "layers.2", ""]
    assert (changed[0].drop.prob, model[0].drop.prob) == (0, 0.5)
    with pytest.raises(TypeError, match=r"got None from fn for 'layers\.0\.linear'"):
        bj.map_modules(lambda path, module: None, model)


def test_replace_at_takes_a_module_a_param_an_array_or_a_setting(model):
    assert bj.replace_at(model, "layers.1", ops.relu)[1] is ops.relu
    assert bj.replace_at(model, "layers.0.drop.prob", 0.1)[0].drop.prob == 0.1
    for new in (np.zeros(2), bj.Param(np.zeros(2))):
        assert bj.replace_at(model, "layers.2.bias", new).params()["layers.2.bias"].tolist() == [
            0,
            0,
        ]
    assert "layers.2.bias" not in bj.replace_at(model, "layers.2.bias", None).params()
    assert not bj.replace_at(model.valid(), "layers.2.bias", None)[2].training
    with pytest.raises(ValueError, match=r"Did you mean 'layers\.0\.norm'"):
        bj.replace_at(model, "layers.0.nrom", ops.relu)
    with pytest.raises(TypeError, match="not hashable"):
        bj.replace_at(model, "layers.0.drop.prob", {0.1})


def test_surgery_keeps_a_tie_unless_told_otherwise():
    model, head = make_tied(), nn.Linear(bj.Param(jnp.eye(2)))
    changed = bj.replace_at(model, "head.weight", head.weight)
    assert changed.embedding is changed.head.weight
    assert changed.embedding.value.tolist() == [[1, 0], [0, 1]]
    for change in (
        lambda **options: bj.replace_at(model, "head", head, **options),
        lambda **options: bj.map_modules(lambda at, x: head if at else x, model, **options),
    ):
        with pytest.raises(ValueError, match=r"untie embedding and head\.weight.*untie=True"):
            change()
        assert change(untie=True).num_params() == 8


def test_a_sequential_is_indexed_like_a_list(model):
    assert (len(model), model[-2], list(model)) == (3, ops.tanh, model.layers)
    ready = model.valid()
    assert_trees_close(ready[2](ready[:2](X)), ready(X))
    assert ready[:2][0].linear.weight is ready[0].linear.weight
    assert nn.Sequential()


class TestCapture:
    def test_gives_the_outputs_under_jit_and_grad(self, model):
        def captured(x):
            return bj.capture(model.valid(), "layers.?.[ln]*", x)

        output, found = jax.jit(captured)(X)
        hidden = model[0].linear(X)
        expected = {"layers.0.linear": hidden, "layers.0.norm": model[0].norm.valid()(hidden)}
        assert_trees_close((output, found), (model.valid()(X), expected))
        gradient = jax.grad(lambda x: captured(x)[1]["layers.0.linear"].sum())(X)
        assert_trees_close(gradient, jnp.ones((3, 4)) @ model[0].linear.matrix.T)

    def test_trains_under_apply(self, model, key):
        (output, found), updated = bj.apply(bj.capture, model, "*", X, key=key)
        assert_trees_equal((output, updated), model.apply(X, key=key))
        assert found.keys() == bj.named_modules(model).keys()

    def test_tells_the_places_of_one_module_apart(self):
        double = nn.Linear(bj.Param([[2.0]]))
        _, found = bj.capture(nn.Sequential(double, double), "layers.*", jnp.ones(1))
        assert {path: y.item() for path, y in found.items()} == {"layers.0": 2, "layers.1": 4}

    class Calls(bj.Module):
        inner: bj.Module
        how: object

        def forward(self, x):
            return self.how(self.inner, x)

    def test_passes_through_lift_and_refuses_a_raw_transform(self, model):
        lifted = self.Calls(model[2], lambda inner, x: bj.lift(jax.vmap, inner, x))
        assert_trees_close(bj.capture(lifted, "inner", X)[1], {"inner": model[2](X)})
        raw = self.Calls(model[2], lambda inner, x: jax.vmap(inner)(x))
        with pytest.raises(RuntimeError, match=r"output of 'inner'.*lift"):
            bj.capture(raw, "inner", X)

    def test_a_pattern_that_gives_nothing_raises(self, model):
        with pytest.raises(ValueError, match=r"Did you mean 'layers\.2'"):
            bj.capture(model, "layer.2", X)
        with pytest.raises(ValueError, match="not called"):
            bj.capture(self.Calls(model, lambda _, x: x), "inner", X)
