import jax
import jax.numpy as jnp
import pytest

import burnjax as bj
from burnjax import nn
from tests.helpers import assert_trees_close, assert_trees_equal, make_block, normal

X = normal(8, 4)


class Counter(bj.Module):
    count: bj.State

    def forward(self, x):
        self.count.update(self.count.value + 1)
        return x


def stack(modules):
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *modules)


class TestApply:
    def test_updates_add_up_and_leave_the_original(self):
        counter = Counter(bj.State(0))
        _, updated = bj.apply(lambda counter: counter(counter(0)), counter)
        assert (updated.count.value, counter.count.value) == (2, 0)

    def test_a_shared_state_is_updated_in_all_places(self):
        counter = Counter(bj.State(0))
        _, (left, right) = bj.apply(lambda pair: pair[0](pair[1](0)), (counter, counter))
        assert left.count.value == right.count.value == 2

    def test_each_draw_differs_and_repeats_with_the_key(self, key):
        def draw(key):
            keys, _ = bj.apply(lambda _: [bj.next_key(), bj.next_key()], (), key=key)
            return [jax.random.key_data(each).tolist() for each in keys]

        assert draw(key) == draw(key)
        assert len({str(each) for each in draw(key) + draw(jax.random.key(1))}) == 4

    @pytest.mark.parametrize("layer", [nn.DropoutConfig(0.5).init(), nn.BatchNormConfig(4).init()])
    def test_a_stateful_layer_needs_apply_or_valid(self, layer):
        with pytest.raises(RuntimeError, match="outside apply"):
            layer(X)
        assert layer.valid()(X).shape == X.shape

    def test_drawing_needs_a_key(self):
        with pytest.raises(RuntimeError, match="apply was given none"):
            nn.DropoutConfig(0.5).init().apply(X)

    @pytest.mark.parametrize(
        "options", [{"key": 0}, {"rows": jnp.ones(8)}, {"rows": jnp.ones((8, 1), bool)}]
    )
    def test_bad_options_are_refused(self, options):
        with pytest.raises((TypeError, ValueError), match="expected"):
            Counter(bj.State(0)).apply(X, **options)

    @pytest.mark.parametrize("layer", [nn.DropoutConfig(0.5).init(), Counter(bj.State(0))])
    @pytest.mark.parametrize(
        "transform", [jax.jit, jax.checkpoint, jax.vmap, lambda f: lambda x: jax.lax.map(f, x)]
    )
    def test_a_raw_transform_inside_apply_is_refused(self, key, layer, transform):
        with pytest.raises(RuntimeError, match="lift"):
            bj.apply(lambda layer: transform(lambda x: layer(x))(X), layer, key=key)

    def test_an_update_that_would_be_lost_is_refused(self):
        with pytest.raises(RuntimeError, match="would be lost"):
            bj.apply(lambda counter: counter.fork()(0), Counter(bj.State(0)))

    @pytest.mark.parametrize("new", [jnp.zeros(2, int), 0.5])
    def test_an_update_keeps_shape_and_kind(self, new):
        with pytest.raises(ValueError, match="State 'count'"):
            bj.apply(lambda counter: counter.count.update(new), Counter(bj.State(0)))

    def test_the_scope_closes_after_an_error(self):
        counter = Counter(bj.State(0))
        with pytest.raises(ZeroDivisionError):
            bj.apply(lambda counter: counter(1) / 0, counter)
        assert counter.count.value == 0


class TestLift:
    @pytest.mark.parametrize("transform", [jax.checkpoint, jax.jit])
    def test_changes_no_mask_statistic_or_gradient(self, key, transform):
        block, rows = make_block(key), jnp.arange(8) < 6

        def run(middle):
            def loss(params):
                def forward(block):
                    return block(middle(block, block(X)))

                y, updated = bj.apply(forward, block.with_params(params), key=key, rows=rows)
                return (y * X).sum(), (y, updated)

            return jax.jit(jax.grad(loss, has_aux=True))(block.params())

        lifted = run(lambda block, x: bj.lift(transform, block, x))
        assert_trees_close(lifted, run(lambda block, x: block(x)))

    def test_works_outside_apply(self, key):
        block = make_block(key).valid()
        assert_trees_close(bj.lift(jax.checkpoint, block, X), block(X))

    def test_vmap_may_not_repeat_a_mask(self, key):
        with pytest.raises(RuntimeError, match="share each key"):
            bj.apply(lambda drop: bj.lift(jax.vmap, drop, X), nn.Dropout(0.5), key=key)


class TestScan:
    def test_matches_a_python_loop(self, key):
        blocks = [make_block(each) for each in jax.random.split(key, 3)]

        def looped(blocks):
            x = X
            for block in blocks * 2:
                x = block(x)
            return x

        expected, updated = bj.apply(looped, blocks, key=key)
        scanned = bj.apply(
            lambda layers: bj.scan(layers, bj.scan(layers, X)), stack(blocks), key=key
        )
        assert_trees_close(scanned, (expected, stack(updated)))

    def test_is_differentiable_with_checkpoints_inside(self, key):
        class Rematerialized(bj.Module):
            block: bj.Module

            def forward(self, x):
                return bj.lift(jax.checkpoint, self.block, x)

        def gradients(layers):
            def loss(params):
                return (bj.apply(bj.scan, layers.with_params(params), X, key=key)[0] * X).sum()

            return list(jax.grad(loss)(layers.params()).values())

        layers = jax.vmap(make_block)(jax.random.split(key, 3))
        assert_trees_close(gradients(Rematerialized(layers)), gradients(layers), 1e-4)

    def test_runs_a_valid_or_frozen_stack(self, key):
        blocks = [make_block(each, dropout=0.0) for each in jax.random.split(key, 2)]
        expected = blocks[1].valid()(blocks[0].valid()(X))
        assert_trees_close(bj.scan(stack(blocks).valid(), X), expected)
        y, updated = bj.apply(bj.scan, stack(blocks).no_grad(), X)
        assert_trees_close(y, expected)
        assert_trees_equal(updated, stack(blocks).no_grad())

    def test_an_unstacked_module_is_refused(self, key):
        with pytest.raises(ValueError, match="share a leading dim"):
            bj.scan(nn.LinearConfig(4, 2).init(key), X)
