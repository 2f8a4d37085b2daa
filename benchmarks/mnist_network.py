"""Burn's MNIST network and its training step, once in burnjax and once in Flax NNX.

Three unpadded 3x3 convolutions (8, 16 and 24 channels), each with BatchNorm and GELU, then
dropout and two dense layers without bias.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import burnjax as bj
from burnjax import nn, ops

CHANNELS = [(1, 8), (8, 16), (16, 24)]
FEATURES, HIDDEN, CLASSES = 24 * 22 * 22, 32, 10
OPTIMIZER = optax.adamw(1e-3)


class Contender(NamedTuple):
    """`step(state, *batch)` returns the new state and the loss."""

    step: Callable[..., tuple[Any, jax.Array]]
    state: Any
    batch: tuple[jax.Array, ...]


class Block(bj.Module):
    conv: nn.Conv2d
    norm: nn.BatchNorm

    def forward(self, x: jax.Array) -> jax.Array:
        return ops.gelu(self.norm(self.conv(x)))


class Network(bj.Module):
    blocks: list[Block]
    dropout: nn.Dropout
    fc1: nn.Linear
    fc2: nn.Linear

    def forward(self, x: jax.Array) -> jax.Array:
        for block in self.blocks:
            x = block(x)
        return self.fc2(ops.gelu(self.fc1(self.dropout(ops.flatten(x, 1)))))


def build_network(dropout: float) -> Network:
    keys = iter(jax.random.split(jax.random.key(0), 5))
    return Network(
        [
            Block(
                nn.Conv2dConfig(pair, (3, 3)).init(next(keys)), nn.BatchNormConfig(pair[1]).init()
            )
            for pair in CHANNELS
        ],
        nn.DropoutConfig(dropout).init(),
        nn.LinearConfig(FEATURES, HIDDEN, bias=False).init(next(keys)),
        nn.LinearConfig(HIDDEN, CLASSES, bias=False).init(next(keys)),
    )


def in_burnjax(network: Network, images: jax.Array, labels: jax.Array) -> Contender:
    def step(state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
        model, optimizer_state, key = state
        key, dropout_key = jax.random.split(key)

        def objective(params: dict[str, jax.Array]) -> tuple[jax.Array, Network]:
            logits, updated = model.with_params(params).apply(images, key=dropout_key)
            return ops.cross_entropy(logits, labels), updated

        params = model.params()
        (loss, model), grads = jax.value_and_grad(objective, has_aux=True)(params)
        updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state, params)
        return (model.with_params(optax.apply_updates(params, updates)), optimizer_state, key), loss

    state = (network.fork(), OPTIMIZER.init(network.params()), jax.random.key(1))
    return Contender(step, state, (images, labels))


class FlaxNetwork(nnx.Module):
    """Channels come last throughout, which is Flax's own layout and its fastest."""

    def __init__(self, source: Network) -> None:
        rngs = nnx.Rngs(0)
        self.convs = nnx.List(
            nnx.Conv(*pair, (3, 3), padding="VALID", rngs=rngs) for pair in CHANNELS
        )
        self.norms = nnx.List(nnx.BatchNorm(pair[1], momentum=0.9, rngs=rngs) for pair in CHANNELS)
        self.dropout = nnx.Dropout(source.dropout.prob, rngs=rngs)
        self.fc1 = nnx.Linear(FEATURES, HIDDEN, use_bias=False, rngs=rngs)
        self.fc2 = nnx.Linear(HIDDEN, CLASSES, use_bias=False, rngs=rngs)

        weights = source.into_record()
        for index, conv in enumerate(self.convs):
            conv.kernel[...] = jnp.array(
                weights[f"blocks.{index}.conv.weight"].transpose(2, 3, 1, 0)
            )
            conv.bias[...] = jnp.array(weights[f"blocks.{index}.conv.bias"])
        by_pixel = weights["fc1.weight"].reshape(24, 22 * 22, HIDDEN).swapaxes(0, 1)
        self.fc1.kernel[...] = jnp.array(by_pixel.reshape(FEATURES, HIDDEN))
        self.fc2.kernel[...] = jnp.array(weights["fc2.weight"])

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.gelu(norm(conv(x)), approximate=False)
        x = self.dropout(x.reshape(len(x), FEATURES))
        return self.fc2(nnx.gelu(self.fc1(x), approximate=False))


def in_flax(network: Network, images: jax.Array, labels: jax.Array) -> Contender:
    model = FlaxNetwork(network)
    # Split once and use jax.jit, which spares each step nnx.jit's walk over the graph.
    graph, state = nnx.split((model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)))

    def step(state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
        def objective(model: FlaxNetwork) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

        model, optimizer = nnx.merge(graph, state)
        loss, grads = nnx.value_and_grad(objective)(model)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), loss

    return Contender(step, state, (images.transpose(0, 2, 3, 1), labels))
