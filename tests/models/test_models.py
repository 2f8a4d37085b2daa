import jax
import numpy as np
import pytest

from burnjax import models
from burnjax.run.config.schema import KINDS
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_close, drawn, normal


@pytest.mark.parametrize(
    "kind",
    [x for x, cls in KINDS["model"].items() if {"input_shape", "d_output"} <= {*cls.model_fields}],
)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 67, 65)])
def test_any_image_size_gives_one_score_a_class(key, kind, shape):
    def logits(x):
        options = {"patch_size": (1, 1)} if kind in ("vit", "dinov2") else {}
        config = KINDS["model"][kind](input_shape=shape, d_output=5, **options)
        return config.init(key).apply(x, key=key)[0]

    assert jax.eval_shape(logits, normal(2, *shape)).shape == (2, 5)


@pytest.mark.parametrize(
    ("config", "count"),
    [  # The counts of torchvision's models, and of GPT-2 small.
        (models.ResNetConfig(), 11_689_512),
        (models.ResNetConfig(depth=34), 21_797_672),
        (models.ResNetConfig(depth=50), 25_557_032),
        (models.ResNetConfig(input_shape=(3, 32, 32), d_output=10), 11_173_962),
        (models.MobileNetConfig(), 3_504_872),
        (models.MobileNetConfig(width_multiplier=0.5), 1_968_680),
        (models.GptConfig(), 124_439_808),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_model_has_the_published_number_of_parameters(key, config, count):
    assert jax.eval_shape(config.init, key).num_params() == count


def test_layers_start_from_different_weights(key):
    first, second = models.MlpConfig((4,), 2, hidden=(4, 4)).init(key).hidden
    assert (first.weight.value != second.weight.value).all()


def test_padding_changes_nothing_for_the_lstm(key):
    config = models.LstmNetConfig((5, 2), 3, d_hidden=4, n_layers=2, bidirectional=True)
    model, x = drawn(lambda: config.init(key)).valid(), normal(2, 5, 2)
    assert_trees_close(*compiled(lambda: (model(x, lengths=np.array([3, 3])), model(x[:, :3])))())


def test_padding_changes_nothing_for_the_transformer_classifier(key):
    config = models.TransformerClassifierConfig(9, 3, d_model=4, n_layers=1)
    model, tokens = drawn(lambda: config.init(key)).valid(), np.array([[4, 2, 0, 0], [0, 0, 0, 0]])
    padded, short = compiled(lambda: (model(tokens), model(tokens[:, :2])))()
    assert np.isfinite(padded).all()
    assert_trees_close(padded, short)
