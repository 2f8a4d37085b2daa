from xml.etree import ElementTree

import jax
import jax.numpy as jnp

import burnjax as bj
from burnjax import nn, ops
from tests.helpers import make_block, make_tied


def test_print_shows_the_tree_with_shapes_and_counts(key):
    linear = nn.LinearConfig(2, 1000)
    model = jax.eval_shape(
        lambda: nn.Sequential(linear.init(key), linear.init(key), ops.relu, make_tied())
    )
    assert str(model).splitlines() == [
        "Sequential()  # 6,004 parameters",
        "  layers: list of 4  # 6,004 parameters",
        "    0-1, each: Linear(weight=float32[2, 1000], bias=float32[1000], layout='row')"
        "  # 3,000 parameters",
        "    2: relu",
        "    3: Tied(embedding=float32[2, 2])  # 4 parameters",
        "      head: Linear(weight=tied to layers.3.embedding, layout='row')  # 4 parameters",
    ]


def test_print_copes_with_whatever_a_tree_map_leaves(key):
    assert "gamma=(4,)" in str(jax.tree.map(jnp.shape, make_block(key)))


def test_the_summary_lists_each_array_once():
    class Model(bj.Module):
        tied: bj.Module
        seen: bj.State
        table: jax.Array

    model = Model(make_tied().no_grad(), bj.State(0), jnp.zeros(500, "bfloat16"))
    assert bj.summary(model).splitlines() == [
        "id                                 kind      shape   dtype     frozen  bytes",
        "tied.embedding = tied.head.weight  Param     [2, 2]  float32   yes        16",
        "seen                               State     []      int32     no          4",
        "table                              constant  [500]   bfloat16          1,000",
        "4 parameters, 0 of them trainable; 1,020 bytes in all",
    ]


class Holder(bj.Module):
    parts: object
    note: object = None


def in_a_notebook(model):
    return ElementTree.fromstring(model._repr_html_())


def text_of(element):
    return "".join(element.itertext()).strip()


def test_a_notebook_shows_a_tree_that_is_open_two_levels_deep():
    tree = in_a_notebook(nn.Sequential(ops.relu, ops.relu, make_tied()))
    assert [(text_of(x[0]), "open" in x.attrib) for x in tree.iter("details")] == [
        ("Sequential() 4 parameters", True),
        ("layers: list of 3 4 parameters", True),
        ("2: Tied(embedding=float32[2, 2]) 4 parameters", False),
    ]
    assert [text_of(x) for x in tree.findall(".//div/code")] == [
        "0-1, each: relu",
        "head: Linear(weight=tied to layers.2.embedding, layout='row') 4 parameters",
    ]


def test_users_text_stays_text_in_a_notebook():
    markup = "</code><script>a & $b$</script>"
    tree = in_a_notebook(Holder({markup: type(markup, (Holder,), {})(None)}, markup))
    assert {x.tag for x in tree.iter()} == {"details", "summary", "div", "code", "b", "span"}
    assert text_of(tree).count(markup) == 3


def test_showing_a_module_reads_no_array():
    weight = bj.Param(jnp.zeros(2))
    model = Holder([jnp.zeros(3), {"a": (weight, weight)}])
    for array in jax.tree.leaves(model):
        array.delete()
    expected = "Holder(parts=[float32[3], {'a': (float32[2], tied to parts.1.a.0)}])"
    assert str(model) == f"{expected}  # 2 parameters"
    assert text_of(in_a_notebook(model)) == f"{expected} 2 parameters"


def test_a_large_model_makes_a_small_page():
    experts = {f"expert {i}": Holder(nn.Relu()) for i in range(400)}
    model = Holder({"experts": experts, "head": make_tied()}, tuple(range(50_000)))
    assert len(model._repr_html_()) < 200_000
    text = text_of(in_a_notebook(model))
    assert "104 more" in text
    assert "tied to parts.head.embedding" in text  # The experts do not crowd out what follows.


def test_a_class_that_shows_itself_still_does():
    class Mixin:
        def _repr_html_(self):
            return "<i>mine</i>"

    assert type("Mixed", (Holder, Mixin), {})(None)._repr_html_() == "<i>mine</i>"
    for method in ("__repr__", "_repr_svg_"):
        assert type("Own", (Holder,), {method: lambda self: "mine"})(None)._repr_html_() is None
