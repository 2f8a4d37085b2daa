"""Learn an encoder of the digits without their labels, with SimCLR's contrastive loss (InfoNCE).

Two distorted views of an image are drawn together, and apart from the rest of the batch.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

import burnjax as bj
from burnjax import data, metrics, nn, ops, optim, train

TEMPERATURE, LABELS_PER_CLASS = 0.5, 2


def distorted(images: jax.Array) -> jax.Array:
    """Warp each `[1, 8, 8]` image by a small affine map of its own."""
    warp = 0.15 * jax.random.normal(bj.next_key(), (len(images), 2, 2))
    shift = 0.5 * jax.random.normal(bj.next_key(), (len(images), 2, 1, 1))
    grid = np.indices((8, 8))
    places = grid[None] + jnp.einsum("bij,jhw->bihw", warp, grid - 3.5) + shift
    return jax.vmap(partial(map_coordinates, order=1))(images[:, 0].astype(float), places)


def embed(encoder: nn.Sequential, images: jax.Array) -> jax.Array:
    return ops.vector_normalize(encoder(images.reshape(-1, 64) / 16), 2, 1)


def contrastive_loss(encoder: nn.Sequential, batch: tuple[jax.Array, jax.Array]) -> train.Output:
    """Classify each first view among the batch's second views, so accuracy is a metric of it."""
    images, _ = batch
    first, second = jnp.split(embed(encoder, distorted(jnp.concatenate([images, images]))), 2)
    logits, partners = first @ second.T / TEMPERATURE, jnp.arange(len(images))
    return train.Output(ops.cross_entropy(logits, partners, reduction="none"), logits, partners)


def main(epochs: int = 60) -> tuple[float, float]:
    """Return the nearest-neighbour accuracy from a few labels, before training and after."""
    digits = data.load_digits()
    (images, labels), (test_images, test_labels) = digits.train[:], digits.test[:]
    known = np.concatenate([np.flatnonzero(labels == x)[:LABELS_PER_CLASS] for x in range(10)])

    def accuracy(encoder: nn.Sequential) -> float:
        similarity = embed(encoder, test_images) @ embed(encoder, images[known]).T
        return float(np.mean(labels[known][similarity.argmax(1)] == test_labels))

    keys = jax.random.split(jax.random.key(0), 3)
    encoder = nn.Sequential(
        nn.LinearConfig(64, 128).init(keys[0]),
        nn.Relu(),
        nn.LinearConfig(128, 128).init(keys[1]),
        nn.Relu(),
        nn.LinearConfig(128, 32).init(keys[2]),
    )
    loader = data.DataLoader(digits.train, batch_size=128, shuffle=True, drop_last=True)
    learner = train.Learner(
        contrastive_loss, optim.AdamConfig().init(3e-3), metrics=[metrics.Accuracy()], epochs=epochs
    )
    return accuracy(encoder), accuracy(learner.fit(encoder, loader).model)


if __name__ == "__main__":
    print("Nearest-neighbour accuracy: {:.1%} untrained, and {:.1%} trained.".format(*main()))
