"""How a matrix is kept packed, and how a 16-bit one is quantised on the device."""

import dataclasses
import functools
import math
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from kernels_pallas.quantised import CODE_BITS, Code, Quantised, pack
from specjax.weights.files import Shape
from specjax.weights.sharding import constrain

_WORD = 8  # 4-bit codes, and the smallest group whose scales leave anything saved
# Routers and gates are tiny, and a small error in one changes much.
_NEVER_QUANTISED = re.compile(
    r"(\.gate|_gate|\.centroids|\.in_proj_[ab]|\.weights_proj|confidence_head\.proj|markov_head\.\w+_proj)\.weight$"
)


@dataclass(frozen=True)
class Scheme:
    """What packed matrices must have in common to be joined or stacked."""

    code: Code
    group: int = 0  # the inputs that share a scale; 0 for all of them
    scale_dtype: str = "float32"
    zeros: bool = False  # whether each scale has a zero point
    overall: bool = False  # whether there is a second factor
    fp8_activations: bool = False

    def __str__(self) -> str:
        of_powers_of_two = self.scale_dtype == "float8_e8m0fnu"
        if self.code == "e2m1":
            return "mxfp4" if of_powers_of_two else "nvfp4"
        if self.code == "e4m3":
            return "mxfp8" if of_powers_of_two and self.group == 32 else "fp8"
        return self.code

    @property
    def can_be_made(self) -> bool:
        """Whether `quantise` can round to it."""
        has_plain_scales = jnp.dtype(self.scale_dtype).itemsize > 1 and not self.overall
        return has_plain_scales and self.code != "e2m1" and (self.code == "int4" or not self.zeros)

    def without_fp8_activations(self) -> "Scheme":
        return dataclasses.replace(self, fp8_activations=False)

    def group_within(self, inputs: int) -> int:
        """The group of a shard with so many inputs, which is smaller if it would straddle two shards."""
        return math.gcd(self.group, inputs)

    def holds(self, inputs: int) -> bool:
        """Whether a shard with so many inputs can stay packed."""
        fills_words = CODE_BITS[self.code] == 8 or inputs % _WORD == 0
        return fills_words and self.group_within(inputs) >= min(_WORD, inputs)


ON_LOAD = {  # the values of `--quantization`
    "fp8": Scheme("e4m3", fp8_activations=True),
    "int8": Scheme("int8"),
    "int4": Scheme("int4", group=128, scale_dtype="bfloat16", zeros=True),
}


@dataclass(frozen=True, kw_only=True)
class Precision:
    """How a model's layers are to keep their weights and their cache."""

    on_load: Scheme | None = None  # for the projections that are not stored quantised
    head: bool = False  # whether the output layer is among them
    fp8_activations: bool = True  # whether the schemes that round activations may
    fp8_cache: bool = False
    cache_scales: bool = True  # whether that takes the checkpoint's scales

    def scheme(self, name: str, stored: Scheme | None = None) -> Scheme | None:
        """For a projection of this name, which may be stored quantised."""
        scheme = stored or (self.on_load if is_worth_quantising(name, head=self.head) else None)
        return scheme.without_fp8_activations() if scheme and not self.fp8_activations else scheme


def is_worth_quantising(name: str, *, head: bool) -> bool:
    """Whether a projection of this name is quantised as it loads. `head` says whether the output layer is."""
    return head if name == "lm_head.weight" else not _NEVER_QUANTISED.search(name)


@functools.partial(jax.jit, static_argnames=("scheme", "where", "input_shards"))
def quantise(
    matrix: Float[Array, "*stack outputs inputs"], *, scheme: Scheme, where: PartitionSpec, input_shards: int = 1
) -> Quantised:
    """Rounds each value to the nearest code of a scheme that `can_be_made`. The values do not depend on the mesh."""
    *rows, inputs = matrix.shape
    group = min(scheme.group or inputs, inputs)
    padded = jnp.pad(matrix, [(0, 0)] * len(rows) + [(0, -inputs % group)])
    groups = padded.astype(jnp.float32).reshape(*rows, -1, group)

    def scales_for(reach: Array, largest_code: int) -> Array:
        kept = jnp.finfo(scheme.scale_dtype)
        scales = jnp.where(reach > 0, jnp.maximum(reach / largest_code, float(kept.smallest_normal)), 1)
        return jax.lax.reduce_precision(scales, kept.nexp, kept.nmant)

    zeros = None
    if scheme.zeros:
        low = jnp.minimum(groups.min(-1), 0)
        scales = scales_for(jnp.maximum(groups.max(-1), 0) - low, 15)
        zeros = (jnp.round(-low / scales) - 8).clip(-8, 7).astype(jnp.int8)
        codes = (jnp.round(groups / scales[..., None]) + zeros[..., None]).clip(-8, 7).astype(jnp.int8)
    elif scheme.code in ("int4", "int8"):
        largest = 2 ** (CODE_BITS[scheme.code] - 1) - 1
        scales = scales_for(abs(groups).max(-1), largest)
        codes = jnp.round(groups / scales[..., None]).clip(-largest, largest).astype(jnp.int8)
    else:
        scales = scales_for(abs(groups).max(-1), 448)
        codes = (groups / scales[..., None]).clip(-448, 448).astype(jnp.float8_e4m3fn)
    packed = pack(
        scheme.code,
        codes.reshape(padded.shape)[..., :inputs],
        scales.astype(scheme.scale_dtype),
        block=(1, group),
        zeros=zeros,
        input_shards=input_shards,
        fp8_activations=scheme.fp8_activations,
    )
    return placed(packed, where)


@functools.partial(jax.jit, static_argnames=("scheme", "where", "groups", "pieces"))
def quantise_pieces(
    stack: Float[Array, "E outputs inputs"], *, scheme: Scheme, where: PartitionSpec, groups: int, pieces: int
) -> Quantised:
    """`quantise` for a stack by group of devices, piece and expert, in which each piece has a part of the inputs."""
    by_piece = stack.reshape(groups, pieces, -1, *stack.shape[1:])
    experts = jnp.moveaxis(by_piece, 1, 3).reshape(groups, -1, stack.shape[1], pieces * stack.shape[2])

    def in_pieces(leaf: Array) -> Array:
        return jnp.moveaxis(leaf.reshape(*leaf.shape[:3], pieces, -1), 3, 1).reshape(*stack.shape[:2], -1)

    packed = quantise(experts, scheme=scheme, where=PartitionSpec(), input_shards=pieces)
    return placed(jax.tree.map(in_pieces, packed), where)


@functools.partial(jax.jit, static_argnames=("shape", "scheme", "where", "input_shards"))
def draw_packed(seed: Array, *, shape: Shape, scheme: Scheme, where: PartitionSpec, input_shards: int = 1) -> Quantised:
    """Random codes, under scales that keep a product about as large as its input."""
    *rows, inputs = shape
    bits = jax.random.bits(jax.random.key(seed, impl="rbg"), shape, jnp.uint8)
    if scheme.code == "e4m3":
        codes, size = (bits & 0b10111111).view(jnp.float8_e4m3fn), 0.6  # below 2, and so no NaN
    elif scheme.code == "e2m1":
        codes, size = bits & 15, 3.0
    else:
        codes, size = bits.view(jnp.int8) >> (8 - CODE_BITS[scheme.code]), 0.29 * 2 ** CODE_BITS[scheme.code]
    factor = inputs**-0.5 / size
    grid = (*rows, inputs // scheme.group_within(inputs))
    packed = pack(
        scheme.code,
        codes,
        jnp.full(grid, 1 if scheme.overall else factor, scheme.scale_dtype),
        zeros=jnp.zeros(grid, jnp.int8) if scheme.zeros else None,
        overall=jnp.float32(factor) if scheme.overall else None,
        input_shards=input_shards,
        fp8_activations=scheme.fp8_activations,
    )
    return placed(packed, where)


def placed(packed: Quantised, where: PartitionSpec) -> Quantised:
    return jax.tree.map(lambda leaf: constrain(leaf, where), packed)
