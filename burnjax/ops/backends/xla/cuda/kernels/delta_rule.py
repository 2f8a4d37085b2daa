"""The gated delta rule's loop over chunks, with the state in registers."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def recurrence(
    first: tensor,
    offset: tensor,
    read: tensor,
    write: tensor,
    decay: tensor,
    inflow: tensor,
    chunks: tensor,
    states: tensor,
    updates: tensor,
    last: tensor,
    C: constexpr,
) -> None:
    """A program has some columns of one head's state. `C` is a `delta_rule.Constants`."""
    head = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * C.tile_value + tl.arange(0, C.tile_value)[None, :]
    step, feature = tl.arange(0, C.tile_steps)[:, None], tl.arange(0, C.tile_key)
    of_state = feature[:, None] * C.d_value + column
    in_state = (feature[:, None] < C.d_key) & (column < C.d_value)
    of_values, in_values = step * C.d_value + column, (step < C.steps) & (column < C.d_value)
    of_keys = step * C.d_key + feature[None, :]
    in_keys = (step < C.steps) & (feature[None, :] < C.d_key)

    state = tl.load(first + head * (C.d_key * C.d_value) + of_state, in_state, 0.0)
    for done in range(chunks):
        at = (chunks - 1 - done if C.reverse else done) * tl.num_programs(0) + head
        at_state, at_values = at * (C.d_key * C.d_value), at * (C.steps * C.d_value)
        at_keys = at * (C.steps * C.d_key)
        tl.store(states + at_state + of_state, state, in_state)
        u = tl.load(offset + at_values + of_values, in_values, 0.0)
        keys = tl.load(read + at_keys + of_keys, in_keys, 0.0)
        u -= tl.dot(keys, state, input_precision=C.precision)
        tl.store(updates + at_values + of_values, u, in_values)
        state *= tl.load(decay + at)
        if inflow is not None:
            state += tl.load(inflow + at_state + of_state, in_state, 0.0)
        keys = tl.load(write + at_keys + of_keys, in_keys, 0.0)
        state = tl.dot(tl.trans(keys), u, state, input_precision=C.precision)
    tl.store(last + head * (C.d_key * C.d_value) + of_state, state, in_state)
