"""Forecast a noisy wave of unknown frequency, one step ahead, with an LSTM."""

import jax
import numpy as np
import optax

import burnjax as bj
from burnjax import nn, optim


class Forecaster(bj.Module):
    lstm: nn.Lstm
    head: nn.Linear

    def forward(self, series: jax.Array) -> jax.Array:
        """For each step of `[batch, steps]`, predict the next."""
        hidden, _ = self.lstm(series[..., None])
        return self.head(hidden)[..., 0]


def waves(rng: np.random.Generator, count: int) -> np.ndarray:
    frequency, phase = rng.uniform(0.3, 1.2, (count, 1)), rng.uniform(0, 2 * np.pi, (count, 1))
    return np.sin(frequency * np.arange(25) + phase) + rng.normal(0, 0.02, (count, 25))


def main(steps: int = 1000) -> float:
    """Return the last step's squared error, as a share of that of repeating the last value."""
    lstm_key, head_key = jax.random.split(jax.random.key(0))
    model = Forecaster(
        nn.LstmConfig(1, 32, bias=True).init(lstm_key), nn.LinearConfig(32, 1).init(head_key)
    )
    optimizer = optim.AdamConfig(grad_clipping=optim.ClipByGlobalNorm(1.0)).init(0.01)

    @jax.jit
    def step(model, optimizer_state, series):
        # Every array of this model is trained, so it can be differentiated whole.
        grads = jax.grad(lambda model: nn.MseLoss()(model(series[:, :-1]), series[:, 1:]))(model)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, model)
        return optax.apply_updates(model, updates), optimizer_state

    rng, optimizer_state = np.random.default_rng(0), optimizer.init(model)
    for _ in range(steps):
        model, optimizer_state = step(model, optimizer_state, waves(rng, 32))

    series = waves(rng, 256)
    forecast = np.asarray(model(series[:, :-1]))[:, -1]
    error, naive = (np.mean((guess - series[:, -1]) ** 2) for guess in (forecast, series[:, -2]))
    return float(error / naive)


if __name__ == "__main__":
    print(f"The squared error is {main():.1%} of that of repeating the last value.")
