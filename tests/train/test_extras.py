import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from burnjax import train
from tests.train.helpers import AtStep, crash, learner, lines_of, scalar

VALUES = np.arange(1.0, 8.0)
BATCHES = [VALUES[:3], VALUES[3:6], VALUES[6:]]


def with_terms(model, x):
    extras = {"square": x**2, "is_large": x > 4, "beta": 0.5}
    return train.Output((model.w.value - x) ** 2, weight=x, extras=extras)


def expected(x):
    terms = {"square": x**2, "is_large": x > 4, "beta": np.full_like(x, 0.5)}
    return {name: pytest.approx(np.average(term, weights=x)) for name, term in terms.items()}


def terms_of(entry):
    return {name: entry[name] for name in ("square", "is_large", "beta")}


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "pad_batches": True, "devices": 2}])
def test_extras_are_averaged_as_the_loss_is(options):
    trainer = learner(with_terms, log_every=2 // options.get("accumulate", 1), **options)
    history = trainer.fit(scalar(), BATCHES, BATCHES[1:]).history
    by_split = {entry["split"]: terms_of(entry) for entry in reversed(history)}
    assert by_split == {
        "steps": expected(VALUES[:6]),
        "train": expected(VALUES),
        "valid": expected(VALUES[3:]),
    }


def test_extras_outlast_a_resume(tmp_path):
    options = {"epochs": 2, "log_every": 4}
    breaker = AtStep(3, crash)
    trainer = learner(
        with_terms, directory=tmp_path, checkpoint_every=1, callbacks=[breaker], **options
    )
    with pytest.raises(RuntimeError, match="crash"):
        trainer.fit(scalar(), BATCHES)
    breaker.step = 0
    trainer.fit(scalar(), BATCHES, resume=True)
    assert lines_of(tmp_path) == learner(with_terms, **options).fit(scalar(), BATCHES).history


def test_a_step_reports_the_extras_of_all_its_batches():
    step = train.Step(with_terms, optax.sgd(0.1))
    state = step.accumulate(step.init(scalar()), jnp.array(BATCHES[0]))
    _, report = jax.jit(step)(state, BATCHES[2])
    assert report.extras == expected(np.array([1.0, 2, 3, 7]))


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"loss": 1.0}, "name 'loss'.* none of loss"),
        ({"kl": jnp.ones((3, 2))}, r"extras\['kl'\] is float32\[3, 2\].*\(3,\)"),
        ({"kl": None}, r"extras\['kl'\] is None"),
        ([1.0], "expected a dict"),
    ],
)
def test_bad_extras_are_named(extras, message):
    trainer = learner(lambda model, x: train.Output(model.w.value * x, extras=extras))
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.fit(scalar(), BATCHES)
