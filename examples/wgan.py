"""Learn to draw points on a ring, with a Wasserstein GAN and a gradient penalty.

It is a step of one's own on the Learner, with two models and two optimizers. The penalty holds a
gradient, so training differentiates the hand-written rules a second time.
"""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import burnjax as bj
from burnjax import nn, ops, optim, train

BATCH, CRITIC_STEPS, PENALTY = 128, 5, 0.1
CENTRE, RADIUS = np.array([[2.0, -1.0]]), 1.0


class Gan(bj.Module):
    generator: nn.Sequential
    critic: nn.Sequential

    def draw(self, key: jax.Array) -> jax.Array:
        return self.generator(jax.random.normal(key, (BATCH, 2)))


def network(key: jax.Array, outputs: int) -> nn.Sequential:
    keys = jax.random.split(key, 3)
    return nn.Sequential(
        nn.LinearConfig(2, 64).init(keys[0]),
        nn.LeakyRelu(0.2),
        nn.LinearConfig(64, 64).init(keys[1]),
        nn.LeakyRelu(0.2),
        nn.LinearConfig(64, outputs).init(keys[2]),
    )


def real_points() -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    for _ in itertools.count():
        angles = rng.uniform(0, 2 * np.pi, CRITIC_STEPS * BATCH)
        yield CENTRE + RADIUS * np.stack([np.cos(angles), np.sin(angles)], 1)


def critic_loss(gan: Gan, real: jax.Array) -> train.Output:
    fake = gan.draw(bj.next_key())
    between = real + jax.random.uniform(bj.next_key(), (BATCH, 1)) * (fake - real)
    slopes = jax.grad(lambda x: gan.critic(x).sum())(between)
    penalty = (ops.l2_norm(slopes, 1)[:, 0] - 1) ** 2
    distance = (gan.critic(real) - gan.critic(fake))[:, 0]
    return train.Output(PENALTY * penalty - distance, extras={"distance": distance})


def generator_loss(gan: Gan, real: jax.Array) -> train.Output:
    return train.Output(-gan.critic(gan.draw(bj.next_key()))[:, 0])


def train_step(
    state: train.TrainState, real: jax.Array, key: jax.Array, update: train.Update
) -> tuple[train.TrainState, train.Output]:
    def train_critic(state, real):
        return update(state, critic_loss, real, "critic")

    state, critic = jax.lax.scan(train_critic, state, real.reshape(CRITIC_STEPS, BATCH, 2))
    state, generator = update(state, generator_loss, real, "generator")
    return state, train.Output(generator.loss, extras={"distance": critic.extras["distance"][-1]})


def main(steps: int = 2000, **options) -> tuple[float, float]:
    """Return how far the drawn points are from the ring, and how far their mean from its centre.

    `options` go to the Learner. With a `directory`, a second call resumes.
    """
    generator_key, critic_key, key = jax.random.split(jax.random.key(0), 3)
    gan = Gan(network(generator_key, 2), network(critic_key, 1))
    adam = optim.AdamConfig(beta_1=0.5, beta_2=0.9).init(1e-3)
    optimizers = {"generator": adam, "critic": adam}
    learner = train.Learner(
        generator_loss, optimizers, train_step=train_step, max_steps=steps, **options
    )
    gan = learner.fit(gan, real_points(), resume="directory" in options).model

    offsets = gan.draw(key) - CENTRE
    distance = abs(ops.l2_norm(offsets, 1) - RADIUS).mean()
    return float(distance), float(jnp.linalg.norm(offsets.mean(0)))


if __name__ == "__main__":
    print("The points are {:.3f} from the ring, and {:.3f} off centre.".format(*main()))
