"""An adapter as the update of one tensor of a file, which may hold several of our weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from burnjax.core.devices import to_numpy
from burnjax.core.records import Record
from burnjax.nn._internal import Lora


@dataclasses.dataclass(frozen=True, eq=False)
class LowRank:
    """`scale * up @ down`, which adds to a weight in PyTorch's layout, or to a stack of experts."""

    down: NDArray[Any]  # [rank, d_input]
    up: NDArray[Any]  # [d_output, rank]
    scale: float

    @classmethod
    def of(cls, lora: Lora) -> Self:
        return cls(to_numpy(lora.lora_a.array).mT, to_numpy(lora.lora_b.array).mT, lora.scale)

    @classmethod
    def joined(cls, parts: Sequence[Self | None], d_outputs: Sequence[int]) -> Self:
        """Return the update of fused weights, such as QKV. Its rank is the sum of theirs.

        Parts that share `down`, as they do after coming from PEFT, count only once.
        """
        given = [x for x in parts if x is not None]
        first = given[0]
        if len(parts) == 1:
            return first
        distinct: list[Self] = []
        for part in given:
            if not any(np.array_equal(part.down, x.down) for x in distinct):
                distinct.append(part)

        def block(part: Self | None, d_output: int, down: NDArray[Any]) -> NDArray[Any]:
            if part is None or not np.array_equal(part.down, down):
                return np.zeros((d_output, len(down)), first.up.dtype)
            return np.asarray(part.up * (part.scale / first.scale), first.up.dtype)

        pairs = zip(parts, d_outputs, strict=True)
        up = np.block([[block(*pair, x.down) for x in distinct] for pair in pairs])
        return cls(np.concatenate([x.down for x in distinct]), up, first.scale)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.up.shape[:-1], self.down.shape[-1]

    def by_expert(self, name: str) -> dict[str, Self]:
        """Part a stack, whose name has a `*` for each expert's number."""
        if self.down.ndim == 2:
            return {name: self}
        parts = (type(self)(*pair, self.scale) for pair in zip(self.down, self.up, strict=True))
        return {name.replace("*", str(number)): x for number, x in enumerate(parts)}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, LowRank)
            and self.scale == other.scale
            and np.array_equal(self.down, other.down)
            and np.array_equal(self.up, other.up)
        )

    def tensors(self, module: str, is_embedding: bool) -> Record:
        """An embedding's inputs are its rows, so PEFT holds those factors the other way round."""
        if is_embedding:
            factors = {"lora_embedding_A": self.up.T, "lora_embedding_B": self.down.T}
        else:
            factors = {"lora_A.weight": self.down, "lora_B.weight": self.up}
        return {f"{module}.{name}": x for name, x in factors.items()}
