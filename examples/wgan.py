"""Learn to draw points on a ring, with a Wasserstein GAN and a gradient penalty.

The penalty holds a gradient, so training differentiates the hand-written rules a second time.
"""

import functools

import jax
import jax.numpy as jnp
import optax

from burnjax import nn, ops, optim

BATCH, CRITIC_STEPS, PENALTY = 128, 5, 0.1
CENTRE, RADIUS = jnp.array([[2.0, -1.0]]), 1.0


def network(key: jax.Array, outputs: int) -> nn.Sequential:
    keys = jax.random.split(key, 3)
    return nn.Sequential(
        nn.LinearConfig(2, 64).init(keys[0]),
        nn.LeakyRelu(0.2),
        nn.LinearConfig(64, 64).init(keys[1]),
        nn.LeakyRelu(0.2),
        nn.LinearConfig(64, outputs).init(keys[2]),
    )


def real_points(key: jax.Array) -> jax.Array:
    return CENTRE + RADIUS * ops.vector_normalize(jax.random.normal(key, (BATCH, 2)), 2, 1)


def fake_points(generator: nn.Sequential, key: jax.Array) -> jax.Array:
    return generator(jax.random.normal(key, (BATCH, 2)))


def critic_loss(critic, generator, key):
    real_key, fake_key, mix_key = jax.random.split(key, 3)
    real, fake = real_points(real_key), fake_points(generator, fake_key)
    between = real + jax.random.uniform(mix_key, (BATCH, 1)) * (fake - real)
    slopes = jax.grad(lambda x: critic(x).sum())(between)
    penalty = jnp.mean((ops.l2_norm(slopes, 1) - 1) ** 2)
    return critic(fake).mean() - critic(real).mean() + PENALTY * penalty


def generator_loss(generator, critic, key):
    return -critic(fake_points(generator, key)).mean()


def main(steps: int = 2000) -> tuple[float, float]:
    """Return how far the drawn points are from the ring, and how far their mean from its centre."""
    generator_key, critic_key, key = jax.random.split(jax.random.key(0), 3)
    generator, critic = network(generator_key, 2), network(critic_key, 1)
    optimizer = optim.AdamConfig(beta_1=0.5, beta_2=0.9).init(1e-3)

    def descend(loss, opponent, player, key):
        model, optimizer_state = player
        updates, optimizer_state = optimizer.update(
            jax.grad(loss)(model, opponent, key), optimizer_state, model
        )
        return (optax.apply_updates(model, updates), optimizer_state), None

    @jax.jit
    def step(maker, judge, number):
        keys = jax.random.split(jax.random.fold_in(key, number), CRITIC_STEPS + 1)
        judge, _ = jax.lax.scan(functools.partial(descend, critic_loss, maker[0]), judge, keys[1:])
        return descend(generator_loss, judge[0], maker, keys[0])[0], judge

    maker, judge = ((model, optimizer.init(model)) for model in (generator, critic))
    for number in range(steps):
        maker, judge = step(maker, judge, number)

    offsets = fake_points(maker[0], key) - CENTRE
    distance = abs(ops.l2_norm(offsets, 1) - RADIUS).mean()
    return float(distance), float(jnp.linalg.norm(offsets.mean(0)))


if __name__ == "__main__":
    print("The points are {:.3f} from the ring, and {:.3f} off centre.".format(*main()))
