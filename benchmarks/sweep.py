"""Time single ops with their gradients on the default backend, beside the reference backend."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

import burnjax as bj
from burnjax import nn, ops

Case = tuple[str, Callable[..., jax.Array], list[tuple[int, ...]]]

SLOWEST_ALLOWED = 1 / 1.1


def conv(batch, inputs, outputs, size, kernel=3, groups=1, transposed=False, **options) -> Case:
    name = f"conv{'_transpose' * transposed}{len(size)}d"
    op = functools.partial(getattr(ops, name), groups=groups, **{"padding": kernel // 2} | options)
    whole, split = (inputs, outputs) if transposed else (outputs, inputs)
    shapes = [(batch, inputs, *size), (whole, split // groups, *[kernel] * len(size))]
    return f"{name} {options or ''}{f' groups {groups}' * (groups > 1)}", op, shapes


def attention(batch, heads, queries, keys, width, padded=False, **options) -> Case:
    name = f"attention {options or ''}{' padded' * padded}"
    if padded:
        options["mask"] = np.arange(keys) > np.linspace(keys / 2, keys, batch)[:, None, None, None]
    op = functools.partial(ops.attention, dropout_key=jax.random.key(0), **options)
    return name, op, [(batch, heads, length, width) for length in (queries, keys, keys)]


def linear_loss(rows, width, classes) -> Case:
    op = functools.partial(ops.linear_cross_entropy, targets=np.arange(rows) % classes)
    return "linear_cross_entropy", op, [(rows, width), (width, classes)]


def recurrent(config, batch, steps, width) -> Case:
    layer = config(width, width, bias=True).init(jax.random.key(0))

    def op(x, *weights):
        scaled = (weight * width**-0.5 for weight in weights)
        return layer.with_params(dict(zip(layer.params(), scaled, strict=True)))(x)[0]

    return (
        type(layer).__name__,
        op,
        [(batch, steps, width), *(x.shape for x in layer.params().values())],
    )


def cases() -> Iterator[Case]:
    for batch, inputs, outputs, side in [
        (1, 3, 8, 17),
        (1, 64, 64, 56),
        (2, 512, 512, 3),
        (7, 16, 16, 61),
        (13, 40, 72, 29),
        (31, 200, 200, 7),
        (3, 64, 3, 101),
        (2, 32, 32, 250),
    ]:
        yield conv(batch, inputs, outputs, (side, side))
    yield conv(5, 3, 64, (131, 131), 7, stride=2)
    yield conv(13, 48, 96, (27, 27), stride=2)
    yield conv(13, 24, 40, (27, 27), 5, dilation=2)
    yield conv(13, 96, 24, (27, 27), 1)
    yield conv(13, 96, 192, (27, 27), 1, stride=2)
    yield conv(7, 3, 96, (64, 64), 4, stride=4)
    yield conv(7, 128, 128, (19, 19), groups=8)
    yield conv(7, 128, 128, (19, 19), groups=32)
    yield conv(7, 48, 96, (19, 19), groups=48)
    yield conv(7, 100, 100, (37, 37), groups=100)
    yield conv(7, 100, 100, (37, 37), groups=100, stride=2)
    yield conv(3, 96, 96, (19, 19), 7, groups=96)
    yield conv(11, 48, 48, (1009,), 5)
    yield conv(11, 1, 32, (8009,), 31, stride=4)
    yield conv(3, 12, 24, (13, 19, 19))
    yield conv(13, 96, 48, (15, 15), 4, transposed=True, stride=2)
    yield conv(13, 48, 3, (31, 31), transposed=True)
    yield attention(2, 3, 37, 37, 24)
    yield attention(61, 4, 101, 101, 32, padded=True)
    yield attention(3, 5, 601, 601, 40, is_causal=True)
    yield attention(3, 5, 601, 601, 40, padded=True, dropout=0.1)
    yield attention(1, 2, 2003, 2003, 64, is_causal=True, dropout=0.1)
    yield attention(3, 8, 67, 1511, 64)
    yield linear_loss(61, 64, 97)
    yield linear_loss(509, 200, 1031)
    yield linear_loss(1021, 200, 15013)
    yield linear_loss(1031, 40, 2053)
    yield linear_loss(2003, 520, 5003)
    yield linear_loss(31, 768, 30011)
    for shape in [(13, 37, 29, 29), (257, 101), (3, 500, 7, 7)]:
        yield "batch_norm", lambda *x: ops.batch_norm(*x)[0], [shape, shape[1:2], shape[1:2]]
    yield "layer_norm", ops.layer_norm, [(7, 301, 200), (200,), (200,)]
    yield (
        "group_norm",
        lambda x, *rest: ops.group_norm(x, 4, *rest),
        [(7, 40, 29, 29), (40,), (40,)],
    )
    yield "max_pool2d 2", lambda x: ops.max_pool2d(x, 2), [(13, 37, 58, 58)]
    yield "max_pool2d 3, stride 2", lambda x: ops.max_pool2d(x, 3, 2, 1), [(13, 37, 57, 57)]
    yield "avg_pool2d 3, stride 1", lambda x: ops.avg_pool2d(x, 3, 1, 1), [(13, 37, 29, 29)]
    yield "softmax", lambda x: ops.softmax(x, 1), [(1021, 1009)]
    yield "cross_entropy", lambda x: ops.cross_entropy(x, np.arange(1021) % 9), [(1021, 1009)]
    for op in (ops.gelu, ops.gelu_approximate, ops.silu, ops.relu):
        yield op.__name__, op, [(1021, 1009)]
    for config in (nn.LstmConfig, nn.GruConfig):
        yield recurrent(config, 1, 211, 24)
        yield recurrent(config, 29, 53, 200)
    for rows, inputs, outputs in [
        (17, 1009, 2003),
        (131, 127, 129),
        (1031, 769, 1543),
        (9001, 33, 19),
    ]:
        yield "linear", ops.linear, [(rows, inputs), (inputs, outputs), (outputs,)]


def drawn_convolutions(count: int, seed: int) -> Iterator[Case]:
    """Shapes that no rule was fitted to, each with about 0.4 billion products."""
    rng = np.random.default_rng(seed)
    while count:
        inputs, side = (round(np.exp(rng.uniform(*np.log(span)))) for span in [(1, 128), (14, 128)])
        outputs = max(8, round(inputs * rng.choice([0.5, 1, 1, 1.5, 2, 4])))
        kernel, stride = int(rng.choice([3, 3, 3, 5, 7])), int(rng.choice([1, 1, 2]))
        options = {"stride": stride, "padding": int(rng.choice([0, kernel // 2, kernel // 2]))}
        batch = round(4e8 / (inputs * outputs * (kernel * side / stride) ** 2))
        if batch:
            count -= 1
            yield conv(min(batch, 64), inputs, outputs, (side, side), kernel, **options)


def speed_against_reference(op: Callable[..., jax.Array], shapes: list, rounds: int) -> float:
    rng = np.random.default_rng(0)
    inputs = [jax.device_put(rng.standard_normal(shape, np.float32)) for shape in shapes]
    dy = jax.device_put(rng.standard_normal(jax.eval_shape(op, *inputs).shape, np.float32))

    def compiled(backend: str) -> Callable[..., object]:
        def run(dy, *inputs):
            y, backward = jax.vjp(op, *inputs)
            return y, backward(dy + 1e-9 * y)  # As in training, the backward pass has to wait.

        with bj.backend(backend):
            return jax.jit(run).lower(dy, *inputs).compile()

    def seconds(program: Callable[..., object]) -> float:
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < 0.03:
            jax.block_until_ready(program(dy, *inputs))
            calls += 1
        return (time.perf_counter() - start) / calls

    reference, tuned = compiled("reference"), compiled("xla")
    return statistics.median([seconds(reference) / seconds(tuned) for _ in range(rounds + 1)][1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of the names to run")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--drawn", type=int, help="time this many random convolutions instead")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    bj.retain_memory()
    for name, op, shapes in drawn_convolutions(args.drawn, args.seed) if args.drawn else cases():
        if name.startswith(tuple(args.only)):
            speed = speed_against_reference(op, shapes, args.rounds)
            flag = "SLOWER" * (speed < SLOWEST_ALLOWED)
            print(f"{speed:6.2f}x {flag:7}{name:48}{' '.join(map(str, shapes[:2]))}", flush=True)


if __name__ == "__main__":
    main()
