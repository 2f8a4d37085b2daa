"""Submodules are pytree nodes, and a tie is still one leaf."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import burnjax as bj
from burnjax import models, nn, ops
from burnjax.core import pytree
from tests.helpers import assert_trees_equal, drawn, make_block, make_tied


class Holder(bj.Module):
    content: object


def is_linear(node):
    return isinstance(node, nn.Linear)


def on_linears(change, model):
    return jax.tree.map(lambda x: change(x) if is_linear(x) else x, model, is_leaf=is_linear)


def through_jax(model):
    return jax.tree.map(lambda x: x, model)


@pytest.fixture(params=[lambda model: model, through_jax], ids=["constructed", "unflattened"])
def origin(request):
    return request.param


@pytest.fixture
def gpt(key, origin):
    config = models.GptConfig(vocab_size=5, max_length=4, d_model=4, n_heads=2, n_layers=2)
    return origin(bj.replace_at(drawn(lambda: config.init(key)), "norm.epsilon", 1e-5))


def is_tied(gpt):
    return gpt.head.weight is gpt.embedding.token.weight


def test_a_tree_map_visits_every_linear_and_can_read_a_tied_one(gpt):
    seen = []
    mapped = on_linears(lambda layer: seen.append(layer.matrix.shape) or layer, gpt)
    assert seen == [*[*[(4, 4)] * 4, (4, 16), (16, 4)] * 2, (4, 5)]
    assert is_tied(mapped)
    assert_trees_equal(mapped, gpt)


def test_a_map_inside_a_submodule_changes_a_tie_once(gpt):
    doubled = jax.tree.map(
        lambda part: jax.tree.map(lambda x: 2 * x, part),
        gpt,
        is_leaf=lambda x: isinstance(x, nn.Linear | nn.Embedding),
    )
    assert is_tied(doubled)
    assert_trees_equal(doubled, gpt.map(lambda _, x: 2 * x))


def test_a_tie_survives_wrapping_or_says_that_it_cannot(gpt):
    def wrapping(kinds):
        def is_leaf(node):
            return isinstance(node, kinds)

        return jax.tree.map(lambda x: Holder(x) if is_leaf(x) else x, gpt, is_leaf=is_leaf)

    wrapped = wrapping(nn.Linear)
    assert wrapped.head.content.weight is wrapped.embedding.token.weight
    wrapped = wrapping(nn.Linear | nn.Embedding)
    assert wrapped.head.content.weight is wrapped.embedding.token.content.weight
    with pytest.raises(ValueError, match=r"moved embedding\.token\.weight.*map_modules"):
        wrapping(nn.Embedding)


def test_a_tree_map_does_not_untie(gpt):
    with pytest.raises(ValueError, match=r"untie embedding\.token\.weight and head\.weight"):
        on_linears(lambda layer: nn.Linear(bj.Param(layer.weight.value)), gpt)


def test_a_tree_map_can_make_a_tie(origin):
    shared = origin(nn.Linear(bj.Param(jnp.eye(2))))
    model = origin(Holder([Holder(nn.Linear(bj.Param(jnp.ones((2, 2))))) for _ in range(2)]))
    assert len(jax.tree.leaves(on_linears(lambda _: shared, model))) == 1


def test_equinox_can_replace_a_submodule_an_array_or_a_layer_by_a_function(gpt, key, origin):
    new = nn.LinearConfig(4, 4).init(key)
    changed = eqx.tree_at(lambda m: m.encoder.layers[1].mha.query, gpt, new)
    assert_trees_equal(changed.encoder.layers[1].mha.query, new)
    changed = eqx.tree_at(lambda m: m.head.weight.value, changed, jnp.zeros((5, 4)))
    assert is_tied(changed)
    assert not changed.embedding.token.weight.value.any()
    block = eqx.tree_at(lambda m: m.drop, origin(make_block(key)), ops.relu)
    assert jax.jit(lambda block: block)(block).drop is ops.relu


def test_equinox_can_partition_and_combine(gpt):
    matrices, rest = eqx.partition(gpt, lambda x: x.ndim == 2)
    assert {x.ndim for x in jax.tree.leaves(matrices)} == {2}
    combined = eqx.combine(matrices, rest)
    assert is_tied(combined)
    assert_trees_equal(combined, gpt)


def test_a_prefix_tree_may_end_at_a_submodule(key):
    block = make_block(key)
    axes = jax.tree.map(lambda x: 0 if is_linear(x) else None, block, is_leaf=is_linear)
    stacked = bj.replace_at(block, "linear.weight", jnp.stack([jnp.eye(4), 2 * jnp.eye(4)]))
    traces = jax.vmap(lambda block: block.linear.matrix.trace(), (axes,))(stacked)
    assert traces.tolist() == [4, 8]


def test_key_paths_spell_the_ids(gpt):
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(gpt)]
    assert paths == [f".{id}" for id in gpt.params()]


def test_a_part_of_a_tied_model_is_whole_by_itself(gpt):
    assert_trees_equal(jax.tree.leaves(gpt.head), [gpt.embedding.token.weight.value])


def test_a_change_to_a_list_or_a_field_is_never_stale(origin):
    model = origin(Holder(Holder([nn.Linear(bj.Param(1.0)), nn.Linear(bj.Param(2.0))])))
    layers = model.content.content
    assert jax.tree.leaves(model) == [1, 2]
    layers.append(nn.Linear(bj.Param(3.0)))
    assert jax.tree.leaves(model) == [1, 2, 3]
    object.__setattr__(layers[1], "weight", bj.Param(jnp.ones(2)))
    assert jax.tree.leaves(model)[1].tolist() == [1, 1]
    layers[1] = layers[0]
    assert jax.tree.leaves(model) == [1, 3]
    tied = origin(make_tied())
    assert len(jax.tree.leaves(tied)) == 1
    object.__setattr__(tied.head, "bias", bj.Param(jnp.ones(2)))
    assert len(jax.tree.leaves(tied)) == 2


def random_model(rng, variables, depth):
    kind = rng.integers(0 if depth else 4, 7)
    if kind >= 4:
        return [variables[rng.integers(len(variables))], jnp.ones(1), "static"][
            kind - 4 if rng.random() < 0.4 else 0
        ]
    parts = [random_model(rng, variables, depth - 1) for _ in range(rng.integers(1, 4))]
    if kind < 2:
        return Holder([Holder(part) for part in parts] if kind else parts[0])
    return tuple(parts) if kind == 2 else dict(zip("zya", parts, strict=False))


@pytest.mark.parametrize("seed", range(40))
def test_any_nest_of_ties_keeps_its_leaves_ids_and_treedef(seed):
    variables = [bj.Param(0.0), bj.Param(1.0), bj.Param(2.0, frozen=True), bj.State(3.0)]
    model = Holder([random_model(np.random.default_rng([seed, at]), variables, 4) for at in (0, 1)])
    table = bj.summary(model)
    ids = [f".{line.split()[0]}" for line in table.splitlines()[1:-1]]

    def by_submodule(model):
        is_part = lambda x: isinstance(x, Holder) and x is not model  # noqa: E731
        return jax.tree.map(lambda x: x, model, is_leaf=is_part)

    changes = [through_jax, through_jax, by_submodule, copy.deepcopy, through_jax, by_submodule]
    changed = model
    for change in [*changes, lambda x: pickle.loads(pickle.dumps(x))]:
        changed = change(changed)
        leaves, treedef = jax.tree.flatten_with_path(changed)
        assert [jax.tree_util.keystr(path) for path, _ in leaves] == ids
        assert treedef == jax.tree.structure(model)
        assert bj.summary(changed) == table
        assert_trees_equal(changed.into_record(), model.into_record())


def test_a_list_of_modules_and_functions_is_rebuilt_in_order_without_another_walk(key):
    first, second = (nn.LinearConfig(2, 2).init(each) for each in jax.random.split(key))
    model = nn.Sequential(jnp.sin, first, jnp.cos, jnp.tanh, second, jnp.exp)
    rebuilt = jax.tree.map(lambda x: x, model)
    assert pytree._cached(rebuilt) is not None
    assert rebuilt(jnp.ones((1, 2))).tolist() == model(jnp.ones((1, 2))).tolist()
