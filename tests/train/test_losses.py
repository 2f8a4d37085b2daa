import numpy as np
import pytest

from burnjax import train


@pytest.mark.parametrize("targets", [[3, 0], [[3], [0]]])
def test_regression_takes_one_target_a_row_as_a_vector_or_a_column(targets):
    output = train.regression(lambda x: x, (np.ones((2, 1)), np.array(targets)))
    assert output.loss.tolist() == [4, 1]
    assert output.predictions.shape == output.targets.shape


def test_regression_never_broadcasts():
    with pytest.raises(ValueError, match=r"shape \(2, 2\) and targets of shape \(2,\)"):
        train.regression(lambda x: x, (np.ones((2, 2)), np.ones(2)))


def test_language_modelling_says_what_it_needs_of_a_model():
    with pytest.raises(TypeError, match="features"):
        train.language_modelling(lambda x: x, np.ones((2, 2), int))
