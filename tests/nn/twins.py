"""For each layer and loss that PyTorch has: how to draw its options, and PyTorch's counterpart.

Each function takes a `Pick` and returns a `Pair`. Where PyTorch has a module, it runs on our
weights, laid out in its own way.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
import torch
from torch import nn as tnn
from torch.func import functional_call
from torch.nn import functional as nnf

from burnjax import nn
from tests.ops import twins as op_twins


class Pick:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flag(self):
        return self.one(False, True)

    def ints(self, low, high, count):
        return tuple(self.rng.integers(low, high + 1, count).tolist())

    def floats(self, *shape):
        return self.rng.standard_normal(shape)

    def padding_mask(self, batch, steps):
        return np.arange(steps) >= self.rng.integers(1, steps + 1, (batch, 1))


class Pair(NamedTuple):
    config: Any
    inputs: list  # Floats are differentiated.
    theirs: Any  # A function of our weights by id, and the inputs.
    ours: Any = lambda layer, *inputs: layer(*inputs)


def running(module, rename=lambda weights: weights, **options):
    def run(weights, *inputs):
        return functional_call(module.double(), rename(weights), inputs, options, strict=True)

    return run


def as_norm(weights):
    names = {"gamma": "weight", "beta": "bias", "alpha": "weight"}
    return {names[id]: value for id, value in weights.items()}


def under(prefix, weights):
    return {id.removeprefix(prefix): x for id, x in weights.items() if id.startswith(prefix)}


def prefixed(prefix, weights):
    return {prefix + id: value for id, value in weights.items()}


def as_linear(weights):
    return {**weights, "weight": weights["weight"].T}


def linear(pick):
    (inputs, outputs), bias, layout = pick.ints(1, 4, 2), pick.flag(), pick.one("row", "col")
    theirs = running(tnn.Linear(inputs, outputs, bias), as_linear if layout == "row" else dict)
    config = nn.LinearConfig(inputs, outputs, bias=bias, layout=layout)
    return Pair(config, [pick.floats(*pick.ints(1, 3, pick.one(0, 1, 2)), inputs)], theirs)


def embedding(pick):
    tokens = pick.rng.integers(0, 4, pick.ints(1, 4, pick.one(1, 2)))
    return Pair(nn.EmbeddingConfig(4, 3), [tokens], running(tnn.Embedding(4, 3)))


def per_dim(dims, **options):
    return {name: value[0] if dims == 1 else value for name, value in options.items()}


def conv(pick, dims, transposed):
    groups = pick.one(1, 2)
    channels = tuple(groups * each for each in pick.ints(1, 2, 2))
    kernel, stride, dilation = (pick.ints(1, most, dims) for most in (3, 2, 2))
    options = per_dim(dims, kernel_size=kernel, stride=stride, dilation=dilation)
    options |= per_dim(dims, padding=pick.ints(0, 1, dims)) | {
        "groups": groups,
        "bias": pick.flag(),
    }
    ours, theirs = {"channels": channels}, {}
    if transposed:
        extra = per_dim(dims, padding_out=tuple(step - 1 for step in stride))
        ours, theirs = ours | extra, {"output_padding": extra["padding_out"]}
    elif dims == 1:
        ours = {"channels_in": channels[0], "channels_out": channels[1]}
    if not transposed and pick.flag():
        options |= {"padding": "same", "stride": 1}
    name = f"Conv{'Transpose' * transposed}{dims}d"
    config = getattr(nn, f"{name}Config")(**ours, **options)
    module = getattr(tnn, name)(*channels, **options, **theirs)
    return Pair(config, [pick.floats(2, channels[0], *pick.ints(5, 6, dims))], running(module))


def deform_conv(pick):
    vision = pytest.importorskip("torchvision.ops", reason="torchvision is the oracle here.")
    weight_groups, offset_groups, kernel = pick.one(1, 2), pick.one(1, 2, 4), pick.ints(1, 3, 2)
    options = {name: pick.ints(1, 2, 2) for name in ("stride", "dilation")}
    options |= {"padding": pick.ints(0, 2, 2), "bias": pick.flag()}
    config = nn.DeformConv2dConfig(
        (4, 6), kernel, weight_groups=weight_groups, offset_groups=offset_groups, **options
    )
    x, taps = pick.floats(2, 4, 5, 6), offset_groups * kernel[0] * kernel[1]
    size = tnn.Conv2d(4, 1, kernel, **options)(torch.ones(x.shape)).shape[2:]
    # Training starts from offsets of 0, where each tap lies on a kink.
    inputs = [x, pick.one(2, 0) * pick.floats(2, 2 * taps, *size), pick.floats(2, taps, *size)]
    module = vision.DeformConv2d(4, 6, kernel, groups=weight_groups, **options)
    return Pair(config, inputs[: pick.one(2, 3)], running(module))


def pool(pick, dims, sort):
    kernel = pick.ints(2, 3, dims)
    options = per_dim(dims, kernel_size=kernel, padding=pick.ints(0, 1, dims))
    if sort == "Max":
        options |= per_dim(dims, dilation=pick.ints(1, 2, dims))
    else:
        options["count_include_pad"] = pick.flag()
    options["ceil_mode"] = pick.flag()
    stride = pick.one(None, per_dim(dims, stride=pick.ints(1, 2, dims))["stride"])
    ours = {"stride" if dims == 1 else "strides": stride}
    config = getattr(nn, f"{sort}Pool{dims}dConfig")(**options, **ours)
    module = getattr(tnn, f"{sort}Pool{dims}d")(stride=stride, **options)
    return Pair(config, [pick.floats(2, 2, *pick.ints(5, 7, dims))], running(module))


def adaptive_pool(pick, dims):
    options, name = per_dim(dims, output_size=pick.ints(1, 4, dims)), f"AdaptiveAvgPool{dims}d"
    config, module = getattr(nn, f"{name}Config")(**options), getattr(tnn, name)(**options)
    return Pair(config, [pick.floats(2, 2, *pick.ints(3, 6, dims))], running(module))


def interpolate(pick, dims):
    modes = {"nearest": "nearest", "nearest_exact": "nearest-exact"}
    modes |= {"linear": "linear" if dims == 1 else "bilinear"}
    modes |= {"cubic": "bicubic"} if dims == 2 else {}
    mode, aligned = pick.one(*modes), pick.flag()
    size = per_dim(dims, size=pick.ints(2, 7, dims))["size"]
    size, factor = pick.one((size, None), (None, 1.5))
    options = {"output_size": size, "scale_factor": factor, "mode": mode, "align_corners": aligned}
    aligned = None if mode.startswith("nearest") else aligned
    module = tnn.Upsample(size, factor, modes[mode], aligned, factor and True)
    config = getattr(nn, f"Interpolate{dims}dConfig")(**options)
    return Pair(config, [pick.floats(2, 2, *pick.ints(3, 5, dims))], running(module))


def unfold(pick, back):
    options = {
        name: pick.ints(1, 2, 2) for name in ("kernel_size", "stride", "dilation", "padding")
    }
    module, x = tnn.Unfold(**options), pick.floats(2, 2, 4, 5)
    if not back:
        return Pair(nn.Unfold4dConfig(**options), [x], running(module))
    columns = pick.floats(*module(torch.tensor(x)).shape)
    return Pair(nn.Fold4dConfig((4, 5), **options), [columns], running(tnn.Fold((4, 5), **options)))


def pixel_shuffle(pick, name):
    factor = pick.one(2, 3)
    x = pick.floats(2, 2 * factor**2, factor, 2 * factor)
    return Pair(getattr(nn, f"{name}Config")(factor), [x], running(getattr(tnn, name)(factor)))


def pairwise_distance(pick):
    options = {"p": pick.one(1, 2, 3.5), "eps": pick.one(1e-6, 0.1)}
    inputs = [pick.floats(3, 4), pick.floats(*pick.one((3, 4), (4,), (2, 1, 4)))]
    return Pair(
        nn.PairwiseDistanceConfig(**options), inputs, running(tnn.PairwiseDistance(**options))
    )


def norm(pick, name):
    eps, affine, x = pick.one(1e-5, 0.1), pick.flag(), pick.floats(3, 4, *pick.ints(2, 3, 2))
    width, groups, size = x.shape[-1], pick.one(1, 2, 4), pick.one(1, 3, 5)
    config, module = {
        "layer": (
            nn.LayerNormConfig(width, epsilon=eps, bias=affine),
            tnn.LayerNorm(width, eps, bias=affine),
        ),
        "rms": (nn.RmsNormConfig(width, epsilon=eps), tnn.RMSNorm(width, eps)),
        "group": (
            nn.GroupNormConfig(groups, 4, epsilon=eps, affine=affine),
            tnn.GroupNorm(groups, 4, eps, affine),
        ),
        "instance": (
            nn.InstanceNormConfig(4, epsilon=eps, affine=affine),
            tnn.InstanceNorm2d(4, eps, affine=affine),
        ),
        "response": (  # With an even size, PyTorch has the odd channel on the other side.
            nn.LocalResponseNormConfig(size, alpha=eps, beta=0.6, k=2),
            tnn.LocalResponseNorm(size, eps, 0.6, 2),
        ),
    }[name]
    return Pair(config, [x], running(module, as_norm))


def batch_norm(pick):
    training, eps = pick.flag(), pick.one(1e-5, 0.1)

    def theirs(weights, x):
        mean, variance = (weights[id].detach() for id in ("running_mean", "running_var"))
        return nnf.batch_norm(
            x, mean, variance, weights["gamma"], weights["beta"], training, 0, eps
        )

    def ours(layer, x):
        return (layer.train() if training else layer).apply(x)[0]

    x = pick.floats(4, 3, *pick.ints(1, 3, pick.one(0, 1, 2, 3)))
    return Pair(nn.BatchNormConfig(3, epsilon=eps), [x], theirs, ours)


def activations(pick):
    a, slopes = pick.one(0.3, 1.5), pick.one(1, 4)
    return {
        "relu": (nn.ReluConfig(), tnn.ReLU()),
        "gelu": (nn.GeluConfig(), tnn.GELU()),
        "gelu_approximate": (nn.GeluApproximateConfig(), tnn.GELU("tanh")),
        "selu": (nn.SeluConfig(), tnn.SELU()),
        "silu": (nn.SiluConfig(), tnn.SiLU()),
        "mish": (nn.MishConfig(), tnn.Mish()),
        "sigmoid": (nn.SigmoidConfig(), tnn.Sigmoid()),
        "tanh": (nn.TanhConfig(), tnn.Tanh()),
        "hard_swish": (nn.HardSwishConfig(), tnn.Hardswish()),
        "softsign": (nn.SoftsignConfig(), tnn.Softsign()),
        "leaky_relu": (nn.LeakyReluConfig(negative_slope=a), tnn.LeakyReLU(a)),
        "elu": (nn.EluConfig(alpha=a), tnn.ELU(a)),
        "celu": (nn.CeluConfig(alpha=a), tnn.CELU(a)),
        "softplus": (nn.SoftplusConfig(beta=a), tnn.Softplus(a)),
        # PyTorch's own has its slope in float32.
        "hard_sigmoid": (nn.HardSigmoidConfig(alpha=1, beta=0), tnn.Hardtanh(0, 1)),
        "thresholded_relu": (nn.ThresholdedReluConfig(alpha=a), tnn.Threshold(a, 0)),
        "hard_shrink": (nn.HardShrinkConfig(lambda_=a), tnn.Hardshrink(a)),
        "soft_shrink": (nn.SoftShrinkConfig(lambda_=a), tnn.Softshrink(a)),
        "shrink": (nn.ShrinkConfig(lambda_=a, bias=a), tnn.Softshrink(a)),
        "tanhshrink": (nn.TanhshrinkConfig(), tnn.Tanhshrink()),
        "threshold": (nn.ThresholdConfig(a, -2), tnn.Threshold(a, -2)),
        "rrelu": (nn.RReluConfig(upper=a), tnn.RReLU(upper=a).eval()),
        "prelu": (nn.PReluConfig(num_parameters=slopes), tnn.PReLU(slopes)),
        "glu": (nn.GluConfig(1), tnn.GLU(1)),
    }


def activation(pick, name):
    config, module = activations(pick)[name]
    return Pair(config, [2 * pick.floats(3, 4, 2)], running(module, as_norm))


GATES = {
    "Rnn": ["gate"],
    "Lstm": ["input_gate", "forget_gate", "cell_gate", "output_gate"],
    "Gru": ["reset_gate", "update_gate", "new_gate"],
}


def recurrent(pick, name, both_ways):
    bias, batch_first, has_state = pick.flag(), pick.flag(), pick.flag()
    batch, steps, d_input, d_hidden = pick.ints(2, 4, 4)
    lengths = pick.one(None, np.array(pick.ints(1, steps, batch)))
    options = {"bias": bias, "batch_first": batch_first}
    module = getattr(tnn, name.upper())(d_input, d_hidden, bidirectional=both_ways, **options)

    def fused(weights):
        ways = {"forward.": "", "reverse.": "_reverse"} if both_ways else {"": ""}
        return {
            f"{kind}_{side[0]}h_l0{suffix}": torch.cat(
                [weights[f"{way}{gate}.{side}_transform.{kind}"].t() for gate in GATES[name]]
            )
            for way, suffix in ways.items()
            for kind in ("weight", "bias")[: 1 + bias]
            for side in ("input", "hidden")
        }

    def theirs(weights, x, *state):
        if lengths is not None:
            x = tnn.utils.rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
        state = [part if both_ways else part[None] for part in state[::-1]]
        y, last = running(module, fused)(weights, x, *([tuple(state)] if state[1:] else state))
        if lengths is not None:
            y, _ = tnn.utils.rnn.pad_packed_sequence(y, batch_first, total_length=steps)
        last = last[::-1] if name == "Lstm" else [last]
        return y, [part if both_ways else part[0] for part in last]

    def ours(layer, x, *state):
        return layer(x, *([state] if state[1:] else state), lengths=lengths)

    x = pick.floats(*((batch, steps) if batch_first else (steps, batch)), d_input)
    parts = has_state * (1 + (name == "Lstm"))
    state = [pick.floats(*[2] * both_ways, batch, d_hidden) for _ in range(parts)]
    config = getattr(nn, f"{'Bi' * both_ways}{name}Config")(d_input, d_hidden, **options)
    return Pair(config, [x, *state], theirs, ours)


def as_attention(weights):
    return {
        f"in_proj_{kind}": torch.cat(
            [weights[f"{x}.{kind}"].t() for x in ("query", "key", "value")]
        )
        for kind in ("weight", "bias")
    } | prefixed("out_proj.", as_linear(under("output.", weights)))


def masks(pick, queries, keys):
    """Return padding and attention masks that leave the first key visible, for both libraries."""
    hidden = (pick.floats(queries, keys) > 0) & (np.arange(keys) > 0)
    drawn = pick.one(None, pick.padding_mask(2, keys)), pick.one(None, hidden)
    return drawn, [None if mask is None else torch.tensor(mask) for mask in drawn]


def multi_head_attention(pick):
    heads, (queries, keys) = pick.one(1, 2, 4), pick.ints(2, 4, 2)
    (padded, hidden), (their_padded, their_hidden) = masks(pick, queries, keys)
    module = tnn.MultiheadAttention(4, heads, batch_first=True)
    options = {"key_padding_mask": their_padded, "attn_mask": their_hidden}

    def ours(layer, query, key, value):
        options = {"mask_pad": padded, "mask_attn": hidden}
        return layer(query, key, value, **options), layer.attention_weights(query, key, **options)

    inputs = [pick.floats(2, steps, 4) for steps in (queries, keys, keys)]
    theirs = running(module, as_attention, average_attn_weights=False, **options)
    return Pair(nn.MultiHeadAttentionConfig(4, heads), inputs, theirs, ours)


def cross_attention(pick):
    shared, d_head = pick.ints(1, 3, 2)
    padded = pick.padding_mask(2, 4)

    def theirs(weights, x, context):
        def project(name, x):
            return nnf.linear(x, **as_linear(under(f"{name}.", weights)))

        heads = [
            project(name, y).unflatten(2, (-1, d_head)).transpose(1, 2)
            for name, y in (("query", x), ("key", context), ("value", context))
        ]
        seen = torch.tensor(~padded)[:, None, None]
        y = nnf.scaled_dot_product_attention(*heads, seen, enable_gqa=True)
        return project("output", y.transpose(1, 2).flatten(2))

    config = nn.CrossAttentionConfig(3, 5, 2 * shared, shared, d_head)
    inputs = [pick.floats(2, 3, 3), pick.floats(2, 4, 5)]
    return Pair(config, inputs, theirs, lambda layer, *x: layer(*x, mask_pad=padded))


def transformer(pick, name):
    heads, layers, norm_first = pick.one(1, 2), pick.one(1, 2), pick.flag()
    options = {"activation": pick.one("relu", "gelu"), "norm_first": norm_first}
    options["layer_norm_eps"] = pick.one(1e-5, 0.1)
    layer = getattr(tnn, f"Transformer{name}Layer")(4, heads, 6, 0, batch_first=True, **options)
    parts = {"self_attn": "mha"}
    (padded, hidden), (their_padded, their_hidden) = masks(pick, 3, 3)
    if is_causal := hidden is None and pick.flag():
        their_hidden = torch.ones(3, 3, dtype=bool).triu(1)
    if name == "Encoder":
        module, inputs = tnn.TransformerEncoder(layer, layers, None, False), [pick.floats(2, 3, 4)]
        ours = {"mask_pad": padded, "mask_attn": hidden}
        theirs = {"src_key_padding_mask": their_padded, "mask": their_hidden}
    else:
        module = tnn.TransformerDecoder(layer, layers)
        inputs = [pick.floats(2, 3, 4), pick.floats(2, 5, 4)]
        parts = {"self_attn": "self_attn", "multihead_attn": "cross_attn"}
        memory, their_memory = masks(pick, 3, 5)
        ours = {"target_mask_pad": padded, "target_mask_attn": hidden}
        ours |= {"memory_mask_pad": memory[0], "memory_mask_attn": memory[1]}
        theirs = {"tgt_key_padding_mask": their_padded, "tgt_mask": their_hidden}
        theirs |= {"memory_key_padding_mask": their_memory[0], "memory_mask": their_memory[1]}

    norms = {(1, False): [1, 2], (1, True): [2, 1], (2, False): [1, 2, 3], (2, True): [3, 1, 2]}
    sources = {
        "linear1": (as_linear, "pwff.linear_inner"),
        "linear2": (as_linear, "pwff.linear_outer"),
        **{their: (as_attention, our) for their, our in parts.items()},
        **{
            f"norm{at + 1}": (as_norm, f"norm_{n}")
            for at, n in enumerate(norms[len(parts), norm_first])
        },
    }

    def rename(weights):
        renamed = {}
        for at in range(layers):
            for their, (convert, our) in sources.items():
                part = convert(under(f"layers.{at}.{our}.", weights))
                renamed |= prefixed(f"layers.{at}.{their}.", part)
        return renamed

    return Pair(
        getattr(nn, f"Transformer{name}Config")(4, 6, heads, layers, **options),
        inputs,
        running(module, rename, **theirs),
        lambda layer, *inputs: layer(*inputs, is_causal=is_causal, **ours),
    )


def reducing(pick, config, inputs, function, *constants, **options):
    """`constants` follow the inputs, and are not differentiated."""
    reduction = options.pop("reduction", None) or pick.one("mean", "sum", "none")

    def theirs(_, *inputs):
        tensors = map(torch.tensor, constants)
        return function(*inputs, *tensors, reduction=reduction.replace("_", ""), **options)

    return Pair(config, inputs, theirs, lambda loss, *x: loss(*x, *constants, reduction=reduction))


def distance(pick, name):
    width, shape = pick.one(0.5, 2.0), pick.ints(1, 4, pick.one(1, 2, 3))
    config, function = {
        "mse": (nn.MseLossConfig(), nnf.mse_loss),
        "l1": (nn.LpLossConfig(1), nnf.l1_loss),
        "l2": (nn.LpLossConfig(2), nnf.mse_loss),
        "huber": (nn.HuberLossConfig(width), functools.partial(nnf.huber_loss, delta=width)),
        "smooth": (
            nn.SmoothL1LossConfig(beta=width),
            functools.partial(nnf.smooth_l1_loss, beta=width),
        ),
    }[name]
    return reducing(pick, config, [pick.floats(*shape), pick.floats(*shape)], function)


def cross_entropy(pick, logits):
    weights, smoothing = pick.one(None, (1.0, 0.5, 2.0)), pick.one(0.0, 0.25)
    config = nn.CrossEntropyLossConfig(
        pad_tokens=[-1], weights=weights, smoothing=smoothing, logits=logits
    )

    def ours(loss, x, *args, **options):
        return loss(x if logits else jax.nn.softmax(x), *args, **options)

    options = {"ignore_index": -1, "label_smoothing": smoothing}
    options["weight"] = weights and torch.tensor(weights).double()
    targets = np.array([1, *pick.ints(-1, 2, 5)])
    pair = reducing(pick, config, [pick.floats(6, 3)], nnf.cross_entropy, targets, **options)
    return pair._replace(ours=lambda loss, x: pair.ours(functools.partial(ours, loss), x))


def binary_cross_entropy(pick):
    logits, weights = pick.flag(), pick.one(None, (0.5, 2.0, 1.0))
    output = pick.floats(4, 3) if logits else pick.rng.uniform(0.05, 0.95, (4, 3))
    function = nnf.binary_cross_entropy_with_logits if logits else nnf.binary_cross_entropy
    config = nn.BinaryCrossEntropyLossConfig(weights=weights, logits=logits)
    inputs = [output, pick.rng.uniform(0, 1, (4, 3))]
    return reducing(pick, config, inputs, function, weight=weights and torch.tensor(weights))


def kl_div(pick):
    log_target, targets = pick.flag(), pick.rng.dirichlet(np.ones(4), 3)
    inputs = [pick.floats(3, 4), np.log(targets) if log_target else targets]
    options = {"log_target": log_target, "reduction": pick.one(None, "batch_mean")}
    return reducing(pick, nn.KLDivLossConfig(log_target=log_target), inputs, nnf.kl_div, **options)


def poisson(pick):
    options = {"log_input": pick.flag(), "full": pick.flag(), "eps": pick.one(1e-8, 0.1)}
    counts, config = pick.rng.poisson(2, (3, 4)).astype(float), nn.PoissonNllLossConfig(**options)
    return reducing(pick, config, [abs(pick.floats(3, 4))], nnf.poisson_nll_loss, counts, **options)


def cosine_embedding(pick):
    margin, targets = pick.one(-0.5, 0, 0.5), pick.rng.choice([-1, 1], 6)
    config, inputs = nn.CosineEmbeddingLossConfig(margin=margin), list(pick.floats(2, 6, 3))
    return reducing(pick, config, inputs, nnf.cosine_embedding_loss, targets, margin=margin)


def margin(pick, name):
    width, shape, p = pick.one(0.0, 0.5, 2.0), pick.ints(2, 4, 2), pick.one(1, 2)
    signs, classes = pick.rng.choice([-1.0, 1.0], shape), pick.rng.integers(0, shape[1], shape[0])
    config, count, constants = {
        "hinge_embedding": (nn.HingeEmbeddingLossConfig(margin=width), 1, [signs]),
        "soft_margin": (nn.SoftMarginLossConfig(), 1, [signs]),
        "margin_ranking": (nn.MarginRankingLossConfig(margin=width), 2, [signs]),
        "multi_margin": (nn.MultiMarginLossConfig(margin=width, p=p), 1, [classes]),
        "triplet_margin": (nn.TripletMarginLossConfig(margin=width + 0.1, p=1.5 * p), 3, []),
    }[name]
    options = dict(config) | ({"eps": 0.0} if name == "triplet_margin" else {})
    inputs, function = list(pick.floats(count, *shape)), getattr(nnf, f"{name}_loss")
    return reducing(pick, config, inputs, function, *constants, **options)


def gaussian_nll(pick):
    options = {"eps": pick.one(1e-6, 0.5), "full": pick.flag()}
    inputs = [*pick.floats(2, 3, 4), abs(pick.floats(3, pick.one(4, 1)))]
    config = nn.GaussianNLLLossConfig(**options)
    return reducing(pick, config, inputs, nnf.gaussian_nll_loss, **options)


def rnnt(pick):
    blank, logits = pick.one(0, 3), pick.flag()
    targets = pick.rng.integers(1, 3, (4, 3))
    lengths = np.array(pick.ints(1, 4, 4)), np.array(pick.ints(0, 3, 4))

    def function(*args, reduction):
        losses = op_twins.rnnt(*args, blank=blank, fused_log_softmax=logits)
        return losses if reduction == "none" else getattr(losses, reduction)()

    config = nn.RNNTLossConfig(blank=blank, logits=logits)
    return reducing(pick, config, [pick.floats(4, 4, 4, 4)], function, targets, *lengths)


def ctc(pick):
    blank = pick.one(0, 3)
    targets = pick.rng.choice([each for each in range(4) if each != blank], (5, 3))
    lengths = np.array(pick.ints(1, 6, 5)), np.array(pick.ints(0, 3, 5))

    def function(x, *args, **options):
        return nnf.ctc_loss(x.log_softmax(2), *args, blank=blank, zero_infinity=True, **options)

    config = nn.CTCLossConfig(blank=blank, zero_infinity=True)
    return reducing(pick, config, [pick.floats(6, 5, 4)], function, targets, *lengths)


def variants(function, *choices):
    return {
        "-".join([function.__name__, *map(str, args)]): lambda pick, args=args: function(
            pick, *args
        )
        for args in itertools.product(*choices)
    }


SIMPLE = {
    **variants(activation, activations(Pick(0))),
    **variants(pixel_shuffle, ["PixelShuffle", "PixelUnshuffle"]),
    **variants(distance, ["mse", "l1", "l2", "huber", "smooth"]),
}
WITH_MANY_OPTIONS = {
    **variants(linear),
    **variants(embedding),
    **variants(conv, [1, 2, 3], [False, True]),
    **variants(deform_conv),
    **variants(pool, [1, 2, 3], ["Max", "Avg"]),
    **variants(adaptive_pool, [1, 2, 3]),
    **variants(interpolate, [1, 2]),
    **variants(unfold, [False, True]),
    **variants(pairwise_distance),
    **variants(norm, ["layer", "rms", "group", "instance", "response"]),
    **variants(batch_norm),
    **variants(recurrent, GATES, [False, True]),
    **variants(multi_head_attention),
    **variants(cross_attention),
    **variants(transformer, ["Encoder", "Decoder"]),
    **variants(cross_entropy, [True, False]),
    **variants(binary_cross_entropy),
    **variants(kl_div),
    **variants(poisson),
    **variants(cosine_embedding),
    **variants(margin, ["hinge_embedding", "soft_margin", "margin_ranking"]),
    **variants(margin, ["multi_margin", "triplet_margin"]),
    **variants(gaussian_nll),
    **variants(ctc),
    **variants(rnnt),
}
