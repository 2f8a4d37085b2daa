"""A short batch gives its true loss and gradient, and costs its own size."""

import functools

import jax
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import data, models, nn, train
from burnjax.train.batches.prefetch import Prefetcher, is_padding_safe
from burnjax.train.distributed import DeviceMesh
from tests.helpers import assert_trees_close, normal
from tests.train.helpers import learner

PAIRS = normal(10, 4), normal(10, 4)[::-1].copy()


def info_nce(model, batch):
    scores = model(batch[0]) @ model(batch[1]).T
    return train.Output(-jax.nn.log_softmax(scores).diagonal())


@pytest.mark.parametrize(("devices", "accumulate"), [(None, 1), (4, 1), (3, 2)])
def test_a_loss_that_mixes_rows_sees_only_the_real_ones(key, devices, accumulate):
    model, loader = nn.LinearConfig(4, 3).init(key), data.DataLoader(data.ArrayDataset(*PAIRS), 8)

    def total(params, batches):
        losses = [info_nce(model.with_params(params), batch).loss for batch in batches]
        return jax.numpy.concatenate(losses).mean()

    params, batches, slope = model.params(), list(loader), jax.jit(jax.grad(total))
    trainer = learner(info_nce, devices=devices, accumulate=accumulate)
    expected = float(total(params, batches))
    assert trainer.evaluate(model, loader)["loss"] == pytest.approx(expected, 1e-5)
    for at in range(0, 2, accumulate):
        grads = slope(params, batches[at : at + accumulate])
        params = optax.tree.add_scale(params, -0.1, grads)
    assert_trees_close(trainer.fit(model, loader).model.params(), params)


def test_only_a_ready_model_with_a_ready_loss_is_padded_unasked(key):
    class Own(bj.Module):
        pass

    ready = jax.eval_shape(models.MlpConfig((4,), 2).init, key)
    last = [*bj.named_modules(ready)][-1]
    assert is_padding_safe(train.regression, ready)
    assert is_padding_safe(functools.partial(train.language_modelling, pad_tokens=[0]), ready)
    assert not is_padding_safe(functools.wraps(train.regression)(lambda *given: None), ready)
    assert not is_padding_safe(train.regression, bj.replace_at(ready, last, Own()))
    assert not is_padding_safe(train.regression, nn.Sequential([ready]))


@pytest.mark.parametrize(("pads", "last"), [(True, 128), (False, 100)])
def test_long_rows_are_not_padded_to_the_number_of_short_ones(pads, last):
    batches = [np.ones(shape, np.int32) for shape in [(128, 17), (4, 513), (100, 17)]]
    with Prefetcher(batches, DeviceMesh(), pads=pads) as ready:
        assert [batch.arrays.shape for batch in ready.epoch()] == [(128, 17), (4, 513), (last, 17)]
