"""What a record keeps beside its tensors: constants, LoRA's scale, and a weight's bits."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import nn, store, train
from burnjax.run.commands.convert import convert
from burnjax.store._internal import write_tensors
from burnjax.store.formats import constants
from tests.helpers import assert_trees_close, assert_trees_equal, drawn, normal

KEY, X = jax.random.key(0), normal(3, 4)
RELEASED = Path(__file__).parent / "released"
FILES = [
    ("x.safetensors", {}),
    ("x.bpk", {}),
    ("x.safetensors", {"precision": "half"}),
    ("x.safetensors", {"trainable_only": True}),
]


class Features(bj.Module):
    projection: object
    linear: nn.Linear

    def forward(self, x):
        return self.linear(x @ self.projection)


def features(seed, width=4):
    linear = nn.Linear(bj.Param(np.eye(4)), bj.Param(np.ones(4), frozen=True))
    return Features(normal(width, 4, seed=seed), linear)


def adapted(alpha=None, start=0.0):
    model = nn.apply_lora(nn.Linear(bj.Param(np.eye(4))), 2, key=KEY, alpha=alpha)
    return model.with_params({id: jnp.full(x.shape, start) for id, x in model.params().items()})


@pytest.mark.parametrize(
    ("name", "options"),
    [*FILES, ("x.safetensors", {"layout": "pytorch"}), ("x.bpk", {"layout": "flax"})],
)
def test_a_file_keeps_a_constant_but_not_among_its_tensors(name, options, tmp_path):
    store.save(features(0), path := tmp_path / name, **options)
    assert_trees_equal(store.load(features(1), path), features(0))
    assert all(name.startswith("linear.") for name in store.read(path))


@pytest.mark.parametrize(("name", "options"), FILES)
def test_adapters_load_with_the_alpha_that_they_were_saved_with(name, options, tmp_path):
    store.save(saved := adapted(16, 0.5), path := tmp_path / name, **options)
    assert_trees_equal(store.load(adapted(), path)(X), saved(X))
    if not options:
        assert store.load(adapted(), path, skip=["*.lora_*"]).weight.scale == 1


def test_a_record_in_memory_and_a_converted_file_keep_both(tmp_path):
    saved, blank = (
        nn.Sequential(features(0), adapted(16, 0.5)),
        nn.Sequential(features(1), adapted()),
    )
    assert_trees_equal(blank.load_record(record := saved.into_record()), saved)
    assert jax.tree.map(np.shape, record) == {id: x.shape for id, x in record.items()}
    store.save(saved, tmp_path / "x.safetensors")
    convert(tmp_path / "x.safetensors", path := tmp_path / "x.bpk", "full", "layers")
    assert_trees_equal(store.load(blank, path, rename=[("^", "layers.")]), saved)
    assert_trees_equal(store.load(features(1), path, top_level_key="0"), features(0))


@pytest.mark.parametrize("name", ["x.safetensors", "x.bpk"])
@pytest.mark.parametrize("room", [2**20, 8])
def test_constants_of_any_kind_and_size_come_back(name, room, tmp_path, monkeypatch):
    def model(n):
        arrays = [jnp.asarray(n + 0.5), np.complex64([n * 1j]), np.full(9, n, jnp.bfloat16)]
        arrays += [np.array([n > 0]), np.zeros((0, 2), np.int32), jax.random.key(n)]
        return features(0).replace(projection=arrays)

    monkeypatch.setattr(constants, "_MAX_BYTES_IN_METADATA", room)
    store.save(model(1), tmp_path / name)
    for blank in (model(0), jax.eval_shape(lambda: model(0))):
        found = store.load(blank, tmp_path / name).projection
        assert list(map(jax.typeof, found)) == list(map(jax.typeof, model(1).projection))
        assert all((x == y).all() for x, y in zip(found, model(1).projection, strict=True))


def test_a_constant_that_does_not_fit_is_refused_or_skipped(tmp_path):
    store.save(features(0), path := tmp_path / "x.bpk")
    with pytest.raises(bj.InputError, match=r"'projection' is float32\[4, 4\], but .*\[5, 4\]"):
        store.load(features(1, 5), path)
    assert_trees_equal(store.load(features(1, 5), path, skip=["projection"]), features(1, 5))
    with pytest.raises(bj.InputError, match=r"'projection' is unexpected. Is it 'projection.0'"):
        store.load(features(1).replace(projection=[jnp.ones(2)]), path)
    assert store.load(features(1).replace(projection=None), path).projection is None


@pytest.mark.parametrize(
    "entry", [3, {"dtype": "O", "shape": [1]}, {"dtype": "float32", "shape": [2**40], "data": ""}]
)
def test_damaged_constants_are_refused(entry, tmp_path):
    write_tensors(
        path := tmp_path / "x.safetensors", {}, {"burnjax_constants": json.dumps({"a": entry})}
    )
    with pytest.raises(bj.InputError, match="damaged"):
        store.read(path)


def test_a_file_without_constants_leaves_the_models_own():
    linear = nn.Linear(bj.Param(np.eye(2)))
    model = Features(jnp.ones(2), nn.apply_lora(linear, 1, key=KEY, alpha=3))
    loaded = store.load(
        model,
        RELEASED / "0.2.0-adapters.safetensors",
        rename=[("^", "linear.")],
        partial=True,
        on_report=id,
    )
    assert (loaded.projection.tolist(), loaded.linear.weight.scale) == ([1, 1], 3)


def language_model(**options):
    def init():
        table = nn.EmbeddingConfig(6, 40).init(KEY)
        return nn.Sequential(
            table, nn.LinearConfig(40, 40).init(KEY), nn.Linear(table.weight, layout="col")
        )

    return nn.quantize(drawn(init), 4, **options)


def test_a_released_record_with_a_head_in_4_bits_opens_as_it_was():
    record = store.read(path := RELEASED / "0.2.0-4-bits.safetensors")
    for blank in (language_model(), jax.eval_shape(language_model)):
        assert_trees_equal(store.load(blank, path).into_record(), record)
        assert_trees_equal(blank.load_record(record).into_record(), record)
    partly = store.load(language_model(), path, skip=["layers.2.*"])
    assert_trees_equal(partly[0], language_model()[0])


@pytest.mark.parametrize("suffix", ["safetensors", "bpk"])
def test_a_released_record_leaves_the_model_its_constant_and_its_adapters_scale(suffix):
    class Shifted(bj.Module):
        linear: nn.Linear
        offset: jax.Array

    blank = Shifted(nn.LinearConfig(4, 2).init(other := jax.random.key(1)), jnp.array([1.5, -2]))
    blank = nn.apply_lora(blank, 2, key=other, alpha=8)
    model = store.load(blank, RELEASED / f"0.2.0-without-constants.{suffix}")
    found = model.linear(jnp.arange(4.0)) + model.offset
    assert found.tolist() == pytest.approx([-7.0922651, -4.0629220], abs=1e-5)


def test_adapters_over_a_head_in_4_bits_say_how_to_get_their_base(tmp_path):
    saved, other = (nn.apply_lora(language_model(pattern=x), 1, key=KEY) for x in ("*", None))
    store.save(saved, path := tmp_path / "x.safetensors", trainable_only=True)
    with pytest.raises(bj.InputError, match=r"pass pattern='\*' to quantize"):
        store.load(other, path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "batch"),
    [
        (lambda: adapted(16, 0.5), lambda: adapted(None, 0.5), (X, X)),
        (lambda: features(0), lambda: features(1), (X, X)),
        (lambda: language_model(pattern="*"), language_model, (np.arange(3), normal(3, 6))),
    ],
    ids=["alpha", "constant", "bits"],
)
def test_a_resume_keeps_the_checkpoints_own(first, second, batch, tmp_path):
    def fit(model, epochs, **options):
        learner = train.Learner(
            train.regression, optax.sgd(1e-4), epochs=epochs, progress=False, **options
        )
        return learner.fit(model, [batch], resume=bool(options)).model

    fit(first(), 1, directory=tmp_path)
    assert_trees_close(fit(second(), 2, directory=tmp_path), fit(first(), 2), 0)
