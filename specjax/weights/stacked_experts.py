"""Experts that a checkpoint stores as stacks, presented as the layers take them: a tensor for each matrix."""

import functools
from typing import NamedTuple

import numpy as np

from specjax.weights.checkpoint import Checkpoint
from specjax.weights.files import Read
from specjax.weights.stored_codes import StoredCodes, transposed


class _Stack(NamedTuple):
    """One matrix of every expert."""

    weight: Read  # [E, outputs, inputs]
    codes: StoredCodes | None  # if it is quantised
    bias: Read | None  # [E, outputs]
    inputs: int


def unstack_experts(
    checkpoint: Checkpoint,
    *,
    count: int,
    width: int,
    hidden: int,
    bias: bool = False,
    interleaved: bool = False,
) -> None:
    """Gives each expert its own `gate_proj`, `up_proj` and `down_proj`, where a layer stores two stacks for all.

    In `gate_up_proj` the gate's rows come first, or take turns with the others if `interleaved`.
    """
    rows = range(2 * width)
    gate_rows = rows[::2] if interleaved else rows[:width]
    up_rows = rows[1::2] if interleaved else rows[width:]
    for name in dict.fromkeys(checkpoint.stems(".down_proj") + checkpoint.stems(".gate_up_proj")):
        # Some store inputs first. The two stacks cannot both be square, so their shapes tell.
        shapes = [checkpoint.shapes.get(f"{name}.{part}_proj") for part in ("gate_up", "down")]
        inputs_first = shapes == [(count, hidden, 2 * width), (count, width, hidden)]
        options = {"inputs_first": inputs_first, "bias": bias}
        gate_up = _open_stack(checkpoint, f"{name}.gate_up_proj", (count, 2 * width, hidden), **options)
        down = _open_stack(checkpoint, f"{name}.down_proj", (count, hidden, width), **options)
        parts = {"gate_proj": (gate_up, gate_rows), "up_proj": (gate_up, up_rows), "down_proj": (down, range(hidden))}
        for part, (stack, own) in parts.items():
            for expert in range(count):
                matrix = f"{name}.{expert}.{part}"
                choose = functools.partial(_one_of, number=expert, rows=own)
                if stack.codes:
                    checkpoint.define_codes(f"{matrix}.weight", stack.codes.select(len(own), choose))
                else:
                    checkpoint.define(f"{matrix}.weight", (len(own), stack.inputs), choose(stack.weight))
                if stack.bias:
                    checkpoint.define(f"{matrix}.bias", (len(own),), choose(stack.bias))


def _open_stack(
    checkpoint: Checkpoint, name: str, shape: tuple[int, int, int], *, inputs_first: bool, bias: bool
) -> _Stack:
    count, outputs, inputs = shape
    codes = checkpoint.codes_of(name)
    if inputs_first:
        weight = transposed(checkpoint.open(name, (count, inputs, outputs)))
        codes = codes and codes.transposed()
    else:
        weight = checkpoint.open(name, shape)
    return _Stack(weight, codes, checkpoint.open(f"{name}_bias", (count, outputs)) if bias else None, inputs)


def _one_of(stack: Read, number: int, rows: range) -> Read:
    def read(index: tuple[slice, ...]) -> np.ndarray:
        own = rows[index[0]]
        return stack((slice(number, number + 1), slice(own.start, own.stop, own.step), *index[1:]))[0]

    return read
