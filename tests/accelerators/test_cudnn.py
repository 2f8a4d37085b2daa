"""cuDNN's attention. Without a GPU, JAX's own checks run, and its jnp attention stands in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import burnjax as bj
from burnjax import extend, models, nn, ops, train
from burnjax.ops.backends.xla.cuda import card, cudnn_attention, flash_attention
from burnjax.testing.assertions import compiled, value_and_gradients
from tests.accelerators.helpers import IN_CUDNN, AsOnAGpu
from tests.helpers import normal

HAS_A_GPU = jax.default_backend() == "gpu"
# A full row, padding on the right, on the left and in between, and a row of nothing else.
PADDING = np.array([[0] * 8, [0] * 5 + [1] * 3, [1, 1, 1] + [0] * 5, [0, 1] * 4, [1] * 8], bool)
PADDING = PADDING.repeat(8, 1)[:, None, None]
LONG = {"query": (1, 1, 2**14, 8), "key": (1, 1, 2**14, 8)}
ANY_MASK = normal(5, 4, 64, 64) > 0


@pytest.fixture(autouse=True)
def _an_ampere_card(monkeypatch):
    if not HAS_A_GPU:
        monkeypatch.setattr(cudnn_attention, "_has_a_recent_gpu", lambda: True)
        monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    yield
    cudnn_attention._attention.clear_cache()


def gets_cudnn(function, *inputs):
    found = extend.XlaBackend(forbid="*triton").explain(function, *inputs, platform="cuda")
    return "cudnn" in [choice.algorithm for choice in found]


@pytest.mark.parametrize(
    ("expected", "changes"),
    [
        (True, {}),
        (True, {"dtype": "float16", "is_causal": True, "scale": 0.5}),
        (True, {"key": (2, 1, 64, 32)}),
        (True, {"key": (2, 4, 33, 32), "mask": np.ones((2, 1, 1, 33), bool)}),
        (True, {"mask": np.ones((64, 64), bool)}),
        (True, {"mask": np.ones((2, 1, 1, 64), bool), "is_causal": True}),
        (False, {"dtype": "float32"}),
        (False, {"query": (2, 4, 64, 20), "key": (2, 4, 64, 20)}),
        (True, {"key": (2, 4, 33, 32), "mask": np.ones((64, 33), bool)}),
        (True, {"key": (2, 4, 32, 32), "is_causal": True}),
        (True, {"window": 8, "segment_ids": np.zeros((2, 64), int)}),
        (False, LONG | {"window": 8}),
        (True, LONG | {"window": 8, "is_causal": True}),
        (False, {"quiet_softmax": True}),
        (False, {"attn_bias": np.ones((64, 64), np.float32)}),
        (False, {"dropout": 0.1, "dropout_key": np.zeros(2, np.uint32)}),
        # Its mask would take memory by the square of the length.
        (False, LONG | {"mask": np.ones(2**14, bool), "is_causal": True}),
    ],
)
def test_it_gets_the_calls_that_it_supports(expected, changes):
    options = {"query": (2, 4, 64, 32), "key": (2, 4, 64, 32), "dtype": "bfloat16"} | changes
    dtype = options.pop("dtype")
    query, key = (jax.ShapeDtypeStruct(options.pop(name), dtype) for name in ("query", "key"))
    assert gets_cudnn(functools.partial(ops.attention, **options), query, key, key) == expected


@pytest.mark.parametrize(
    ("expected", "options"),
    [
        ("cudnn", {"is_causal": True}),
        ("cudnn", {"is_causal": True, "window": 9}),
        ("cudnn", {"mask": PADDING}),
        ("cudnn", {"mask": ANY_MASK}),
        ("triton", {"mask": PADDING, "is_causal": True}),
        ("triton", {"segment_ids": np.zeros((5, 64), int)}),
        ("triton", {"dropout": 0.1, "dropout_key": np.zeros(2, np.uint32)}),
    ],
)
def test_triton_gets_the_calls_for_which_it_would_need_a_mask(beside_triton, expected, options):
    x = jax.ShapeDtypeStruct((5, 4, 64, 32), "bfloat16")
    assert beside_triton(functools.partial(ops.attention, **options), x, x, x) == expected


@pytest.mark.parametrize(
    ("steps", "length", "expected"),
    [(256, 512, "cudnn"), (256, 8192, "triton"), (1, 512, "decoding_triton")],
)
def test_it_prefills_a_cache_that_is_not_mostly_empty(beside_triton, key, steps, length, expected):
    def decode(x):
        layer = jax.tree.map(jnp.bfloat16, nn.AttentionConfig(32, 2, is_causal=True).init(key))
        return layer.decode(x, layer.init_cache(1, length))

    assert beside_triton(decode, jax.ShapeDtypeStruct((1, steps, 32), "bfloat16")) == expected


@pytest.fixture
def beside_triton(monkeypatch):
    def zeros(name, grid, arguments, results, **options):
        return jax.tree.map(jnp.zeros_like, results)

    if not HAS_A_GPU:  # Nothing runs, so Triton need not be installed.
        monkeypatch.setattr(card, "find", lambda: card.Card(90, None))
        monkeypatch.setattr(card, "jax_triton", lambda: card)
        monkeypatch.setattr(flash_attention, "launch", zeros)

    def algorithm(function, *inputs):
        found = extend.XlaBackend().explain(function, *inputs, platform="cuda")
        return next(choice.algorithm for choice in found if choice.kernel == "attention_fwd")

    return algorithm


def stand_in(monkeypatch):
    """JAX's jnp attention, with the log-sum-exp among its residuals as cuDNN's has it."""
    real = jax.nn.dot_product_attention

    def attend(query, key, value, *, implementation, mask, key_value_seq_lengths, **options):
        masks = {"mask": mask, "key_value_seq_lengths": key_value_seq_lengths}

        def forward(operands, masks):
            y, total = real(*map(jnp.float32, operands), return_residual=True, **masks, **options)
            return y.astype(query.dtype), (operands, masks, total.swapaxes(1, 2))

        def backward(saved, dy):
            operands, masks, _ = saved
            return jax.vjp(lambda x: forward(x, masks)[0], operands)[1](dy)[0], None

        function = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
        function.defvjp(forward, backward)
        return function((query, key, value), masks)

    monkeypatch.setattr(jax.nn, "dot_product_attention", attend)


class WithAnotherBackwardPass(AsOnAGpu):
    """It reads the statistics that cuDNN's forward pass saved."""

    def attention_bwd(self, *args):
        return extend.kernels.attention_bwd.plain(self, *args)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        (IN_CUDNN, {}),
        (IN_CUDNN, {"is_causal": True}),
        (IN_CUDNN, {"is_causal": True, "window": 9}),
        (IN_CUDNN, {"mask": PADDING}),
        (IN_CUDNN, {"mask": PADDING, "is_causal": True}),
        (IN_CUDNN, {"mask": ANY_MASK}),
        (IN_CUDNN, {"segment_ids": PADDING[:, 0, 0].astype(int), "window": 9, "is_causal": True}),
        (bj.Autodiff(WithAnotherBackwardPass(forbid="*triton")), {"mask": PADDING}),
    ],
    ids=[
        "plain",
        "causal",
        "window",
        "padding",
        "causal padding",
        "any mask",
        "packed",
        "statistics",
    ],
)
@pytest.mark.parametrize("steps", [64, 63] if HAS_A_GPU else [63])
def test_it_gives_the_references_results(monkeypatch, backend, options, steps):
    if not HAS_A_GPU:
        stand_in(monkeypatch)
    options = {name: x[..., :steps, :steps] if np.ndim(x) else x for name, x in options.items()}
    attend = functools.partial(ops.attention, **options)
    query, key = (jnp.asarray(normal(5, heads, steps, 32), "bfloat16") for heads in (4, 2))
    inputs = query, key, jnp.roll(key, 1, 2)
    assert gets_cudnn(attend, *inputs)
    run = compiled(functools.partial(value_and_gradients, attend))
    with bj.backend(backend):
        actual = jax.tree.leaves(run(*inputs))
    with bj.backend("reference"):
        expected = jax.tree.leaves(run(*map(np.float32, inputs)))
    for ours, theirs in zip(actual, expected, strict=True):
        error = np.linalg.norm(np.float32(ours) - theirs)
        assert error < jnp.finfo("bfloat16").eps * np.linalg.norm(theirs)


@pytest.mark.parametrize("pad_token", [0, None])
def test_a_transformer_without_dropout_trains_on_it(key, pad_token):
    config = models.TransformerClassifierConfig(9, d_output=2, dropout=0, pad_token=pad_token)
    step = train.Step(train.classification, optax.sgd(0.1), precision="bfloat16")
    state = jax.eval_shape(lambda: step.init(config.init(key)))
    traced = jax.jit(step).trace(state, (np.ones((2, 32), np.int32), np.ones(2, np.int32)))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmaxBackward" in text
    assert ("PADDING" in text) == (pad_token is not None)
