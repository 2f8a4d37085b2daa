"""Compile the Learner's step for 8 H100s, and check its memory and its collectives.

It needs what `benchmarks.compiled` does, and no GPU. Nothing runs.
"""

import argparse
import collections
import os
import sys
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh

from benchmarks import h100
from benchmarks.collectives import collectives, gathered_weights
from benchmarks.full_size import LLAMA_1B, Training
from burnjax import train
from burnjax.train.distributed import DeviceMesh
from burnjax.train.options import LearnerOptions
from burnjax.train.step.compiled import CompiledSteps
from burnjax.train.step.objective import Objective

DEVICES, TOKENS, MAX_BYTES = 8, 4096, 80e9
_LLAMA_8B = LLAMA_1B.replace(d_model=4096, d_ff=14336, n_layers=32, tie_embeddings=False)
_LLAMA_70B = _LLAMA_8B.replace(d_model=8192, d_ff=28672, n_heads=64, n_layers=80)
WORKLOADS = {"8b": (_LLAMA_8B, False), "70b-lora": (_LLAMA_70B, True)}


def compiled_step(workload: Training, sizes: dict[str, int]) -> tuple[Any, Any]:
    cards = np.reshape(h100.cards(DEVICES), [*sizes.values()])
    model = jax.eval_shape(workload.init, jax.random.key(0))
    mesh = DeviceMesh.declared(Mesh(cards, tuple(sizes), (AxisType.Auto,) * len(sizes)), model)
    options = LearnerOptions(precision="bfloat16", activation_checkpointing=True)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-5))
    objective = Objective(train.language_modelling, optimizer, (), None)
    steps = CompiledSteps(objective, options, mesh, None)
    state = mesh.put_weights(jax.eval_shape(steps.pure.init, model, 0))
    state = state.replace(
        key_data=mesh.replicate(state.key_data), totals=mesh.replicate(state.totals)
    )
    batch = jax.ShapeDtypeStruct((DEVICES, TOKENS + 1), "int32", sharding=mesh.by_row)
    return model, steps.train_step.lower(state, batch, None, DEVICES).compile(h100.OPTIONS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--tensor", type=int, default=2, help="the others are the fsdp axis")
    parser.add_argument("--layers", type=int, help="shorten the models, and the memory with them")
    args = parser.parse_args()
    os.environ.update(BURNJAX_NATIVE="0", BURNJAX_COMPUTE_CAPABILITY="9.0")
    jax.config.update("jax_platforms", "cpu")
    sizes = {"fsdp": DEVICES // args.tensor, "tensor": args.tensor}
    sizes, broken = {name: n for name, n in sizes.items() if n > 1}, []
    for name in args.workloads:
        config, has_lora = WORKLOADS[name]
        layers = args.layers or config.n_layers
        limit, config = MAX_BYTES * layers / config.n_layers, config.replace(n_layers=layers)
        model, step = compiled_step(Training(name, config, (), has_lora), sizes)
        memory, found = step.memory_analysis(), list(collectives(step.as_text(), sizes))
        state, temporary = memory.argument_size_in_bytes, memory.temp_size_in_bytes
        print(f"{name} on {sizes}: {state / 1e9:.1f} GB of state, {temporary / 1e9:.1f} temporary")
        sent: dict[str, float] = collections.defaultdict(float)
        for each in found:
            sent[f"{each.kind} along {', '.join(each.axes)}"] += each.sent_bytes
        for what, size in sorted(sent.items()):
            print(f"  {size / 1e9:8.2f} GB sent by each device in {what}")
        weights = {x.shape for x in jax.tree.leaves(model)}
        broken += [
            f"{name} gathers {x.shapes}."
            for x in gathered_weights(found, weights, DEVICES // args.tensor)
        ]
        broken += [f"{name} does not fit."] * (state + temporary > limit)
    sys.exit("\n".join(broken) or None)


if __name__ == "__main__":
    main()
