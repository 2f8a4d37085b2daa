"""The training step in burnjax, as a user would write it."""

import functools

import jax
import optax

import burnjax as bj
from benchmarks.contenders.jitted import OPTIMIZER, Jitted, Program
from burnjax import models, train
from burnjax.ops._internal import autocasting
from burnjax.train.mixed_precision import with_compute_dtype


def step(state, inputs, targets, precision="float32"):
    model, optimizer_state, key = state
    key, dropout_key = jax.random.split(key)
    loss = train.language_modelling if isinstance(model, models.Gpt) else train.classification

    def mixed(model, batch):  # As the Learner does it, but without its metrics and checks.
        with autocasting():
            return loss(with_compute_dtype(model, precision), batch)

    def objective(params):
        function = loss if precision == "float32" else mixed
        output, updated = bj.apply(
            function, model.with_params(params), (inputs, targets), key=dropout_key
        )
        return output.loss.mean(), updated

    params = model.params()
    (value, model), grads = jax.value_and_grad(objective, has_aux=True)(params)
    updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state, params)
    return (model.with_params(optax.apply_updates(params, updates)), optimizer_state, key), value


def initial_state(model):
    return model.fork(), OPTIMIZER.init(model.params()), jax.random.key(1)


def program(model, batch, precision) -> Program:
    return Program(functools.partial(step, precision=precision), initial_state(model), batch)


def start(model, batch, precision) -> Jitted:
    return Jitted(*program(model, batch, precision))


def learner_step(model, loss, batch, precision="float32", options=None) -> Jitted:
    """The Learner's own step, with its metrics and checks."""
    learner = train.Step(loss, OPTIMIZER, precision=precision)

    def run(state, batch):
        state, report = learner(state, batch)
        return state, report.loss

    return Jitted(run, learner.init(model), (batch,), options)
