"""Mixture of experts: each token goes through the few MLPs that a router chooses for it."""

from collections.abc import Mapping
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from pydantic import NonNegativeFloat, PositiveInt, model_validator

from burnjax import ops
from burnjax._utils.checks import FLOATS, operand
from burnjax.core import Config, Module, Param, next_key
from burnjax.core.config import FractionBelowOne
from burnjax.core.dtypes import upcast
from burnjax.core.layouts import Layout
from burnjax.core.param import autocast, shape_of, uncast
from burnjax.core.scope import split_key
from burnjax.nn import parametrization
from burnjax.nn.activation import Activation, SiluConfig
from burnjax.nn.checks import nan_unless
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Fans, Initializer
from burnjax.nn.linear import Linear
from burnjax.nn.load_balancing import Routing, report_routing
from burnjax.ops._internal import (
    checked_group_sizes,
    combine,
    dispatch,
    linear_transposed,
    on_each_shard,
    sort_by_expert,
)


class GroupedLinear(Linear):
    """A stack of dense layers without a bias, each for one group of consecutive rows.

    Maps `[rows, d_input]` to `[rows, d_output]`, as `ops.grouped_matmul` does. Its weight is a
    `Linear`'s with a leading dim of groups. LoRA and quantization treat each group's matrix apart.

    >>> layer = nn.GroupedLinearConfig(3, 4, 2).init(key)
    >>> layer(jnp.ones((5, 4)), jnp.array([2, 0, 3])).shape
    (5, 2)
    """

    def __post_init__(self) -> None:
        if self.bias is not None:
            raise ValueError("GroupedLinear got a bias, but has none.")

    def forward(self, x: Array, group_sizes: Array) -> Array:  # type: ignore[override]
        """Run on `[rows, d_input]`, sorted by group. `group_sizes` counts each group's rows."""
        x = operand("GroupedLinear", x, FLOATS)
        sizes, fit = checked_group_sizes(x, group_sizes, shape_of(self.weight)[0], self.d_input)
        return nan_unless(fit, self._product(x, sizes))

    def _product(self, x: Array, sizes: Array) -> Array:
        return parametrization.grouped(autocast(x, self.weight), self.weight, sizes, self.layout)


class GroupedLinearConfig(Config):
    """Builds a `GroupedLinear`, whose weight is `[n_groups, d_output, d_input]`.

    Attributes:
        n_groups: The number of matrices.
        d_input: The size of the input's last dim.
        d_output: The size of the output's last dim.
        initializer: How each matrix is drawn.
    """

    n_groups: PositiveInt
    d_input: PositiveInt
    d_output: PositiveInt
    initializer: Initializer = DEFAULT_INITIALIZER

    def init(self, key: Array) -> GroupedLinear:
        """Return the layer, with weights drawn from `key`."""
        fans, keys = Fans(self.d_input, self.d_output), jnp.stack(split_key(key, self.n_groups))
        weight = jax.vmap(lambda key: self.initializer.draw(key, fans[::-1], fans))(keys)
        return GroupedLinear(Param(weight), layout="col")


class Router(Module):
    """Chooses each token's `top_k` experts, by the softmax of a linear map of `[..., d_model]`.

    A small error could change that choice. So it computes in float32 or wider, and LoRA and
    quantization leave it alone.

    Attributes:
        weight: `[n_experts, d_model]`.
        normalize: Whether the weights of a token's chosen experts are scaled to sum to 1.
        load_balancing: The coefficient of the load-balancing loss.
    """

    weight: Param
    top_k: int
    normalize: bool = True
    load_balancing: float = 0.0

    _layouts: ClassVar = {"weight": Layout(2)}

    def forward(self, x: Array) -> Routing:
        logits = linear_transposed(
            upcast(operand("Router", x, FLOATS)), upcast(uncast(self.weight))
        )
        probabilities = ops.softmax(logits, -1)
        experts = _most_probable(probabilities, self.top_k)
        weights = ops.gather(probabilities, -1, experts)
        if self.normalize:
            weights = ops.div(weights, ops.sum_dim(weights, -1))
        routing = Routing(probabilities, experts, weights)
        report_routing(routing, self.load_balancing)
        return routing


def _most_probable(probabilities: Array, count: int) -> Array:
    rows = lax.stop_gradient(probabilities).reshape(-1, probabilities.shape[-1])
    experts = on_each_shard(lambda _, rows: lax.top_k(rows, count)[1], None, rows)
    return experts.reshape(*probabilities.shape[:-1], count)


class Experts(Module):
    """Gated MLPs of one shape, whose weights are stacked. See `GatedMlp`."""

    gate: GroupedLinear
    up: GroupedLinear
    down: GroupedLinear
    activation: Module

    tp_plan: ClassVar[Mapping[str, str]] = {"gate": "colwise", "up": "colwise", "down": "rowwise"}

    def forward(self, x: Array, experts: Array, weights: Array) -> Array:
        """Return the weighted sum of each token's experts.

        Args:
            x: `[tokens, d_model]`.
            experts: `[tokens, top_k]`: the numbers of each token's experts. One that is out of
                range adds nothing.
            weights: `[tokens, top_k]`.
        """
        x = operand("Experts", x, FLOATS)
        experts = operand("Experts", experts, ("int",), "experts")
        weights = operand("Experts", weights, FLOATS, "weights")
        if x.shape[1:] != (self.gate.d_input,) or not (
            experts.ndim == 2 and experts.shape == weights.shape == (x.shape[0], experts.shape[1])
        ):
            raise ValueError(
                f"Experts got shapes {x.shape}, {experts.shape} and {weights.shape}, but expected "
                f"(tokens, {self.gate.d_input}), and (tokens, top_k) twice."
            )
        return on_each_shard(Experts._mixed, self, autocast(x, self.gate.weight), experts, weights)

    def _mixed(self, x: Array, experts: Array, weights: Array) -> Array:
        of_tokens, of_pairs, sizes = sort_by_expert(experts, shape_of(self.gate.weight)[0])
        rows = dispatch(x, of_tokens)
        gate, up = (layer._product(rows, sizes) for layer in (self.gate, self.up))
        # Weighting the hidden layer spares the backward pass a copy of each expert's output.
        weights = dispatch(weights.reshape(-1, 1).astype(up.dtype), of_pairs)
        hidden = ops.mul(ops.mul(self.activation(gate), up), weights)
        return combine(self.down._product(hidden, sizes), of_tokens)


class MixtureOfExperts(Module):
    """A sparse mixture of experts (MoE), in the place of an MLP over `[..., d_model]`.

        y = sum(weight * expert(x) for expert, weight in router(x))

    It is dropless: an expert takes any number of tokens, so no token's output depends on another.
    Its arithmetic is that of the chosen experts alone.

    Attributes:
        jitter: In training, each input value is first multiplied by noise within `1 ± jitter`.

    >>> layer = nn.MixtureOfExpertsConfig(4, 8, n_experts=6, top_k=2).init(key)
    >>> layer(jnp.ones((2, 3, 4))).shape, layer.router(jnp.ones((2, 3, 4))).experts.shape
    ((2, 3, 4), (2, 3, 2))
    """

    router: Router
    experts: Experts
    jitter: float = 0.0

    def forward(self, x: Array) -> Array:
        x, d_model = operand("MixtureOfExperts", x, FLOATS), self.experts.gate.d_input
        if x.shape[-1:] != (d_model,):
            raise ValueError(
                f"MixtureOfExperts got input of shape {x.shape}, but expected (..., {d_model}). "
                "Size the layer for the input's last dim."
            )
        if self.training and self.jitter:
            noise = ("uniform", 1 - self.jitter, 1 + self.jitter)
            x = ops.mul(x, ops.random_like(next_key(), x, noise))
        _, experts, weights = self.router(x)
        by_token = (each.reshape(-1, each.shape[-1]) for each in (x, experts, weights))
        return self.experts(*by_token).reshape(x.shape)


class MixtureOfExpertsConfig(Config):
    """Builds a `MixtureOfExperts`.

    Attributes:
        d_model: The size of the input's and the output's last dim.
        d_ff: The size of each expert's hidden layer.
        n_experts: The number of experts.
        top_k: How many of them a token goes through.
        normalize: Whether the weights of a token's experts are scaled to sum to 1.
        load_balancing: The coefficient of the load-balancing loss, which
            `train.language_modelling` adds. See `auxiliary_loss`.
        jitter: In training, each input value is first multiplied by noise within `1 ± jitter`.
        initializer: How the router and each expert's matrices are drawn.
        activation: An activation's config, or its name, such as `"gelu"`.
    """

    d_model: PositiveInt
    d_ff: PositiveInt
    n_experts: PositiveInt = 8
    top_k: PositiveInt = 2
    normalize: bool = True
    load_balancing: NonNegativeFloat = 0.001
    jitter: FractionBelowOne = 0.0
    initializer: Initializer = DEFAULT_INITIALIZER
    activation: Activation = SiluConfig()

    @model_validator(mode="after")
    def _check_top_k(self) -> Self:
        if self.top_k > self.n_experts:
            raise ValueError(f"top_k is {self.top_k}, but there are {self.n_experts} experts.")
        return self

    def init(self, key: Array) -> MixtureOfExperts:
        """Return the layer, with weights drawn from `key`."""
        router_key, gate_key, up_key, down_key = split_key(key, 4)
        fans = Fans(self.d_model, self.n_experts)
        weight = Param(self.initializer.draw(router_key, fans[::-1], fans))
        inner = GroupedLinearConfig(
            self.n_experts, self.d_model, self.d_ff, initializer=self.initializer
        )
        down = inner.replace(d_input=self.d_ff, d_output=self.d_model).init(down_key)
        return MixtureOfExperts(
            Router(weight, self.top_k, self.normalize, self.load_balancing),
            Experts(inner.init(gate_key), inner.init(up_key), down, self.activation.init()),
            self.jitter,
        )
