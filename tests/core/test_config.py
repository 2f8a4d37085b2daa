import numpy as np
import pydantic
import pytest

import burnjax as bj
from burnjax import nn


def test_required_fields_go_by_position_and_lists_are_accepted():
    expected = nn.Conv2dConfig(channels=(1, 8), kernel_size=(3, 3))
    assert nn.Conv2dConfig([np.int64(1), 8], 3) == expected
    assert hash(nn.Conv2dConfig((1, 8), kernel_size=[3, 3])) == hash(expected)


def test_a_config_is_frozen_and_replace_validates():
    config = nn.LinearConfig(2, 3)
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.d_input = 4
    assert config.replace(bias=False) == nn.LinearConfig(2, 3, bias=False)
    with pytest.raises(bj.InputError, match="d_input is 0, but it should be greater than 0"):
        config.replace(d_input=0)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((2,), {}, "d_output is required"),
        ((2, "3"), {}, "d_output is '3', but it should be an integer"),
        ((2, True), {}, "d_output is True"),
        ((2, 3), {"bais": False}, "bais is not a known key. Did you mean 'bias'"),
    ],
)
def test_errors_name_the_field(args, kwargs, message):
    with pytest.raises(bj.InputError, match=message):
        nn.LinearConfig(*args, **kwargs)


@pytest.mark.parametrize(("args", "kwargs"), [((2, 3, False), {}), ((2, 3), {"d_input": 2})])
def test_surplus_arguments_are_refused(args, kwargs):
    with pytest.raises(TypeError, match="by position"):
        nn.LinearConfig(*args, **kwargs)
