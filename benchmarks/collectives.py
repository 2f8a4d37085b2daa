"""The collectives of a compiled program: which mesh axes each spans, and what it sends."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
_INSTRUCTION = re.compile(rf"= (.*?) ({_KINDS})(-start)?\((.*)")
_ARRAY = re.compile(r"(pred|[a-z]+\d+)\w*\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    axes: tuple[str, ...]
    shapes: list[tuple[int, ...]]  # Of its results, on one device.
    sent_bytes: float  # By each device, around a ring.


def collectives(text: str, mesh: Mapping[str, int]) -> Iterator[Collective]:
    """One in a loop counts once."""
    for types, kind, is_async, rest in _INSTRUCTION.findall(text):
        arrays = [(dtype, _numbers(shape)) for dtype, shape in _ARRAY.findall(types)]
        if is_async and (kind != "all-reduce" or types.startswith("((")):  # Operands come first.
            arrays = [x for x in arrays if x != ("u32", ())]
            arrays = arrays[len(arrays) // 2 :]
        size = sum(math.prod(shape) * _bits(dtype) / 8 for dtype, shape in arrays)
        groups = _groups(rest, math.prod(mesh.values()))
        places = np.unravel_index(groups, [*mesh.values()])
        axes = tuple(name for name, x in zip(mesh, places, strict=True) if np.ptp(x, 1).any())
        count = groups.shape[1]
        share = {"reduce-scatter": count - 1, "all-reduce": 2 - 2 / count, "collective-permute": 1}
        sent = size * share.get(kind, 1 - 1 / count)
        yield Collective(kind, axes, [shape for _, shape in arrays], sent)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _bits(dtype: str) -> int:
    return 8 if dtype == "pred" else _numbers(dtype)[0]


def _groups(attributes: str, devices: int) -> np.ndarray:
    """XLA lists them, or gives them as a transposed range, or as axes of a mesh of its own."""
    if found := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", attributes):
        return np.array([_numbers(group) for group in found[1].split("},")])
    if found := re.search(r"replica_groups=(\[[\d,]+\])<=(\S+)", attributes):
        return _transposed_range(found[2]).reshape(_numbers(found[1]))
    pattern = r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((\S+)\))? \{(.*?)\}"
    if found := re.search(pattern, attributes):
        sizes = {name: int(n) for name, n in re.findall(r"'(\w+)'=(\d+)", found[1])}
        ids = _transposed_range(found[2]) if found[2] else np.arange(devices)
        dims = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", found[3])]
        last = np.moveaxis(ids.reshape([*sizes.values()]), dims, range(-len(dims), 0))
        return last.reshape(-1, math.prod(last.shape[-len(dims) :]))
    if "replica_groups={}" not in attributes:
        raise ValueError(f"Cannot read the groups in {attributes[:200]}")
    return np.arange(devices)[None]


def _transposed_range(text: str) -> np.ndarray:
    if not text.startswith("["):  # Some versions list them.
        return np.array(_numbers(text))
    shape, _, order = text.partition("T")
    numbers = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return numbers.transpose(_numbers(order) or None if order else range(numbers.ndim)).ravel()


def gathered_weights(
    found: list[Collective], shapes: set[tuple[int, ...]], fsdp: int
) -> list[Collective]:
    """Return those that rebuild a matrix of one of these shapes along the tensor axis.

    `shapes` are the whole weights'. FSDP may still split the result, or XLA transpose it.
    """

    def is_weight(shape: tuple[int, ...]) -> bool:
        sides = sorted(n for n in shape if n > 1)
        options = (
            [*sides[:at], n * k, *sides[at + 1 :]] for at, n in enumerate(sides) for k in (1, fsdp)
        )
        return any(tuple(sorted(x)) in matrices for x in options)

    matrices = {tuple(sorted(shape)) for shape in shapes if len(shape) > 1}
    gathers = (x for x in found if x.kind == "all-gather" and "tensor" in x.axes)
    return [x for x in gathers if any(map(is_weight, x.shapes))]
