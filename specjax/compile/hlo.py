"""Reads what a compiled program does from its text."""

import math
import re
from collections import Counter
from typing import NamedTuple

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(.*?(op_name=\"[^\"]*|$)"
)
_ARRAY = re.compile(r"\b([a-z]+)(\d*)\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    result: str  # its largest array, such as bf16[8,4096]
    bytes: int


def collectives(text: str) -> Counter[Collective]:
    """Each exchange between devices, and how often the text has it. One inside a loop counts once."""
    found: Counter[Collective] = Counter()
    for computation in text.split("\n}\n"):
        # A TPU spells a reduce-scatter as a fusion around an all-reduce.
        scatters = computation.lstrip().startswith("%all-reduce-scatter")
        for line in computation.splitlines():
            if match := _COLLECTIVE.search(line):
                size, result = max(map(_measure, _ARRAY.finditer(match[1])))
                found[Collective("reduce-scatter" if scatters else match[2], result, size)] += 1
    return found


def _measure(array: re.Match[str]) -> tuple[int, str]:
    return math.prod(int(side) for side in array[3].split(",") if side) * int(array[2] or 8) // 8, array[0]


def kernels(text: str) -> set[str]:
    """The names of the Pallas kernels."""
    return set(re.findall(r'%([a-z_]+)\S* = .*custom_call_target="tpu_custom_call"', text))
