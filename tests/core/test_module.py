import collections
import copy
import pickle
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import nn, ops
from tests.helpers import assert_trees_equal, make_block, make_tied, normal


class Holder(bj.Module):
    content: object


class Mixed(bj.Module):
    weight: bj.Param
    steps: bj.Param
    mask: bj.Param
    mean: bj.State
    table: jax.Array
    parts: dict
    label: str = "mixed"


@pytest.fixture
def mixed():
    return Mixed(
        bj.Param([1.0, 2.0]),
        bj.Param([3]),
        bj.Param([True]),
        bj.State([0.5]),
        np.arange(3.0),
        {"z": [bj.Param(1.0), None, 7], "a": (Holder(bj.Param(2.0)),)},
    )


def ids_of(module):
    seen = []
    module.visit(lambda id, array: seen.append(id))
    return seen


def test_ids_are_dotted_paths_in_field_order(mixed):
    expected = ["weight", "steps", "mask", "mean", "parts.z.0", "parts.a.0.content"]
    assert ids_of(mixed) == expected
    assert ids_of(jax.jit(lambda module: module)(mixed)) == expected


def test_params_are_the_trainable_floats(mixed):
    assert list(mixed.params()) == ["weight", "parts.z.0", "parts.a.0.content"]
    assert mixed.num_params() == mixed.no_grad().num_params() == 4


def test_with_params_changes_a_copy(mixed):
    changed = mixed.with_params({"weight": jnp.array([5.0, 6.0])})
    assert changed.weight.value.tolist() == [5, 6]
    assert mixed.weight.value.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"wieght": jnp.ones(2)}, "Did you mean 'weight'"),
        ({"mean": jnp.ones(1)}, "not among"),
        ({"weight": jnp.ones(3)}, r"float32\[3\].*\(2,\)"),
        ({"weight": jnp.ones(2, int)}, "expected floats"),
    ],
)
def test_with_params_refuses_what_does_not_fit(mixed, params, message):
    with pytest.raises(ValueError, match=message):
        mixed.with_params(params)


def test_visitor_and_mapper_dispatch_on_kind(mixed):
    class Counter(bj.ModuleVisitor):
        seen = ()

        def visit_int(self, id, array):
            self.seen += (("int", id),)

        def visit_bool(self, id, array):
            self.seen += (("bool", id),)

    class Halver(bj.ModuleMapper):
        def map_float(self, id, array):
            return array / 2

    mixed.visit(counter := Counter())
    assert counter.seen == (("int", "steps"), ("bool", "mask"))
    halved = mixed.map(Halver())
    assert halved.weight.value.tolist() == [0.5, 1]
    assert halved.mean.value.tolist() == [0.25]
    assert halved.steps.value.tolist() == [3]
    assert halved.table.tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="instance of ModuleMapper"):
        mixed.map(Halver)
    with pytest.raises(TypeError, match="What map made of 'weight' is None"):
        mixed.map(lambda id, array: None)


def test_a_module_is_frozen_and_owns_its_containers():
    layers = [bj.Param(1.0)]
    module = Holder(layers)
    layers.append(bj.Param(2.0))
    assert len(module.content) == 1
    with pytest.raises(AttributeError):
        module.content = None


def test_containers_keep_their_type():
    pair = collections.namedtuple("pair", "left right")
    content = [pair(bj.Param(1.0), 2), collections.OrderedDict(b=bj.Param(1.0), a=None)]
    back = jax.jit(lambda module: module)(Holder(content)).content
    assert [type(item) for item in back] == [pair, collections.OrderedDict]
    assert list(back[1]) == ["b", "a"]


def test_two_models_from_one_config_share_a_compiled_function():
    traces = []
    function = jax.jit(lambda module: traces.append(1))
    for seed in (0, 1):
        function(make_block(jax.random.key(seed)))
    assert len(traces) == 1


def test_static_values_that_compare_equal_do_not_share_a_trace():
    function = jax.jit(lambda module: jnp.asarray(module.content))
    assert [function(Holder(value)).dtype for value in (1, 1.0, True)] == [
        "int32",
        "float32",
        "bool",
    ]


@pytest.mark.parametrize("leaf", [0, None, "label", object()])
def test_any_leaf_survives_a_tree_map(mixed, leaf):
    mapped = jax.tree.map(lambda _: leaf, mixed)
    leaves, structure = jax.tree.flatten(mapped, is_leaf=lambda node: node is None)
    assert structure == jax.tree.structure(mixed)
    assert leaves == [leaf] * 7


def test_modules_go_through_vmap_and_eval_shape(mixed):
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), mixed, mixed)
    assert jax.vmap(lambda module: module.table.sum())(stacked).tolist() == [3, 3]
    assert jax.eval_shape(lambda: mixed).num_params() == 4


def test_post_init_runs_once():
    calls = []

    class Derived(bj.Module):
        weight: bj.Param
        size: int = bj.field(init=False)

        def __post_init__(self):
            calls.append(1)
            object.__setattr__(self, "size", self.weight.value.size)

    assert jax.jit(lambda module: module)(Derived(bj.Param([1.0, 2.0]))).valid().size == 2
    assert len(calls) == 1


def test_an_attribute_that_is_no_field_is_refused():
    class Stray(bj.Module):
        def __post_init__(self):
            object.__setattr__(self, "scale", 2)

    with pytest.raises(TypeError, match="sets scale"):
        Stray()


@pytest.mark.parametrize("name", ["forward", "params", "apply", "training"])
def test_a_field_that_hides_a_method_is_refused(name):
    with pytest.raises(TypeError, match=f"field '{name}'"):
        type("Bad", (bj.Module,), {"__annotations__": {name: int}})


def test_a_field_that_hides_its_own_method_is_refused():
    with pytest.raises(TypeError, match="field 'encode'"):

        class Bad(bj.Module):
            encode: nn.Linear

            def encode(self):
                pass


def test_a_field_can_be_renamed_or_default_to_a_function():
    class TwoWay(bj.Module):
        ahead: bj.Param = bj.field(name="forward")
        activation: Callable = ops.relu

        def forward(self):
            return self.activation(self.ahead.value)

    class Child(TwoWay):
        extra: int = 0

    assert list(Child(bj.Param(-1.0)).params()) == ["forward"]
    assert Child(bj.Param(-1.0))() == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({1, 2}, "not hashable"),
        (jax.tree_util.Partial(jnp.add, jnp.ones(1)), "would not be trained"),
        (Holder(bj.Param(1.0)).forward, "would not be trained"),
        ({"a.b": bj.Param(1.0), "a": {"b": bj.Param(2.0)}}, "id 'content.a.b'"),
        (np.array([2**40 + 5]), "does not fit int32"),
    ],
)
def test_content_that_would_go_wrong_later_is_refused(content, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Holder(content)


def test_replace_keeps_the_mode_and_names_the_nearest_field(mixed):
    changed = mixed.valid().replace(label="new")
    assert (changed.label, changed.training, mixed.label) == ("new", False, "mixed")
    with pytest.raises(TypeError, match="Did you mean 'label'"):
        mixed.replace(labell="new")


def test_valid_and_train_reach_every_part(key):
    block = make_block(key)
    assert not block.valid().drop.training
    assert block.valid().train().drop.training
    assert_trees_equal(block.valid().train(), block)


class TestTies:
    def test_one_gradient_and_one_update(self):
        model = make_tied()
        grads = jax.jit(jax.grad(lambda params: model.with_params(params)(0)[1]))(model.params())
        assert_trees_equal(grads, {"embedding": jnp.array([[3.0, -1.0], [1.0, 2.0]])})
        model = model.with_params(jax.tree.map(lambda p, g: p - 0.1 * g, model.params(), grads))
        np.testing.assert_allclose(model.head.weight.value, [[0.7, 2.1], [2.9, -1.2]], rtol=1e-6)

    @pytest.mark.parametrize(
        "change",
        [
            jax.jit(lambda model: model),
            lambda model: model.map(lambda id, array: array * 2),
            lambda model: model.fork(),
            lambda model: model.valid(),
            lambda model: model.to_device("cpu:1"),
            lambda model: model.load_record(model.into_record()),
            lambda model: model.no_grad("head.*"),
            lambda model: model.replace(head=model.head.valid()),
            lambda model: pickle.loads(pickle.dumps(model)),
            copy.deepcopy,
        ],
    )
    def test_a_tie_survives(self, change):
        model = change(make_tied())
        assert model.embedding is model.head.weight
        assert len(jax.tree.leaves(model)) == 1
        assert model.num_params() == 4

    def test_a_pattern_matches_any_path(self):
        assert make_tied().no_grad("head.weight").params() == {}

    def test_replace_does_not_untie(self):
        model, new = make_tied(), bj.Param(jnp.eye(2))
        with pytest.raises(ValueError, match=r"untie embedding and head\.weight"):
            model.replace(embedding=new)
        assert model.replace(embedding=new, head=nn.Linear(new)).num_params() == 4

    def test_a_fork_is_tied_to_nothing_outside(self):
        model = make_tied()
        assert Holder([model, model]).num_params() == 4
        assert Holder([model, model.fork()]).num_params() == 8


class TestFreezing:
    def test_patterns_freeze_and_unfreeze(self, key):
        block = make_block(key).no_grad("norm.*")
        assert list(block.params()) == ["linear.weight"]
        assert list(block.require_grad("*.beta").params()) == ["linear.weight", "norm.beta"]

    def test_a_pattern_that_matches_nothing_raises(self, key):
        with pytest.raises(ValueError, match=r"Did you mean 'norm\.\*'"):
            make_block(key).no_grad("norm")

    def test_frozen_weights_and_statistics_keep_every_bit(self, key):
        start = Holder([make_block(key).no_grad(), make_block(key)])
        optimizer, x = optax.adamw(0.1, weight_decay=0.5), normal(8, 4)

        def step(carry, key):
            model, state = carry

            def loss(params):
                def both(model):
                    return model.content[1](model.content[0](x)).sum()

                return bj.apply(both, model.with_params(params), key=key)

            grads, model = jax.grad(loss, has_aux=True)(model.params())
            updates, state = optimizer.update(grads, state, model.params())
            return (model.with_params(optax.apply_updates(model.params(), updates)), state), None

        carry = (start, optimizer.init(start.params()))
        (end, _), _ = jax.lax.scan(step, carry, jax.random.split(key, 100))
        assert_trees_equal(end.content[0], start.content[0])
        assert end.content[1].norm.running_mean.value.any()


class TestGradOfAWholeModule:
    def test_works_when_all_is_trainable(self):
        grads = jax.grad(lambda model: model(0)[1])(make_tied())
        assert grads.head.weight.value.tolist() == [[3, -1], [1, 2]]

    @pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
    @pytest.mark.parametrize("inner", [lambda f: f, jax.jit])
    @pytest.mark.parametrize(
        "unread", [bj.State(1.0), jnp.ones(1), Holder(bj.Param(1.0)).no_grad()], ids=repr
    )
    def test_is_refused_otherwise(self, outer, inner, unread):
        model = Holder([bj.Param(1.0), unread])
        with pytest.raises(TypeError, match=r"params\(\)"):
            outer(jax.grad(inner(lambda model: model.content[0].value)))(model)

    @pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
    def test_state_may_cross_a_transform_under_grad(self, key, transform):
        block, x = make_block(key), normal(8, 4)

        def loss(params, transform):
            run = transform(lambda block: block.apply(x, key=key))
            y, updated = run(block.with_params(params))
            return (y * run(updated)[0]).sum()

        for name, grad in jax.grad(loss)(block.params(), transform).items():
            plain = jax.grad(loss)(block.params(), lambda f: f)[name]
            np.testing.assert_allclose(grad, plain, rtol=1e-4, atol=1e-4)
