"""The same models in Equinox, whose layers take one row and are mapped over the batch."""

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks.contenders.jitted import OPTIMIZER, Jitted, cross_entropy

KEY = jax.random.key(0)
Lambda, Sequential = eqx.nn.Lambda, eqx.nn.Sequential


def holding(layer, **arrays):
    arrays = {name: array for name, array in arrays.items() if array is not None}
    copies = [
        jnp.array(array).reshape(getattr(layer, name).shape) for name, array in arrays.items()
    ]
    return eqx.tree_at(lambda layer: [getattr(layer, name) for name in arrays], layer, copies)


def linear(source):
    layer = eqx.nn.Linear(*source.matrix.shape, source.bias is not None, key=KEY)
    return holding(layer, weight=source.matrix.T, bias=source.bias and source.bias.value)


def conv_norm(block):
    conv, (outputs, inputs, *size) = block.conv, block.conv.weight.value.shape
    padding = 0 if conv.padding == "valid" else conv.padding
    options = {"groups": conv.groups, "use_bias": conv.bias is not None, "key": KEY}
    layer = eqx.nn.Conv2d(inputs * conv.groups, outputs, size, conv.stride, padding, **options)
    layer = holding(layer, weight=conv.weight.value, bias=conv.bias and conv.bias.value)
    return Sequential([layer, eqx.nn.BatchNorm(outputs, "batch", momentum=0.9, mode="batch")])


def chain(blocks, activation):
    return [part for block in blocks if block for part in (conv_norm(block), Lambda(activation))]


class Residual(eqx.nn.StatefulLayer):
    body: Sequential
    shortcut: Sequential | None = None

    def __call__(self, x, state, *, key=None):
        y, state = self.body(x, state, key=key)
        if self.shortcut is not None:
            x, state = self.shortcut(x, state)
        return x + y, state


def gelu(x):
    return jax.nn.gelu(x, approximate=False)


AVERAGE = Lambda(lambda x: x.mean((1, 2)))


def mnist_network(source):
    head = [
        eqx.nn.Dropout(source.dropout.prob),
        linear(source.fc1),
        Lambda(gelu),
        linear(source.fc2),
    ]
    return Sequential([*chain(source.blocks, gelu), Lambda(jnp.ravel), *head])


def resnet(source):
    layers = chain([source.stem], jax.nn.relu)
    for block in (block for stage in source.stages for block in stage):
        body = Sequential(chain(block.layers, jax.nn.relu)[:-1])
        layers += [
            Residual(body, block.shortcut and conv_norm(block.shortcut)),
            Lambda(jax.nn.relu),
        ]
    return Sequential([*layers, AVERAGE, linear(source.head)])


def mobilenet(source):
    layers = chain([source.stem], jax.nn.relu6)
    for block in source.blocks:
        body = Sequential(chain([block.expand, block.depthwise, block.project], jax.nn.relu6)[:-1])
        layers.append(Residual(body) if block.is_residual else body)
    return Sequential([*layers, *chain([source.top], jax.nn.relu6), AVERAGE, linear(source.head)])


class GptLayer(eqx.Module):
    norm: eqx.nn.LayerNorm
    inputs: list[eqx.nn.Linear]
    output: eqx.nn.Linear
    feed_forward: Sequential
    heads: int = eqx.field(static=True)

    def __init__(self, source):
        mha, pwff, width = source.mha, source.pwff, source.mha.query.d_input
        self.norm, self.heads, self.output = (
            eqx.nn.LayerNorm(width),
            mha.n_heads,
            linear(mha.output),
        )
        self.inputs = [linear(each) for each in (mha.query, mha.key, mha.value)]
        inner, outer = linear(pwff.linear_inner), linear(pwff.linear_outer)
        self.feed_forward = Sequential([eqx.nn.LayerNorm(width), inner, Lambda(jax.nn.gelu), outer])

    def __call__(self, x):
        normed = jax.vmap(self.norm)(x)
        heads = [jax.vmap(layer)(normed).reshape(len(x), self.heads, -1) for layer in self.inputs]
        x += jax.vmap(self.output)(
            jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        )
        return x + jax.vmap(self.feed_forward)(x)


class Gpt(eqx.Module):
    token: jax.Array
    position: jax.Array
    layers: list[GptLayer]
    norm: eqx.nn.LayerNorm

    def __init__(self, source):
        self.token, self.position = map(jnp.array, source.embedding.params().values())
        self.layers = [GptLayer(layer) for layer in source.encoder.layers]
        self.norm = eqx.nn.LayerNorm(self.token.shape[1])

    def __call__(self, tokens, *, key=None):
        x = self.token[tokens] + self.position
        for layer in self.layers:
            x = layer(x)
        return jax.vmap(self.norm)(x) @ self.token.T


class Lstm(eqx.Module):
    cell: eqx.nn.LSTMCell

    def __init__(self, source):
        gates = [source.input_gate, source.forget_gate, source.cell_gate, source.output_gate]
        pairs = [(gate.input_transform, gate.hidden_transform) for gate in gates]
        self.cell = holding(
            eqx.nn.LSTMCell(*pairs[0][0].matrix.shape, key=KEY),
            weight_ih=jnp.hstack([x.matrix for x, _ in pairs]).T,
            weight_hh=jnp.hstack([h.matrix for _, h in pairs]).T,
            bias=jnp.hstack([x.bias.value + h.bias.value for x, h in pairs]),
        )

    def __call__(self, sequence, *, key=None):
        def step(state, x):
            state = self.cell(x, state)
            return state, state[0]

        zeros = jnp.zeros(self.cell.hidden_size)
        return jax.lax.scan(step, (zeros, zeros), sequence)[1]


COPIES = {
    "MnistNetwork": mnist_network,
    "ResNet": resnet,
    "MobileNet": mobilenet,
    "Gpt": lambda source: Sequential([Gpt(source)]),
    "LstmNet": lambda source: Sequential(
        [*map(Lstm, source.layers), Lambda(lambda x: x[-1]), linear(source.head)]
    ),
}


def start(source, batch, precision) -> Jitted:
    assert precision == "float32"
    model, statistics = eqx.nn.make_with_state(COPIES[type(source).__name__])(source)
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def step(state, inputs, targets):
        params, statistics, optimizer_state, key = state
        keys = jax.random.split(key, len(inputs) + 1)

        def objective(params):
            def one_row(x, key):
                return eqx.combine(params, static)(x, statistics, key=key)

            logits, new = jax.vmap(one_row, out_axes=(0, None), axis_name="batch")(inputs, keys[1:])
            return cross_entropy(logits, targets), new

        (loss, updated), grads = jax.value_and_grad(objective, has_aux=True)(params)
        updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state, params)
        return (eqx.apply_updates(params, updates), updated, optimizer_state, keys[0]), loss

    return Jitted(step, (params, statistics, OPTIMIZER.init(params), jax.random.key(1)), batch)
