import jax
import numpy as np
import pytest

from burnjax import models, train
from tests.helpers import assert_alike_on_explicit_axes, drawn, normal
from tests.train.decoders import batches, decoder

pytestmark = [pytest.mark.slow, pytest.mark.release]

TOKENS, IMAGES = batches(rows=4)[0], normal(4, 3, 8, 8)
PADDING = {"mask_pad": ~np.tri(4, 12, 6, dtype=bool)}
SIZES = {"d_model": 8, "d_ff": 8, "n_heads": 2, "n_layers": 1}
TEXT, IMAGE = {"vocab_size": 40, **SIZES}, {"input_shape": (3, 8, 8), "d_output": 2}
CLASSIFIER = {**TEXT, "head": "sequence_classification", "d_output": 2, "pad_token": 0}
CALLS = [
    (models.BertConfig(**CLASSIFIER), [TOKENS], PADDING),
    (models.ModernBertConfig(**CLASSIFIER), [TOKENS], PADDING),
    (models.LlamaConfig(**CLASSIFIER), [TOKENS], PADDING),
    (models.T5Config(**TEXT, d_head=4), [TOKENS, TOKENS], PADDING),
    (models.WhisperConfig(**TEXT, n_mels=2, n_frames=4), [normal(4, 2, 4), TOKENS], {}),
    (models.VitConfig(**IMAGE, **SIZES, patch_size=(4, 4)), [IMAGES], {}),
    (models.ConvNetConfig(**IMAGE, channels=(4,)), [IMAGES], {}),
]


@pytest.mark.parametrize(("config", "inputs", "masks"), CALLS, ids=lambda x: type(x).__name__)
def test_a_model_works_on_them(config, inputs, masks, key):
    assert_alike_on_explicit_axes(drawn(lambda: config.init(key), scale=0.2), *inputs, **masks)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_decoder_generates_the_same_tokens(kind):
    mesh, model = jax.make_mesh((2, 2), ("fsdp", "tensor"), (kind, kind)), decoder("qwen3").valid()
    expected = model.generate(TOKENS, 4, key=jax.random.key(1))
    for context in (None, mesh):
        with jax.set_mesh(context):
            found = train.shard(model, mesh).generate(TOKENS, 4, key=jax.random.key(1))
        assert found.tolist() == expected.tolist()
