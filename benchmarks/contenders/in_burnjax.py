"""The training step in burnjax, as a user would write it."""

import jax
import optax

import burnjax as bj
from benchmarks.contenders.jitted import OPTIMIZER, Jitted
from burnjax import models, train


def step(state, inputs, targets):
    model, optimizer_state, key = state
    key, dropout_key = jax.random.split(key)
    loss = train.language_modelling if isinstance(model, models.Gpt) else train.classification

    def objective(params):
        output, updated = bj.apply(
            loss, model.with_params(params), (inputs, targets), key=dropout_key
        )
        return output.loss.mean(), updated

    params = model.params()
    (value, model), grads = jax.value_and_grad(objective, has_aux=True)(params)
    updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state, params)
    return (model.with_params(optax.apply_updates(params, updates)), optimizer_state, key), value


def initial_state(model):
    return model.fork(), OPTIMIZER.init(model.params()), jax.random.key(1)


def start(model, batch) -> Jitted:
    return Jitted(step, initial_state(model), batch)
