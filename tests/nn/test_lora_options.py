"""LoRA's options: ranks and alphas by pattern, rsLoRA, dropout and `modules_to_save`."""

import jax
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import nn, store, train
from tests.helpers import assert_trees_close, assert_trees_equal, normal
from tests.models.tiny import TOKENS, tiny

KEY = jax.random.key(0)
SAVED = ("embedding.*", "*norm.*", "blocks.1.mlp.up.*")


def moved(model):
    return model.with_params({id: np.asarray(x) + 0.1 for id, x in model.params().items()})


@pytest.mark.parametrize(
    ("options", "scales"),
    [
        ({}, [1, 1, 1]),
        ({"alpha": 8}, [2, 8 / 9, 8]),
        ({"alpha": 6, "use_rslora": True, "alpha_pattern": {"*.2.*": 5}}, [3, 2, 5]),
    ],
)
def test_the_first_glob_that_matches_gives_a_rank_or_an_alpha(options, scales):
    base = nn.Sequential(*(nn.Linear(bj.Param(normal(3, 3))) for _ in range(3)))
    ranks = {"*.1.*": 9, "*.[12].*": 1}
    model = jax.eval_shape(lambda: nn.apply_lora(base, 4, key=KEY, rank_pattern=ranks, **options))
    assert [x.weight.lora_a.array.shape[1] for x in model.layers] == [4, 9, 1]
    assert [x.weight.scale for x in model.layers] == pytest.approx(scales)


def test_dropout_takes_only_the_adapters_input_and_only_in_training():
    x, base = np.ones((50, 8), np.float32), nn.Linear(bj.Param(normal(8, 8)))
    identities = {f"weight.lora_{name}": np.eye(8, dtype=np.float32) for name in "ab"}
    model = nn.apply_lora(base.valid(), 8, key=KEY, dropout=0.5).with_params(identities)
    assert_trees_close(model(x), base(x) + x)
    update = model.train().apply(x, key=KEY)[0] - base(x)
    assert set(np.round(np.asarray(update), 4).ravel()) == {0, 2}


def test_saved_modules_train_as_copies_which_are_stored_and_merged(tmp_path):
    base = tiny("llama")
    start = nn.apply_lora(base, 2, key=KEY, modules_to_save=SAVED)
    model, ids = moved(start), start.params()
    assert {"embedding.weight.copy", "norm.gamma.copy", "blocks.1.mlp.up.weight.copy"} < {*ids}
    assert not [id for id in ids if "lora" in id and id.startswith(("head", "blocks.1.mlp.up"))]
    pairs = zip(*map(jax.tree.leaves, (nn.without_adapters(model), base)), strict=True)
    assert all(own is other for own, other in pairs)
    merged = nn.merge_lora(model)
    assert merged.head.weight is merged.embedding.weight
    assert_trees_close(merged.norm.gamma.value, base.norm.gamma.value + 0.1)
    store.save(model, tmp_path / "adapters.safetensors", trainable_only=True)
    assert_trees_equal(store.load(start, tmp_path / "adapters.safetensors"), model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bfloat16"},
        pytest.param(
            {"activation_checkpointing": True, "devices": 2, "sharding": "fsdp"},
            marks=pytest.mark.release,
        ),
    ],
)
def test_the_reference_stays_the_base_while_a_learner_trains(options):
    def loss(model, tokens):
        reference = nn.without_adapters(model).valid()
        found = train.language_modelling(model, tokens)
        own = train.language_modelling(reference, tokens).loss.mean()
        return train.Output(found.loss, extras={"reference": own})

    base, batches = nn.quantize(tiny("llama")), [TOKENS[:2]] * 3
    model = nn.apply_lora(base, 2, key=KEY, dropout=0.1, modules_to_save=SAVED)
    learner = train.Learner(loss, optax.sgd(0.1), progress=False, **options)
    before = learner.evaluate(model, batches)
    after = learner.evaluate(learner.fit(model, batches).model, batches)
    assert after["loss"] < before["loss"] - 0.1
    assert after["reference"] == before["reference"] == pytest.approx(before["loss"], rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank_pattern": {"query": 2}}, r"'query' in rank_pattern.* mean '\*.query.\*'"),
        ({"alpha_pattern": {"*.key.*": 2}}, "alpha_pattern, which matches no weight with an"),
        ({"rank_pattern": {"*": 0}}, r"rank_pattern\['\*'\]=0"),
        ({"modules_to_save": ["norm"]}, r"Did you mean 'norm.\*'"),
        ({"modules_to_save": "*"}, "leave no weight"),
        ({"dropout": 1}, "dropout=1"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        nn.apply_lora(tiny("llama"), 2, key=KEY, pattern="*.query.*", **options)
