"""An image as a sequence of patches, as the Vision Transformers read it."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from burnjax import nn, ops
from burnjax._utils.checks import FLOATS, operand
from burnjax.core import Module, Param
from burnjax.core.dtypes import upcast
from burnjax.core.param import dtype_of, shape_of, uncast
from burnjax.models.layers import SMALL_NORMAL

Shape = tuple[int, int, int]


class PatchEmbedding(Module):
    """Each patch's projection, after any class token, plus its position's embedding.

    The class token and the positions have whatever leading dims of 1 their family's files have.
    """

    projection: nn.Conv2d
    class_token: Param | None
    positions: Param
    dropout: nn.Dropout
    input_shape: Shape  # Of the images that the positions are for.

    def forward(self, images: Array) -> Array:
        images = operand("The model", images, FLOATS, "images")
        self._check(images.shape)
        grid = self.projection(ops.cast(images, dtype_of(self.projection.weight)))
        x = ops.swap_dims(ops.flatten(grid, 2), 1, 2)
        if self.class_token is not None:
            first = uncast(self.class_token).reshape(1, 1, -1)
            x = ops.cat([jnp.broadcast_to(first, (x.shape[0], 1, x.shape[2])), x], 1)
        return self.dropout(ops.add(x, self._positions(grid.shape[2:])))

    def for_channels(self, channels: int) -> Self:
        """A grey image then gives what it would as equal colours."""
        if channels == self.input_shape[0]:
            return self
        grey = self.projection.weight.value.sum(1, keepdims=True) / channels
        projection = self.projection.replace(weight=Param(jnp.repeat(grey, channels, 1)))
        return self.replace(projection=projection, input_shape=(channels, *self.input_shape[1:]))

    def _check(self, shape: tuple[int, ...]) -> None:
        if shape[1:] != self.input_shape:
            raise ValueError(
                f"The model got images of shape {shape}, but expected (batch, "
                f"{', '.join(map(str, self.input_shape))}). Put the channels first, and resize."
            )

    def _positions(self, grid: tuple[int, ...]) -> Array:
        table = uncast(self.positions)
        return table.reshape(1, *table.shape[-2:])


class ResizingPatchEmbedding(PatchEmbedding):
    """Takes images of any size, and interpolates the patches' positions bicubically."""

    def _check(self, shape: tuple[int, ...]) -> None:
        channels, patch = self.input_shape[0], self._patch_size
        if len(shape) != 4 or shape[1] != channels or shape[2] < patch[0] or shape[3] < patch[1]:
            raise ValueError(
                f"The model got images of shape {shape}, but expected (batch, {channels}, height, "
                f"width), at least as large as a patch of {patch}. Put the channels first."
            )

    @property
    def _patch_size(self) -> Any:
        return shape_of(self.projection.weight)[2:]

    def _positions(self, grid: tuple[int, ...]) -> Array:
        table, own = super()._positions(grid), grid_of(self.input_shape, self._patch_size)
        if grid == own:
            return table
        image = ops.swap_dims(upcast(table[:, 1:]), 1, 2).reshape(1, -1, *own)
        resized = ops.interpolate(image, grid, mode="bicubic", align_corners=False)
        patches = ops.swap_dims(ops.flatten(resized, 2), 1, 2)
        return ops.cat([table[:, :1], patches.astype(table.dtype)], 1)


def grid_of(shape: Shape, patch_size: tuple[int, int]) -> tuple[int, int]:
    return shape[1] // patch_size[0], shape[2] // patch_size[1]


def check_patches(shape: Shape, patch_size: tuple[int, int]) -> None:
    if 0 in grid_of(shape, patch_size):
        raise ValueError(f"patch_size is {patch_size}, but an image is {shape}.")


def normal_param(key: Array, *shape: int) -> Param:
    return Param(SMALL_NORMAL.std * jax.random.normal(key, shape, jnp.float32))


def patch_embedding(
    keys: Iterator[Array],
    shape: Shape,
    patch_size: tuple[int, int],
    d_model: int,
    dropout: float,
    cls: type[PatchEmbedding] = PatchEmbedding,
) -> PatchEmbedding:
    """In ViT's form."""
    conv = nn.Conv2dConfig((shape[0], d_model), patch_size, stride=patch_size).init(next(keys))
    rows, columns = grid_of(shape, patch_size)
    first, positions = (normal_param(next(keys), 1, x, d_model) for x in (1, 1 + rows * columns))
    return cls(conv, first, positions, nn.Dropout(dropout), shape)


def read_shapes(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Read the sizes of images and patches from a config.json."""
    sizes = fields["image_size"], fields["patch_size"]
    image, patch = (x if isinstance(x, list) else [x, x] for x in sizes)
    return {"input_shape": [fields["num_channels"], *image], "patch_size": patch}


def written_shapes(shape: Shape, patch_size: tuple[int, int]) -> dict[str, Any]:
    sizes = {"image_size": shape[1:], "patch_size": patch_size}
    return {name: x[0] if x[0] == x[1] else x for name, x in sizes.items()} | {
        "num_channels": shape[0]
    }
