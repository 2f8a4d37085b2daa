import jax
import pytest

from burnjax import models
from tests.helpers import normal


@pytest.mark.parametrize("config", [models.MlpConfig, models.ConvNetConfig])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 17, 9), (1, 28, 28)])
def test_any_image_size_gives_one_score_a_class(key, config, shape):
    def logits(x):
        return config(shape, 5).init(key).apply(x, key=key)[0]

    assert jax.eval_shape(logits, normal(2, *shape)).shape == (2, 5)


def test_layers_start_from_different_weights(key):
    first, second = models.MlpConfig((4,), 2, hidden=(4, 4)).init(key).hidden
    assert (first.weight.value != second.weight.value).all()
