import jax.numpy as jnp
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import models, train
from tests.helpers import drawn, make_block
from tests.train.helpers import ONES, X, Y, learner, saved_steps, scalar, squared_error


@pytest.mark.parametrize("options", [{}, {"precision": "float16"}, {"checkpoint_every": 1}])
def test_a_loss_that_is_not_finite_stops_the_run_at_once(tmp_path, options):
    def batches():
        for step in range(1, 1000):
            yield np.array([np.nan if step == 5 else 1.0])
        pytest.fail("The run went on.")

    trainer = learner(squared_error, directory=tmp_path, **{"checkpoint_every": 2, **options})
    with pytest.raises(train.DivergenceError, match=r"loss .* at step 5.* batch holds NaN"):
        trainer.fit(scalar(), batches())
    assert saved_steps(tmp_path)[-1] == 4


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"precision": "float16"}])
def test_a_gradient_that_is_not_finite_is_named(options):
    class Pair(bj.Module):
        z: bj.Param
        a: bj.Param

    def loss(model, batch):
        return train.Output((model.z.value + jnp.sqrt(model.a.value**2)) * batch)

    with pytest.raises(train.DivergenceError, match="gradient of 'a' stopped being finite at step"):
        learner(loss, **options).fit(Pair(bj.Param(0.0), bj.Param(0.0)), ONES * 6)


@pytest.mark.parametrize("saves", [False, True])
def test_a_weight_that_overflows_in_the_last_step_is_neither_saved_nor_returned(tmp_path, saves):
    trainer = learner(squared_error, optax.sgd(1e38), directory=tmp_path if saves else None)
    with pytest.raises(train.DivergenceError, match="'w' stopped being finite by step 1"):
        trainer.fit(scalar(), [np.array([-9.0])])
    assert saved_steps(tmp_path) == []


def test_a_validation_loss_that_is_not_finite_stops_the_run():
    with pytest.raises(train.DivergenceError, match="validation loss after step 3 is nan"):
        learner(squared_error).fit(scalar(), ONES, [np.array([np.nan])])


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_out_of_range_is_named(key, label):
    good, bad, trainer = (X, Y), (X, np.where(Y == 3, label, Y)), learner()
    with pytest.raises(IndexError, match=f"at step 2: .*{label}"):
        trainer.fit(make_block(key), [good, bad, good])
    with pytest.raises(bj.InputError, match=f"in batch 2 to evaluate: .*{label}"):
        trainer.evaluate(make_block(key), [good, bad])


@pytest.mark.parametrize("tokens", [[77, 1, 2], [1, 2, 77]])
def test_a_token_out_of_range_is_named(key, tokens):
    model = drawn(
        lambda: models.GptConfig(vocab_size=9, d_model=4, n_heads=1, n_layers=1).init(key)
    )
    with pytest.raises(IndexError, match="77"):
        learner(train.language_modelling).evaluate(model, [np.array([tokens])])
