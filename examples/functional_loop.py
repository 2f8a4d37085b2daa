"""Train a classifier on the digits with nothing but jax.jit, jax.grad and optax."""

import jax
import optax

import burnjax as bj
from burnjax import data, nn, ops


class Classifier(bj.Module):
    conv: nn.Conv2d
    norm: nn.BatchNorm
    dropout: nn.Dropout
    head: nn.Linear

    def forward(self, images: jax.Array) -> jax.Array:
        x = ops.relu(self.norm(self.conv(images / 16)))
        return self.head(self.dropout(ops.flatten(x, 1)))


def main(epochs: int = 10) -> float:
    conv_key, head_key, key = jax.random.split(jax.random.key(0), 3)
    model = Classifier(
        conv=nn.Conv2dConfig((1, 16), (3, 3)).init(conv_key),
        norm=nn.BatchNormConfig(16).init(),
        dropout=nn.DropoutConfig(0.2).init(),
        head=nn.LinearConfig(16 * 6 * 6, 10).init(head_key),
    )
    optimizer = optax.adamw(3e-3)
    optimizer_state = optimizer.init(model.params())

    @jax.jit
    def step(model, optimizer_state, images, labels, key):
        def objective(params):
            # apply deals Dropout its key, and returns the model with BatchNorm's new statistics.
            logits, updated = model.with_params(params).apply(images, key=key)
            return ops.cross_entropy(logits, labels), updated

        grads, model = jax.grad(objective, has_aux=True)(model.params())
        updates, optimizer_state = optimizer.update(grads, optimizer_state, model.params())
        return model.with_params(optax.apply_updates(model.params(), updates)), optimizer_state

    digits = data.load_digits()
    loader = data.DataLoader(digits.train, batch_size=64, shuffle=True)
    for _ in range(epochs):
        for images, labels in loader:
            key, step_key = jax.random.split(key)
            model, optimizer_state = step(model, optimizer_state, images, labels, step_key)

    images, labels = digits.test[:]
    return float((model.valid()(images).argmax(-1) == labels).mean())


if __name__ == "__main__":
    print(f"Test accuracy: {main():.1%}")
