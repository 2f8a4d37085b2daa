"""Quantizing with a calibration batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import burnjax as bj
from burnjax import models, nn, store
from burnjax.nn.gptq import _round_in_turn
from tests.helpers import assert_trees_equal

KEY = jax.random.key(0)


def correlated(seed, rows=600, width=40):
    """Inputs whose errors can make up for one another."""
    mixing = np.random.default_rng(0).standard_normal((6, width))
    rng = np.random.default_rng(seed)
    return np.float32(rng.standard_normal((rows, 6)) @ mixing + rng.normal(0, 0.1, (rows, width)))


def error(model, quantized, x):
    return float(jnp.linalg.norm(quantized(x) - model(x)) / jnp.linalg.norm(model(x)))


def test_each_input_is_rounded_as_in_the_paper_of_gptq():
    rng = np.random.default_rng(0)
    x, weight = correlated(1).astype(float), rng.standard_normal((40, 5))
    hessian = x.T @ x + np.eye(40)
    inverse, moved, expected = np.linalg.inv(hessian), weight.copy(), []
    for i in range(40):
        expected.append(np.round(moved[i] / 0.3).clip(-8, 7))
        moved -= np.outer(inverse[:, i], moved[i] - 0.3 * expected[-1]) / inverse[i, i]
        inverse -= np.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    upper = np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1]
    arrays = map(jnp.float32, (weight, np.full((40, 5), 0.3), (upper / np.diag(upper)).T))
    np.testing.assert_array_equal(_round_in_turn(*arrays, 8), expected)


@pytest.mark.parametrize(
    ("bits", "layout", "has_lora"),
    [(4, "row", False), pytest.param(8, "col", True, marks=pytest.mark.slow)],
)
def test_outputs_on_other_inputs_are_closer_and_the_format_is_the_same(
    bits, layout, has_lora, tmp_path
):
    model = nn.LinearConfig(40, 24, layout=layout).init(KEY)
    model = nn.apply_lora(model, 2, key=KEY) if has_lora else model
    rounded = nn.quantize(model, bits)
    calibrated = nn.quantize(model, bits, calibration=correlated(1))
    assert error(model, calibrated, correlated(2)) < error(model, rounded, correlated(2)) / 2
    store.save(calibrated, tmp_path / "model.safetensors")
    loaded = store.load(rounded, tmp_path / "model.safetensors")
    assert_trees_equal(loaded.into_record(), calibrated.into_record())


@pytest.mark.slow
def test_a_layer_makes_up_for_the_error_of_the_one_before():
    first, second = (nn.LinearConfig(40, 40).init(key) for key in jax.random.split(KEY))
    model, x = nn.Sequential(first, second), correlated(1)
    rough = model.replace(layers=[nn.quantize(first, 4), second])
    apart = nn.Sequential(
        nn.quantize(first, 4, calibration=x), nn.quantize(second, 4, calibration=first(x))
    )
    together = nn.quantize(model, 4, calibration=x)
    errors = [error(model, each, correlated(2)) for each in (together, apart, rough)]
    assert errors == sorted(errors)
    assert errors[0] < errors[1]


@pytest.mark.slow
def test_a_decoders_linears_change_and_its_tied_embedding_does_not():
    model = models.LlamaConfig(50, d_model=32, d_ff=64, n_heads=2, n_layers=2).init(KEY)
    tokens = np.random.default_rng(0).integers(0, 50, (16, 32))
    plain, own = (nn.quantize(model, 4, pattern="*", calibration=x) for x in (None, tokens))
    assert error(model, own, tokens) < error(model, plain, tokens)
    before, after = plain.into_record(), own.into_record()
    changed = {id for id in before if not np.array_equal(before[id], after[id])}
    assert changed == {
        x for x in before if x.startswith("blocks") and x.endswith(("data", "scale"))
    }


@pytest.mark.parametrize("x", [np.full((3, 40), np.nan, np.float32), np.zeros((0, 40), np.float32)])
def test_a_batch_that_says_nothing_is_refused(x):
    with pytest.raises(ValueError, match="gives 'weight' no inputs, or some with NaN"):
        nn.quantize(nn.LinearConfig(40, 24).init(KEY), 4, calibration=x)


def test_a_model_whose_linears_are_all_in_a_loop_is_refused():
    class Looped(bj.Module):
        layer: nn.Linear

        def forward(self, x):
            return jax.lax.map(self.layer, x)

    with pytest.raises(ValueError, match="called no quantized Linear by itself"):
        nn.quantize(Looped(nn.LinearConfig(40, 24).init(KEY)), 4, calibration=correlated(1))
