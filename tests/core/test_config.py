import functools
import inspect
import pydoc

import numpy as np
import pydantic
import pytest

import burnjax as bj
from burnjax import nn
from burnjax.core.config_help import prose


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


class BlockConfig(bj.Config):
    """A block of layers.

    Attributes:
        width: The size of
            each layer.
        seed (int): Decides the weights.
        area: A property, and no field.

    >>> BlockConfig(2, 0).width
    2
    """

    width: int
    depth: int = pydantic.Field(default=2, description="How many layers.")
    seed: int
    names: tuple[str, ...] = pydantic.Field(default_factory=tuple)


class DeepConfig(BlockConfig):
    width: int = 8
    depth: int = 20


def descriptions(cls):
    return {name: field.description for name, field in cls.model_fields.items()}


def test_the_signature_is_the_one_that_a_call_follows_also_once_pydantic_has_built_the_class():
    class Fresh(BlockConfig): ...

    before = inspect.signature(Fresh)
    assert Fresh(1, 5).seed == 5
    assert str(before) == "(width, seed, *, depth=2, names=<factory>)"
    assert str(inspect.signature(Fresh)) == str(before)
    assert str(inspect.signature(DeepConfig)) == "(seed, *, width=8, depth=20, names=<factory>)"


def test_descriptions_come_from_the_docstring_a_field_or_a_base():
    class Renamed(DeepConfig):
        """Another block.

        Args:
            depth: How many blocks.
        """

        seed: int = pydantic.Field(default=0, description="Decides the dropout.")

    expected = {
        "width": "The size of each layer.",
        "depth": "How many layers.",
        "seed": "Decides the weights.",
        "names": None,
    }
    changes = {"depth": "How many blocks.", "seed": "Decides the dropout."}
    assert descriptions(Renamed) == expected | changes
    assert descriptions(BlockConfig) == descriptions(DeepConfig) == expected


def test_a_field_with_a_forward_reference_keeps_its_description():
    class Outer(bj.Config):
        """Holds another config.

        Attributes:
            inner: What it holds.
        """

        inner: "Inner"

    class Inner(bj.Config): ...

    Outer.model_rebuild()
    assert descriptions(Outer) == {"inner": "What it holds."}


def test_the_docstring_gains_every_field_with_its_default():
    assert BlockConfig.__doc__.splitlines() == [
        "A block of layers.",
        "",
        "Attributes:",
        "    width (required): The size of each layer.",
        "    seed (required): Decides the weights.",
        "    depth (default 2): How many layers.",
        "    names (default <factory>)",
        "    area: A property, and no field.",
        "",
        ">>> BlockConfig(2, 0).width",
        "2",
    ]
    assert prose(BlockConfig) == "A block of layers."


def test_a_docstring_can_be_assigned():
    class Empty(bj.Config): ...

    assert Empty.__doc__ is None
    Empty.__doc__ = "Has no fields."
    assert Empty.__doc__ == "Has no fields."


def test_help_fits_a_screen_and_leaves_out_pydantics_methods_which_still_work():
    text = pydoc.plain(pydoc.render_doc(nn.LinearConfig))
    assert len(text.splitlines()) < 50
    assert "LinearConfig(d_input, d_output, *, bias=True, " in text
    assert f"bias (default True): {nn.LinearConfig.model_fields['bias'].description}" in text
    assert all(f"{name}(" in text for name in ("init", "replace", "from_json"))
    assert "model_dump" not in text

    config = nn.LinearConfig(2, 3)
    assert nn.LinearConfig.model_validate(config.model_dump()) == config.model_copy()
    assert nn.LinearConfig.model_json_schema()["required"] == ["d_input", "d_output"]


def test_replace_works_after_a_cached_property_was_read():
    class Square(bj.Config):
        side: int

        @functools.cached_property
        def area(self):
            return self.side**2

    config = Square(2)
    assert (config.area, config.replace(side=3).area) == (4, 9)
