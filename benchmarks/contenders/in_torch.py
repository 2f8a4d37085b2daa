"""The same models in PyTorch, with its fused AdamW and fused attention."""

import time

import numpy as np
import torch
from torch import nn

from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY


def holding(layer, **arrays):
    state = {name: torch.tensor(np.asarray(x)) for name, x in arrays.items() if x is not None}
    layer.load_state_dict(state)
    return layer


def linear(*sources):
    """One layer that computes the outputs of all the sources."""
    matrix = np.hstack([source.matrix for source in sources])
    bias = sources[0].bias and np.hstack([source.bias.value for source in sources])
    return holding(nn.Linear(*matrix.shape, bias is not None), weight=matrix.T, bias=bias)


def conv_norm(block):
    conv, (outputs, inputs, *size) = block.conv, block.conv.weight.value.shape
    options = {"groups": conv.groups, "bias": conv.bias is not None}
    layer = nn.Conv2d(inputs * conv.groups, outputs, size, conv.stride, conv.padding, **options)
    layer = holding(layer, weight=conv.weight.value, bias=conv.bias and conv.bias.value)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def chain(blocks, activation):
    return [part for block in blocks if block for part in (conv_norm(block), activation)]


class Residual(nn.Module):
    def __init__(self, body, shortcut=None):
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def mnist_network(source):
    head = [nn.Dropout(source.dropout.prob), linear(source.fc1), nn.GELU(), linear(source.fc2)]
    return nn.Sequential(*chain(source.blocks, nn.GELU()), nn.Flatten(), *head)


def resnet(source):
    relu = nn.ReLU(inplace=True)
    layers = chain([source.stem], relu) + ([nn.MaxPool2d(3, 2, 1)] if source.pool else [])
    for block in (block for stage in source.stages for block in stage):
        body = nn.Sequential(*chain(block.layers, relu)[:-1])
        layers += [Residual(body, block.shortcut and conv_norm(block.shortcut)), relu]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear(source.head))


def mobilenet(source):
    relu6 = nn.ReLU6(inplace=True)
    layers = chain([source.stem], relu6)
    for block in source.blocks:
        body = nn.Sequential(*chain([block.expand, block.depthwise, block.project], relu6)[:-1])
        layers.append(Residual(body) if block.is_residual else body)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear(source.head)]
    return nn.Sequential(*layers, *chain([source.top], relu6), *head)


class Attention(nn.Module):
    def __init__(self, source, is_causal=False):
        super().__init__()
        self.inputs = linear(source.query, source.key, source.value)
        self.output, self.heads = linear(source.output), source.n_heads
        self.is_causal, self.dropout = is_causal, source.dropout.prob

    def forward(self, x, is_visible=None):
        heads = self.inputs(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        context = nn.functional.scaled_dot_product_attention(
            *heads, is_visible, self.dropout, self.is_causal
        )
        return self.output(context.transpose(1, 2).flatten(2))


def pre_norm_encoder(source, activation, is_causal=False):
    layers, width = [], source.layers[0].mha.query.d_input
    for layer in source.layers:
        inner, outer = linear(layer.pwff.linear_inner), linear(layer.pwff.linear_outer)
        layers += [
            Residual(nn.Sequential(nn.LayerNorm(width), *body, nn.Dropout(layer.dropout.prob)))
            for body in ([Attention(layer.mha, is_causal)], [inner, activation, outer])
        ]
    return nn.Sequential(*layers, nn.LayerNorm(width))


class Gpt(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.token, self.position = (
            holding(nn.Embedding(*table.shape), weight=table)
            for table in source.embedding.params().values()
        )
        self.dropout = nn.Dropout(source.embedding.dropout.prob)
        self.body = pre_norm_encoder(source.encoder, nn.GELU("tanh"), is_causal=True)

    def forward(self, tokens):
        x = self.dropout(self.token(tokens) + self.position.weight)
        return self.body(x) @ self.token.weight.T


class Vit(nn.Module):
    def __init__(self, source):
        super().__init__()
        weight, bias = source.patches.weight.value, source.patches.bias.value
        patches = nn.Conv2d(3, len(weight), weight.shape[2:], weight.shape[2:])
        self.patches, self.head = holding(patches, weight=weight, bias=bias), linear(source.head)
        self.position = nn.Parameter(torch.tensor(np.asarray(source.position.value)))
        self.body = pre_norm_encoder(source.encoder, nn.GELU())

    def forward(self, images):
        return self.head(self.body(self.patches(images).flatten(2).mT + self.position).mean(1))


class BertLayer(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.attention, self.dropout = Attention(source.mha), nn.Dropout(source.dropout.prob)
        inner, outer = linear(source.pwff.linear_inner), linear(source.pwff.linear_outer)
        self.feed_forward = nn.Sequential(inner, nn.GELU(), self.dropout, outer)
        self.norms = nn.ModuleList(nn.LayerNorm(inner.in_features) for _ in range(2))

    def forward(self, x, is_visible):
        x = self.norms[0](x + self.dropout(self.attention(x, is_visible)))
        return self.norms[1](x + self.dropout(self.feed_forward(x)))


class Bert(nn.Module):
    def __init__(self, source):
        super().__init__()
        table = source.token.weight.value
        self.token, self.head = (
            holding(nn.Embedding(*table.shape), weight=table),
            linear(source.head),
        )
        self.position = nn.Parameter(torch.tensor(np.asarray(source.position.value)))
        self.norm, self.dropout = nn.LayerNorm(table.shape[1]), nn.Dropout(source.dropout.prob)
        self.layers = nn.ModuleList(map(BertLayer, source.encoder.layers))

    def forward(self, tokens):
        x = self.dropout(self.norm(self.token(tokens) + self.position))
        for layer in self.layers:
            x = layer(x, (tokens != 0)[:, None, None])
        return self.head(x[:, 0])


class Lstm(nn.Module):
    def __init__(self, source):
        super().__init__()
        arrays = {}
        for number, layer in enumerate(source.layers):
            gates = [layer.input_gate, layer.forget_gate, layer.cell_gate, layer.output_gate]
            for side, name in (("input_transform", "ih"), ("hidden_transform", "hh")):
                fused = linear(*(getattr(gate, side) for gate in gates)).state_dict()
                arrays |= {f"{kind}_{name}_l{number}": array for kind, array in fused.items()}
        sizes = source.layers[0].input_gate.input_transform.matrix.shape
        self.lstm = holding(nn.LSTM(*sizes, len(source.layers), batch_first=True), **arrays)
        self.head = linear(source.head)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


COPIES = {
    "MnistNetwork": mnist_network,
    "ResNet": resnet,
    "MobileNet": mobilenet,
    "Gpt": Gpt,
    "LstmNet": Lstm,
    "Vit": Vit,
    "Bert": Bert,
}


def choose_device(gpu):
    if gpu:
        torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default.
        torch.backends.cudnn.benchmark = True
    return "cuda" if gpu else "cpu"


class Runner:
    """Steps of AdamW on `loss()`, for the model's parameters that are not frozen."""

    compile_seconds = temporary_bytes = None

    def __init__(self, model, loss, precision, compiled, gpu):
        trained = [x for x in model.parameters() if x.requires_grad]
        self._optimizer = torch.optim.AdamW(
            trained, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )

        def mixed():
            with torch.autocast(trained[0].device.type, torch.bfloat16, precision == "bfloat16"):
                return loss()

        self._gpu, self._loss, start = gpu, mixed, time.perf_counter()
        if compiled:
            self._loss = torch.compile(mixed)
        if compiled or gpu:  # On a GPU, even an eager step first compiles or tunes its kernels.
            self._loss().backward()
            self.wait()
            self.compile_seconds = time.perf_counter() - start
        if gpu:  # Others share the card.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def step(self):
        self._optimizer.zero_grad()
        loss = self._loss()
        loss.backward()
        self._optimizer.step()
        return loss.detach()

    def wait(self):
        if self._gpu:
            torch.cuda.synchronize()

    def peak_device_bytes(self):
        return torch.cuda.max_memory_allocated() if self._gpu else None


def start(source, batch, precision, channels_last=False, compiled=False, gpu=False):
    device = choose_device(gpu)
    model = COPIES[type(source).__name__](source).to(device)
    inputs, targets = (torch.tensor(x, device=device) for x in batch)
    if channels_last and inputs.ndim == 4:
        model, inputs = (x.to(memory_format=torch.channels_last) for x in (model, inputs))
    targets = targets.long().flatten()

    def loss():
        return nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets)

    return Runner(model, loss, precision, compiled, gpu)
