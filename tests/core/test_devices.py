import jax
import jax.numpy as jnp
import pytest

import burnjax as bj
from burnjax import ops


class Spread(bj.Module):
    first: bj.Param
    constant: jax.Array
    state: bj.State
    second: bj.Param


@pytest.fixture
def spread(cpus):
    def on(index):
        return jax.device_put(jnp.ones(2), cpus[index])

    return Spread(bj.Param(on(2)), on(3), bj.State(on(2)), bj.Param(on(1)))


def test_a_device_is_found_by_name(cpus):
    assert [bj.device("cpu"), bj.device("cpu:3")] == [cpus[0], cpus[3]]


@pytest.mark.parametrize("name", ["cpu:4", "cpu:-1", "abacus", "", 1])
def test_an_unknown_device_lists_the_known_ones(name):
    with pytest.raises(ValueError, match="cpu:0, cpu:1, cpu:2, cpu:3"):
        bj.device(name)


def test_devices_come_in_field_order_with_constants(spread, cpus):
    assert spread.devices() == [cpus[2], cpus[3], cpus[1]]
    assert spread.to_device(cpus[1]).devices() == [cpus[1]]
    assert spread.fork().devices() == spread.devices()
    assert spread.fork("cpu:3").devices() == [cpus[3]]


@pytest.mark.parametrize("backend", ["xla", "reference"])
def test_gradients_return_to_the_source_device(spread, cpus, backend):
    def loss(params):
        moved = spread.with_params(params).to_device(cpus[0])
        return (moved.first.value * moved.second.value * 3).sum()

    with bj.backend(backend):
        grads = jax.grad(loss)(spread.params())
    assert {id: ops.device(grad) for id, grad in grads.items()} == {
        "first": cpus[2],
        "second": cpus[1],
    }
    assert grads["first"].tolist() == [3, 3]


def test_no_gradient_flows_through_a_fork(spread):
    def loss(params):
        model = spread.with_params(params)
        return (model.fork().first.value * model.first.value).sum()

    assert jax.grad(loss)(spread.params())["first"].tolist() == [1, 1]


def test_a_fork_outlives_the_buffers_of_its_source(spread, cpus):
    source = spread.to_device(cpus[1])
    forks = [source.fork(), source.fork(cpus[1])]
    for leaf in jax.tree.leaves(source):
        leaf.delete()
    assert [fork.constant.tolist() for fork in forks] == [[1, 1], [1, 1]]


def test_loading_keeps_each_device(spread):
    assert spread.load_record(spread.into_record()).devices() == spread.devices()


def test_a_traced_array_has_no_device():
    with pytest.raises(TypeError, match="traced"):
        jax.jit(ops.device)(1.0)
