"""Time what a jitted call costs the host for a model of many tensors, beside Equinox and a dict."""

import argparse
import statistics
import time

import equinox as eqx
import jax
import jax.numpy as jnp

import burnjax as bj
from burnjax import nn

LAYERS_A_BLOCK = 10


class Stack(bj.Module):
    layers: list


class EquinoxStack(eqx.Module):
    layers: list


def make_models(tensors: int) -> dict:
    """Blocks of Linear layers. In the tied model, the last layer shares the first one's weight."""

    def stack(container, layers):
        starts = range(0, len(layers), LAYERS_A_BLOCK)
        return container([container(layers[at : at + LAYERS_A_BLOCK]) for at in starts])

    pairs = [(jnp.ones((2, 2)), jnp.ones(2)) for _ in range(tensors // 2)]
    ours = [nn.Linear(*map(bj.Param, pair)) for pair in pairs]
    shape = jax.tree.structure(eqx.nn.Linear(2, 2, key=jax.random.key(0)))
    return {
        "burnjax": stack(Stack, ours),
        "burnjax, tied": stack(Stack, [*ours[:-1], ours[-1].replace(weight=ours[0].weight)]),
        "equinox": stack(EquinoxStack, [shape.unflatten(pair) for pair in pairs]),
        "dict": {str(at): array for at, array in enumerate(jax.tree.leaves(pairs))},
    }


def median_milliseconds(functions: dict, models: dict, rounds: int) -> dict[str, float]:
    """The contenders take turns, and each call gets the model that the one before returned."""
    seconds = {name: [] for name in models}
    for _ in range(rounds + 1):
        for name, model in models.items():
            start = time.perf_counter()
            result = functions[name](model)
            seconds[name].append(time.perf_counter() - start)
            jax.block_until_ready(result)
            models[name] = model if isinstance(result, jax.Array) else result
    return {name: 1e3 * statistics.median(each[1:]) for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=41)
    args = parser.parse_args()
    calls = {
        "takes the model": lambda model: jax.tree.leaves(model)[0].sum(),
        "takes and returns it": lambda model: model,
    }
    for title, function in calls.items():
        models = make_models(args.tensors)
        functions = dict.fromkeys(models, jax.jit(function))
        models["equinox, filter_jit"] = models["equinox"]
        functions["equinox, filter_jit"] = eqx.filter_jit(function)
        times = median_milliseconds(functions, models, args.rounds)
        print(f"A call that {title}:", "; ".join(f"{x} {ms:.1f} ms" for x, ms in times.items()))


if __name__ == "__main__":
    main()
