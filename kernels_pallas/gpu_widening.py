"""Turns packed codes into 16-bit values in a thread's registers, with a few instructions for each pair.

A pair is an int32 that holds two neighbouring values, the first in its low half. Integer codes become the mantissa
of the bfloat16 128, which is then subtracted. Float codes move to where bfloat16 has its sign, the low bits of its
exponent and the high bits of its mantissa. That gives their value times a power of two, subnormals included.
Ampere has neither FP8 conversions nor any arithmetic on pairs of bfloat16 but `fma`, so none is used.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas.gpu_lanes import ptx
from kernels_pallas.quantised import CODE_BITS, Code, Quantised

Word = Int[Array, ""]
Pair = Int[Array, ""]

# What `widen` leaves to be multiplied in: 2 to the difference between the exponents' biases.
SHORTFALL: dict[Code, float] = {"e4m3": 2.0**120, "e2m1": 2.0**126, "int8": 1.0, "int4": 1.0}
# What `widen` subtracts from an integer code, besides its zero point.
OFFSET: dict[Code, int] = {"int8": 0, "int4": 128 + 8}

_HEADROOM = 2.0**32  # float codes are widened to this much less, or a scale times their shortfall would overflow
# An `fma` multiplies if it adds -0, and subtracts if it multiplies by -1.
_CONSTANTS = ".reg .b32 nought, minus_one; mov.b32 nought, 0x80008000; mov.b32 minus_one, 0xbf80bf80;"
_SPREAD = ("0x9180", "0xb3a2")  # as prmt selects each pair of bytes, extended by their signs
_AND_XOR = "0x6a"  # as lop3 encodes (a & b) ^ c


def _unscaled(code: Code, pair: int) -> str:
    """PTX that makes `value` from a pair of the codes in `word`. `spare` is free."""
    if code == "int4":
        return f"shr.u32 value, word, {4 * pair}; lop3.b32 value, value, 0x000f000f, 0x43084308, {_AND_XOR};"
    if code == "e2m1":
        # The product is two copies of a code, which put its magnitude at bit 6 and its sign at bit 15.
        shift = 4 * (pair % 2)
        return (
            f"shr.u32 value, word, {8 * (pair // 2)}; and.b32 value, value, {0x000F000F << shift};"
            f"mul.lo.u32 value, value, {0x1040 >> shift}; and.b32 value, value, 0x81c081c0;"
        )
    spread = f"prmt.b32 value, word, 0, {_SPREAD[pair]};"
    if code == "e4m3":
        return f"{spread} shl.b32 value, value, 4; and.b32 value, value, 0x87f087f0;"
    # Only seven bits fit in the mantissa. The eighth makes what is subtracted 256.
    return (
        f"{spread} lop3.b32 spare, value, 0x00800080, 0x43004300, {_AND_XOR};"
        f"lop3.b32 value, value, 0x007f007f, 0x43004300, {_AND_XOR}; fma.rn.bf16x2 value, spare, minus_one, value;"
    )


def widen(code: Code, word: Word, *, minus: Pair | None = None, times: Sequence[Pair] = ()) -> list[Pair]:
    """The word's codes in order, as bfloat16, less `minus` and multiplied by the sum of one or two `times`.

    See `OFFSET` and `SHORTFALL` for what those must hold.
    """
    count = 16 // CODE_BITS[code]
    subtract = "" if minus is None else f"fma.rn.bf16x2 value, ${count + 1 + len(times)}, minus_one, value;"
    scale = (
        "",
        f"fma.rn.bf16x2 value, value, ${count + 1}, nought;",
        f"fma.rn.bf16x2 spare, value, ${count + 2}, nought; fma.rn.bf16x2 value, value, ${count + 1}, spare;",
    )[len(times)]
    text = f"{_CONSTANTS} .reg .b32 word, value, spare; mov.b32 word, ${count};"
    for pair in range(count):
        text += f"{_unscaled(code, pair)}{subtract}{scale}mov.b32 ${pair}, value;"
    return ptx(text, word, *times, *([] if minus is None else [minus]), results=[jnp.int32] * count)


def scales_whole_outputs(weight: Quantised) -> bool:
    """Such a scale multiplies the float32 sum, and not each code."""
    return weight.group == weight.inputs and weight.scales.dtype.itemsize > 1


def headroom(weight: Quantised) -> float:
    """What the sums are left to be multiplied by."""
    return _HEADROOM if SHORTFALL[weight.code] > 1 else 1.0


def lift(weight: Quantised) -> float:
    """The power of two that multiplies each group's scale or, if there are no groups, the codes or x."""
    return SHORTFALL[weight.code] / headroom(weight)


def constants(
    weight: Quantised, scale_bits: Word | None, zero_bits: Word | None, *, lifted: bool = False
) -> dict[str, Any]:
    """What `widen` subtracts from the codes of a group, and multiplies them by: if `lifted`, even with no scale."""
    code = weight.code
    minus = None
    if zero_bits is not None:
        minus = twice(to_float32(zero_bits, np.dtype(np.int8)) + OFFSET[code])
    elif OFFSET.get(code):
        minus = twice(jnp.float32(OFFSET[code]))
    if scale_bits is None:
        return {"minus": minus, "times": [twice(jnp.float32(lift(weight)))] if lifted and lift(weight) != 1 else []}
    scale = to_float32(scale_bits, weight.scales.dtype) * lift(weight)
    times = [twice(scale)]
    if weight.scales.dtype in (jnp.float16, jnp.float32):  # which have bits that a bfloat16 lacks
        times.append(twice(scale - to_float32(times[0], np.dtype(jnp.bfloat16))))
    return {"minus": minus, "times": times}


def widen_fp8(word: Word, dtype: np.dtype) -> list[Pair]:
    """Four E4M3 values as two pairs of either 16-bit type."""
    if dtype == jnp.bfloat16:
        return widen("e4m3", word, times=[twice(jnp.float32(SHORTFALL["e4m3"]))])
    text = ".reg .b32 word, value, lift; mov.b32 word, $2; mov.b32 lift, 0x5c005c00;"  # 256 makes up the bias
    for pair, selector in enumerate(_SPREAD):
        text += f"prmt.b32 value, word, 0, {selector}; shl.b32 value, value, 7; and.b32 value, value, 0xbf80bf80;"
        text += f"mul.rn.f16x2 ${pair}, value, lift;"
    return ptx(text, word, results=[jnp.int32] * 2)


def twice(value: Float[Array, ""]) -> Pair:
    return ptx("cvt.rn.bf16x2.f32 $0, $1, $1;", value, results=[jnp.int32])[0]


def to_float32(bits: Word, dtype: np.dtype) -> Float[Array, ""]:
    """A scale or a zero point, from the low bits of a register."""
    text = {
        "float32": "mov.b32 $0, $1;",
        "bfloat16": "shl.b32 $0, $1, 16;",
        "float8_e8m0fnu": "shl.b32 $0, $1, 23;",
        "float16": ".reg .b16 a, b; mov.b32 {a, b}, $1; cvt.f32.f16 $0, a;",
        "float8_e4m3fn": (
            ".reg .b32 c; bfe.s32 c, $1, 0, 8; shl.b32 c, c, 20; and.b32 c, c, 0x87f00000; mul.f32 $0, c, 0f7b800000;"
        ),
        "int8": ".reg .b32 c; bfe.s32 c, $1, 0, 8; cvt.rn.f32.s32 $0, c;",
    }[dtype.name]
    return ptx(text, bits, results=[jnp.float32])[0]


def multiply(first: Pair, second: Pair) -> Pair:
    return ptx(f"{_CONSTANTS} fma.rn.bf16x2 $0, $1, $2, nought;", first, second, results=[jnp.int32])[0]


def add_squares(total: Float[Array, ""], pair: Pair) -> Float[Array, ""]:
    text = (
        ".reg .b32 a, b, c; shl.b32 a, $2, 16; and.b32 b, $2, 0xffff0000;"
        "fma.rn.f32 c, a, a, $1; fma.rn.f32 $0, b, b, c;"
    )
    return ptx(text, total, pair, results=[jnp.float32])[0]


def round_to_fp8(pair: Pair) -> Pair:
    """Keeps four significant bits, with ties to even. The carry could erase a NaN, so the value times 0 is added."""
    text = (
        ".reg .b32 a, zero; shr.u32 a, $1, 4; and.b32 a, a, 0x00010001; add.u32 a, a, $1; add.u32 a, a, 0x00070007;"
        "and.b32 a, a, 0xfff0fff0; mov.b32 zero, 0; fma.rn.bf16x2 $0, $1, zero, a;"
    )
    return ptx(text, pair, results=[jnp.int32])[0]
