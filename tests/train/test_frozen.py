"""Checkpoints leave frozen weights out, and a resume still gets the right ones."""

import jax
import optax
import pytest

import burnjax as bj
from burnjax import nn, store
from tests.helpers import assert_trees_equal, drawn
from tests.train.helpers import AtStep, crash, learner, loader


def network(scale=0.5):
    def init():
        key = jax.random.key(0)
        return nn.Sequential(*(nn.LinearConfig(*x).init(key) for x in [(4, 64), (64, 64), (64, 4)]))

    return drawn(init, scale=scale)


def with_lora(model):
    return nn.apply_lora(model, 1, key=jax.random.key(1))


def fit(model, directory, *callbacks, resume=False):
    options = {"epochs": 2, "checkpoint_every": 2, "restore_best": True, "callbacks": callbacks}
    fitting = learner(optimizer=optax.adam(0.01), directory=directory, **options)
    return fitting.fit(model, loader(), resume=resume).model


def test_a_lora_run_resumes_from_small_checkpoints_and_refuses_another_base(tmp_path):
    model, folder = with_lora(network()), tmp_path / "stopped"
    with pytest.raises(RuntimeError, match="crash"):
        fit(model, folder, AtStep(5, crash))
    adapters = sum(x.nbytes for x in model.params().values())
    for path in (folder / "checkpoints").iterdir():
        tensors = store.read(path)
        # The adapters, Adam's two moments, and in one of them the best model.
        assert sum(x.nbytes for name, x in tensors.items() if name != "position") < 4.1 * adapters
    with pytest.raises(bj.InputError, match="frozen weights are not those that the run began"):
        fit(with_lora(network(0.4)), folder, resume=True)
    assert_trees_equal(fit(model, folder, resume=True), fit(model, tmp_path / "unbroken"))


def test_other_frozen_weights_are_written_once_so_that_a_new_model_resumes(tmp_path):
    model, folder = network().no_grad("layers.1.*"), tmp_path / "stopped"
    with pytest.raises(RuntimeError, match="crash"):
        fit(model, folder, AtStep(5, crash))
    holders = [
        x.name for x in folder.glob("checkpoints/*") if "model/layers.1.weight" in store.read(x)
    ]
    assert holders == ["frozen.safetensors"]
    resumed = fit(network(0.4).no_grad("layers.1.*"), folder, resume=True)
    assert_trees_equal(resumed, fit(model, tmp_path / "unbroken"))
