"""The same models in Flax NNX. Channels come last, which is its own layout and its fastest."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contenders.flax_nnx import nnx
from benchmarks.contenders.jitted import OPTIMIZER, Jitted, Program, cross_entropy


def holding(weight):
    """An initializer that returns this weight."""
    return lambda key, shape, dtype: jnp.array(np.reshape(weight, shape))


def weights(kernel, layer):
    bias = {} if layer.bias is None else {"bias_init": holding(layer.bias.value)}
    return {"kernel_init": holding(kernel), "use_bias": bool(bias), "rngs": nnx.Rngs(0), **bias}


def linear(layer, matrix=None):
    matrix = layer.matrix if matrix is None else matrix
    return nnx.Linear(*matrix.shape, **weights(matrix, layer))


def conv_norm(block):
    conv, kernel = block.conv, np.transpose(block.conv.weight.value, (2, 3, 1, 0))
    *size, inputs, outputs = kernel.shape
    options = {"padding": "VALID" if conv.padding == "valid" else conv.padding}
    options |= {"feature_group_count": conv.groups, **weights(kernel, conv)}
    return nnx.Sequential(
        nnx.Conv(inputs * conv.groups, outputs, size, conv.stride, **options),
        nnx.BatchNorm(outputs, momentum=0.9, rngs=nnx.Rngs(0)),
    )


def chain(blocks, activation):
    return [part for block in blocks if block for part in (conv_norm(block), activation)]


class Residual(nnx.Module):
    def __init__(self, body, shortcut=None):
        self.body, self.shortcut = body, shortcut

    def __call__(self, x):
        return self.body(x) + (x if self.shortcut is None else self.shortcut(x))


def gelu(x):
    return nnx.gelu(x, approximate=False)


def average(x):
    return x.mean((1, 2))


def mnist_network(source):
    by_pixel = source.fc1.matrix.reshape(24, 22 * 22, -1).swapaxes(0, 1).reshape(24 * 22 * 22, -1)
    return nnx.Sequential(
        *chain(source.blocks, gelu),
        lambda x: x.reshape(len(x), -1),
        dropout(source),
        linear(source.fc1, by_pixel),
        gelu,
        linear(source.fc2),
    )


def resnet(source):
    layers = chain([source.stem], nnx.relu)
    if source.pool:
        layers.append(lambda x: nnx.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2))
    for block in (block for stage in source.stages for block in stage):
        body = nnx.Sequential(*chain(block.layers, nnx.relu)[:-1])
        layers += [Residual(body, block.shortcut and conv_norm(block.shortcut)), nnx.relu]
    return nnx.Sequential(*layers, average, linear(source.head))


def mobilenet(source):
    layers = chain([source.stem], nnx.relu6)
    for block in source.blocks:
        body = nnx.Sequential(
            *chain([block.expand, block.depthwise, block.project], nnx.relu6)[:-1]
        )
        layers.append(Residual(body) if block.is_residual else body)
    return nnx.Sequential(*layers, *chain([source.top], nnx.relu6), average, linear(source.head))


def layer_norm(source):
    return nnx.LayerNorm(len(source.gamma.value), epsilon=source.epsilon, rngs=nnx.Rngs(0))


class Attention(nnx.Module):
    def __init__(self, source, is_causal=False):
        self.inputs = nnx.List(map(linear, (source.query, source.key, source.value)))
        self.output, self.heads = linear(source.output), source.n_heads
        self.is_causal, self.dropout = is_causal, source.dropout.prob
        self.rngs = nnx.Rngs(0) if self.dropout else None

    def __call__(self, x, is_visible=None):
        heads = [layer(x).reshape(*x.shape[:2], self.heads, -1) for layer in self.inputs]
        if self.dropout:  # JAX's own attention has none.
            options = {"dropout_rate": self.dropout, "dropout_rng": self.rngs()}
            if self.is_causal:
                is_visible = jnp.tri(x.shape[1], dtype=bool)[None, None]
            y = nnx.dot_product_attention(
                *heads, mask=is_visible, broadcast_dropout=False, **options
            )
        else:
            has_cudnn = jax.default_backend() == "gpu" and heads[0].dtype.itemsize == 2
            options = {
                "is_causal": self.is_causal,
                "implementation": "cudnn" if has_cudnn else None,
            }
            y = jax.nn.dot_product_attention(*heads, mask=is_visible, **options)
        return self.output(y.reshape(x.shape))


def dropout(source):
    return nnx.Dropout(source.dropout.prob, rngs=nnx.Rngs(0))


def pre_norm_encoder(source, activation, is_causal=False):
    layers = []
    for layer in source.encoder.layers:
        inner, outer = linear(layer.pwff.linear_inner), linear(layer.pwff.linear_outer)
        bodies = (
            [layer_norm(layer.norm_2), Attention(layer.mha, is_causal)],
            [layer_norm(layer.norm_1), inner, activation, outer],
        )
        layers += [Residual(nnx.Sequential(*body, dropout(layer))) for body in bodies]
    return nnx.Sequential(*layers, layer_norm(source.norm))


class Gpt(nnx.Module):
    def __init__(self, source):
        self.token, self.position = (
            nnx.Embed(*table.shape, embedding_init=holding(table), rngs=nnx.Rngs(0))
            for table in source.embedding.params().values()
        )
        self.dropout = dropout(source.embedding)
        self.body = pre_norm_encoder(source, nnx.gelu, is_causal=True)

    def __call__(self, tokens):
        x = self.token(tokens) + self.position(jnp.arange(tokens.shape[1])[None])
        return self.token.attend(self.body(self.dropout(x)))


class Vit(nnx.Module):
    def __init__(self, source):
        kernel = np.transpose(source.patches.weight.value, (2, 3, 1, 0))
        *size, inputs, outputs = kernel.shape
        self.patches = nnx.Conv(inputs, outputs, size, size, **weights(kernel, source.patches))
        self.position, self.head = nnx.Param(jnp.array(source.position.value)), linear(source.head)
        self.body = pre_norm_encoder(source, gelu)

    def __call__(self, images):
        x = jax.lax.collapse(self.patches(images), 1, 3) + self.position[None]
        return self.head(self.body(x).mean(1))


class BertLayer(nnx.Module):
    def __init__(self, source):
        self.attention = Attention(source.mha)
        self.dropout = dropout(source)
        self.inner, self.outer = linear(source.pwff.linear_inner), linear(source.pwff.linear_outer)
        self.norms = nnx.List(map(layer_norm, (source.norm_1, source.norm_2)))

    def __call__(self, x, is_visible):
        x = self.norms[0](x + self.dropout(self.attention(x, is_visible)))
        return self.norms[1](x + self.dropout(self.outer(self.dropout(gelu(self.inner(x))))))


class Bert(nnx.Module):
    def __init__(self, source):
        table = source.token.weight.value
        self.token = nnx.Embed(*table.shape, embedding_init=holding(table), rngs=nnx.Rngs(0))
        self.position, self.head = nnx.Param(jnp.array(source.position.value)), linear(source.head)
        self.norm = layer_norm(source.norm)
        self.dropout = dropout(source)
        self.layers = nnx.List(map(BertLayer, source.encoder.layers))

    def __call__(self, tokens):
        x = self.dropout(self.norm(self.token(tokens) + self.position[None]))
        for layer in self.layers:
            x = layer(x, (tokens != 0)[:, None, None])
        return self.head(x[:, 0])


def lstm(source):
    layers = []
    for layer in source.layers:
        gates = [layer.input_gate, layer.forget_gate, layer.cell_gate, layer.output_gate]
        cell = nnx.OptimizedLSTMCell(*gates[0].input_transform.matrix.shape, rngs=nnx.Rngs(0))
        cell.dense_i.kernel[...] = jnp.hstack([gate.input_transform.matrix for gate in gates])
        cell.dense_h.kernel[...] = jnp.hstack([gate.hidden_transform.matrix for gate in gates])
        cell.dense_h.bias[...] = jnp.hstack(
            [gate.input_transform.bias.value + gate.hidden_transform.bias.value for gate in gates]
        )
        layers.append(nnx.RNN(cell, rngs=nnx.Rngs(0)))
    return nnx.Sequential(*layers, lambda x: x[:, -1], linear(source.head))


COPIES = {
    "MnistNetwork": mnist_network,
    "ResNet": resnet,
    "MobileNet": mobilenet,
    "Gpt": Gpt,
    "LstmNet": lstm,
    "Vit": Vit,
    "Bert": Bert,
}


def program(source, batch, precision) -> Program:
    model, (inputs, targets) = COPIES[type(source).__name__](source), batch
    if precision != "float32":
        model.set_attributes(dtype=jnp.dtype(precision))
    # Split once and use jax.jit, which spares each step nnx.jit's walk over the graph.
    graph, state = nnx.split((model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)))

    def step(state, inputs, targets):
        model, optimizer = nnx.merge(graph, state)
        loss, grads = nnx.value_and_grad(lambda model: cross_entropy(model(inputs), targets))(model)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), loss

    inputs = np.moveaxis(inputs, 1, -1) if inputs.ndim == 4 else inputs
    return Program(step, state, (inputs, targets))


def start(source, batch, precision) -> Jitted:
    return Jitted(*program(source, batch, precision))
