"""The launches of a program that XLA has compiled for a GPU, and their traffic, from its HLO text.

Traffic is the bytes that a launch reads and writes. It ignores the L2 cache, and reads that are
repeated inside a kernel. A custom call is opaque, so it reads all its operands and writes all its
results, also those that share a buffer.
"""

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%(\S+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.\-]+)")

_SLICES = ("slice", "dynamic-slice", "gather")
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": -1}


class Launch(NamedTuple):
    kind: str  # A custom call's target, or else the opcode.
    op_name: str
    bytes: int


class _Instruction(NamedTuple):
    opcode: str
    arrays: list[tuple[int, int]]  # The elements of each result, and the bits of one element.
    operands: list[str]
    attributes: str

    @property
    def size(self) -> int:
        return max([1, *(size for size, _ in self.arrays)])

    @property
    def bytes(self) -> int:
        return sum(size * bits for size, bits in self.arrays) // 8

    def attribute(self, pattern: str, default: str = "") -> str:
        return next(iter(re.findall(pattern, self.attributes)), default)


_Computation = dict[str, _Instruction]  # Operands come before their users, and the root is last.


def count(text: str, untaken: str = "wrong_guess") -> Counter[Launch]:
    """A loop counts once for each trip, and a conditional as its branch with the most traffic.

    A loop whose trips depend on the data counts once. A branch in the named scope `untaken` does
    not count. By default that is the fused loss's fallback, which a Learner's step never takes.
    """
    computations = {
        entry.strip() or name: _parsed(body) for entry, name, body in _COMPUTATION.findall(text)
    }

    def within(name: str) -> Counter[Launch]:
        total, computation = Counter[Launch](), computations[name]
        for each in computation.values():
            called = [x for x in _NAME.findall(each.attributes) if x in computations]
            op_name = each.attribute(r'op_name="(.*?)"')
            if each.opcode == "while":
                trips = int(each.attribute(r'"known_trip_count":\{"n":"(\d+)"', "1"))
                body = within(each.attribute(r"body=%([\w.\-]+)"))
                total.update({launch: trips * times for launch, times in body.items()})
            elif each.opcode in ("conditional", "call"):
                taken = (x for x in map(within, called) if not any(untaken in y.op_name for y in x))
                total += max(taken, key=traffic, default=Counter[Launch]())
            elif each.opcode == "fusion":
                fused = computations[called[0]]
                names = (x.attribute(r'op_name="(.*?)"') for x in reversed(fused.values()))
                op_name = op_name or next(filter(None, names), "")
                total[Launch("fusion", op_name, _fusion_bytes(fused))] += 1
            elif each.opcode in ("custom-call", "copy", "sort"):
                kind = each.attribute(r'custom_call_target="(.*?)"', each.opcode)
                if kind.startswith(("__cublas", "__cudnn")) and len(each.arrays) > 1:
                    each = each._replace(arrays=each.arrays[:-1])  # The last is a workspace.
                read = sum(computation[x].bytes for x in set(each.operands))
                if kind != "AllocateBuffer":
                    total[Launch(kind, op_name, read + each.bytes)] += 1
        return total

    return within("ENTRY")


def traffic(launches: Counter[Launch]) -> int:
    return sum(launch.bytes * times for launch, times in launches.items())


def _parsed(body: str) -> _Computation:
    return {
        name: _Instruction(opcode, _arrays(shape), _NAME.findall(operands), attributes)
        for name, shape, opcode, operands, attributes in _INSTRUCTION.findall(body)
    }


def _arrays(shape: str) -> list[tuple[int, int]]:
    return [
        (math.prod(map(int, re.findall(r"\d+", dims))), int(bits or 8))
        for bits, dims in _ARRAY.findall(shape)
    ]


def _fusion_bytes(fused: _Computation) -> int:
    """Follow the share of each array that is needed, from the results back to the parameters."""
    # By the slice that needs it, since different slices add up, and two paths from one do not.
    shares: dict[str, dict[str, float]] = defaultdict(dict)
    written = 0

    def need(name: str, reader: str, share: float) -> None:
        shares[name][reader] = max(shares[name].get(reader, 0), min(share, 1))

    def write(name: str) -> None:
        nonlocal written
        each = fused[name]
        if each.opcode in ("tuple", "bitcast"):
            for operand in each.operands:
                write(operand)
        elif each.opcode in _UPDATE_OPERAND:  # In place.
            update = fused[each.operands[_UPDATE_OPERAND[each.opcode]]]
            share = min(update.size / each.size, 1)
            written += round(share * each.bytes)
            for operand in each.operands[1:]:
                need(operand, "", 1)
            if each.opcode == "scatter":
                need(each.operands[0], name, share)
        else:
            written += each.bytes
            need(name, "", 1)

    write(next(reversed(fused)))
    for name, each in reversed(fused.items()):
        for reader, share in shares[name].items():
            for at, operand in enumerate(each.operands):
                ratio = each.size / fused[operand].size
                if each.opcode in _SLICES and at == 0:
                    need(operand, f"{reader}/{name}", share * ratio)
                else:
                    need(operand, reader, share * max(ratio, 1))
    parameters = {name: x for name, x in fused.items() if x.opcode == "parameter"}
    read = sum(x.bytes * min(sum(shares[name].values()), 1) for name, x in parameters.items())
    return written + round(read)
