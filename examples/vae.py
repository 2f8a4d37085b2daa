"""A variational autoencoder of the digits. The Learner logs both terms of its loss."""

import jax
import jax.numpy as jnp
import optax

import burnjax as bj
from burnjax import data, nn, ops, train

PIXELS, HIDDEN, LATENT = 64, 128, 8


class Vae(bj.Module):
    encoder: nn.Sequential
    decoder: nn.Sequential


def network(key: jax.Array, inputs: int, outputs: int) -> nn.Sequential:
    first, second = jax.random.split(key)
    return nn.Sequential(
        nn.LinearConfig(inputs, HIDDEN).init(first),
        ops.relu,
        nn.LinearConfig(HIDDEN, outputs).init(second),
    )


def negative_elbo(vae: Vae, batch: tuple[jax.Array, jax.Array]) -> train.Output:
    pixels = (ops.flatten(batch[0], 1) > 8).astype(jnp.float32)
    mean, log_variance = jnp.split(vae.encoder(pixels), 2, 1)
    latent = mean + jnp.exp(log_variance / 2) * jax.random.normal(bj.next_key(), mean.shape)
    reconstruction = optax.sigmoid_binary_cross_entropy(vae.decoder(latent), pixels).sum(1)
    kl = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(1) / 2
    return train.Output(reconstruction + kl, extras={"reconstruction": reconstruction, "kl": kl})


def main(epochs: int = 60) -> dict[str, float]:
    """Return the negative ELBO and its terms on held-out digits, in nats."""
    encoder_key, decoder_key = jax.random.split(jax.random.key(0))
    vae = Vae(network(encoder_key, PIXELS, 2 * LATENT), network(decoder_key, LATENT, PIXELS))
    digits = data.load_digits()
    loader = data.DataLoader(digits.train, 64, shuffle=True, drop_last=True)
    learner = train.Learner(negative_elbo, optax.adam(3e-3), epochs=epochs)
    return learner.evaluate(learner.fit(vae, loader).model, [digits.test[:]])


if __name__ == "__main__":
    print("Loss {loss:.1f} = reconstruction {reconstruction:.1f} + KL {kl:.1f}".format(**main()))
