"""Muon's step depends on a layer's map, and not on how its weight is laid out."""

import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import burnjax as bj
from burnjax import nn, optim, store, train
from burnjax.testing.assertions import compiled
from tests.helpers import needs_torch, normal

RELEASED = Path(__file__).parents[1] / "train/released/0.2.0_muon"
LAYOUTS = {  # Each holds a matrix of `[outputs, inputs]`.
    "row": lambda x: nn.Linear(bj.Param(x.mT)),
    "col": lambda x: nn.Linear(bj.Param(x), layout="col"),
    "conv": lambda x: nn.Conv2d(bj.Param(x[..., None, None])),
    "transposed": lambda x: nn.ConvTranspose1d(bj.Param(x.mT[..., None])),
}


def updates(layer, optimizer=None):
    """The layer's weights serve as their own gradient."""
    optimizer = optimizer or optim.MuonConfig().init(1.0)
    return compiled(optimizer.update)(layer, optimizer.init(layer), layer)[0]


@needs_torch
@pytest.mark.slow
@pytest.mark.parametrize("shape", [(16, 4), (4, 16)])
def test_a_map_gets_pytorchs_step_in_any_layout(shape):
    import torch

    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = torch.tensor(gradient := normal(*shape))
    torch.optim.Muon([weight], lr=1.0).step()
    expected = updates(gradient)
    assert_allclose(expected, weight.detach(), atol=0.05)  # PyTorch computes it in bfloat16.
    model = nn.Sequential(*(make(gradient) for make in LAYOUTS.values()))
    wanted = jax.tree.leaves([make(np.asarray(expected)) for make in LAYOUTS.values()])
    grouped = optim.groups({"*": optim.MuonConfig().init(1.0)})
    for found in (updates(model.params()), updates(model.params(), grouped), updates(model)):
        for ours, theirs in zip(jax.tree.leaves(found), wanted, strict=True):
            assert_allclose(ours, theirs, atol=1e-4)


def test_each_layer_of_a_stack_and_each_adapter_gets_its_own_step(key):
    gradient = normal(2, 16, 4)
    expected = np.stack([updates(x) for x in gradient])
    assert_allclose(updates(LAYOUTS["row"](gradient).params())["weight"], expected.mT, atol=1e-4)
    model = nn.apply_lora(LAYOUTS["col"](normal(16, 16)), 4, key=key)
    found = updates(model.with_params({"weight.lora_b": gradient[0].T}).params())
    assert_allclose(found["weight.lora_b"], expected[0].T, atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_survives_the_usual_handling_and_is_never_lost_silently(layout, capsys):
    muon, params = optim.MuonConfig().init(1.0), LAYOUTS[layout](normal(16, 4)).params()
    expected = jax.tree.structure(jax.eval_shape(muon.init, params))  # It holds the layouts.
    copies = pickle.loads(pickle.dumps(params)), jax.device_put(params), jax.jit(dict)(params)
    for same in (*copies, {id: 2 * x for id, x in params.items()}):
        assert jax.tree.structure(jax.eval_shape(muon.init, same)) == expected
    jax.eval_shape(optax.partition({"all": muon}, dict.fromkeys(params, "all")).init, params)
    muon.init({"kernel": normal(16, 4), "weight": normal(4, 4)})
    assert capsys.readouterr().err == ""
    for lossy in (
        lambda: muon.init({str(id): x for id, x in params.items()}),
        lambda: optax.partition({"all": muon}, {"weight": "all"}).init(params),
    ):
        jax.eval_shape(lossy)
        assert "Muon takes 'weight' of shape" in capsys.readouterr().err


def fit(epochs, **options):
    optimizer, batch = optim.MuonConfig().init(0.1), (normal(8, 4), normal(8, 16))
    learner = train.Learner(train.regression, optimizer, epochs=epochs, progress=False, **options)
    return learner.fit(LAYOUTS["row"](normal(16, 4)), [batch], resume=bool(options)).model


@pytest.mark.slow
def test_a_released_checkpoint_keeps_its_steps_and_a_new_run_takes_pytorchs(tmp_path):
    expected = store.read(RELEASED / "after_3_epochs.safetensors")["weight"]
    shutil.copytree(RELEASED, folder := tmp_path / "run")
    fit(2, directory=folder)
    assert_allclose(fit(3, directory=folder).weight.array, expected, atol=1e-5)
    start, first = normal(16, 4).T, store.read(next(RELEASED.glob("checkpoints/*")))["model/weight"]
    assert_allclose(fit(1).weight.array - start, 2 * (first - start), atol=1e-5)
