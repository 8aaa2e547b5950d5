"""Chooses experts in one launch, in Mosaic GPU. A warp has a token, and each of its lanes some of the experts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.experts.routing import Rule
from kernels_pallas.gpu_lanes import SPAN, WARP, WARPGROUP, Ref
from kernels_pallas.linear import gpu as products
from kernels_pallas.quantised import Matrix, Quantised

_WARPS = WARPGROUP // WARP
_LAST = -(2**31)  # the key of an expert that is taken, or does not exist
# One cluster of eight blocks multiplies by the whole router. A larger one is read sooner by several.
_ROUTER_BYTES = 1 << 20
_ROUTER_BLOCKS = 8


def _flip(bits: Int[Array, ""]) -> Int[Array, ""]:
    """Between a float32's bits and an integer that sorts as it does, either way."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _key(x: Float[Array, ""]) -> Int[Array, ""]:
    return _flip(lax.bitcast_convert_type(x, jnp.int32))


def _warp_sum(values: list[Float[Array, ""]]) -> Float[Array, ""]:
    return lanes.warp_reduce(functools.reduce(jnp.add, values), "add")


def _softmax(logits: list[Float[Array, ""]]) -> list[Float[Array, ""]]:
    highest = lanes.warp_reduce(_key(functools.reduce(jnp.maximum, logits)), "max")
    peak = lax.bitcast_convert_type(_flip(highest), jnp.float32)
    weights = [jnp.exp(logit - peak) for logit in logits]
    total = _warp_sum(weights)
    return [weight / total for weight in weights]


def _ranks(keys: list[Int[Array, ""]], experts: list[Int[Array, ""]], count: int) -> list[Int[Array, ""]]:
    """The place of each of this lane's experts among the warp's best `count`, or -1."""

    def take_best(rank: Array, carried: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
        keys, ranks = carried
        best = lanes.warp_reduce(functools.reduce(jnp.maximum, keys), "max")
        equals = [jnp.where(key == best, expert, 2**30) for key, expert in zip(keys, experts, strict=True)]
        winner = lanes.warp_reduce(functools.reduce(jnp.minimum, equals), "min")
        keys = [jnp.where(expert == winner, _LAST, key) for key, expert in zip(keys, experts, strict=True)]
        return keys, [jnp.where(expert == winner, rank, own) for own, expert in zip(ranks, experts, strict=True)]

    return lax.fori_loop(0, count, take_best, (keys, [jnp.int32(-1)] * len(keys)))[1]


def _choose(
    logits: list[Float[Array, ""]],
    experts: list[Int[Array, ""]],
    *,
    biases: list[Float[Array, ""]] | None,
    count: int,
    rule: Rule,
    choices: Ref,
    shares: Ref,
) -> None:
    """Stores one token's results. The lists have this lane's experts, of which those from `count` on do not exist."""
    logits = [jnp.where(expert < count, logit, -jnp.inf) for expert, logit in zip(experts, logits, strict=True)]
    scores = _softmax(logits) if rule.scoring == "softmax" else [1 / (1 + jnp.exp(-logit)) for logit in logits]
    merits = scores if biases is None else list(map(jnp.add, scores, biases))
    keys = [
        jnp.where(expert < count, _key(jnp.where(merit == merit, merit, 0)), _LAST)  # not NaN
        for expert, merit in zip(experts, merits, strict=True)
    ]
    ranks = _ranks(keys, experts, rule.per_token)
    chosen = [jnp.where(rank >= 0, score, 0) for rank, score in zip(ranks, scores, strict=True)]
    total = _warp_sum(chosen) + 1e-20 if rule.normalise else 1

    def store(expert: Array, rank: Array, score: Array) -> None:
        choices[rank] = expert
        shares[rank] = rule.scale * score / total

    for expert, rank, score in zip(experts, ranks, scores, strict=True):
        pl.when(rank >= 0)(functools.partial(store, expert, rank, score))


def _results(tokens: int, rule: Rule) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct((tokens, rule.per_token), dtype) for dtype in (jnp.int32, jnp.float32))


def route(
    logits: Float[Array, "T E"], bias: Float[Array, "E"] | None, rule: Rule
) -> tuple[Int[Array, "T K"], Float[Array, "T K"]]:
    tokens, count = logits.shape

    def kernel(logits: Ref, *rest: Ref) -> None:
        *bias, choices, shares = rest
        warp, lane = lanes.warp_and_lane()
        token = jnp.minimum(lax.axis_index("block") * _WARPS + warp, tokens - 1)  # spare warps repeat the last
        experts = [first + lane for first in range(0, count, WARP)]
        within = [jnp.minimum(expert, count - 1) for expert in experts]
        own = [logits[token, at] for at in within]
        biases = [bias[0][at] for at in within] if bias else None
        _choose(own, experts, biases=biases, count=count, rule=rule, choices=choices.at[token], shares=shares.at[token])

    return lanes.kernel(
        kernel,
        out_type=_results(tokens, rule),
        grid=(pl.cdiv(tokens, _WARPS),),
        grid_names=("block",),
        approx_math=False,
        kernel_name="experts_route",
    )(logits, *([] if bias is None else [bias]))


def can_project(x: Float[Array, "T hidden"], weight: Matrix) -> bool:
    if isinstance(weight, Quantised) or not products.suits(x, weight):
        return False
    hidden, count = weight.shape
    return count <= 256 and hidden % (_ROUTER_BLOCKS * SPAN) == 0 and 2 * weight.size <= _ROUTER_BYTES


def project_and_route(
    x: Float[Array, "T hidden"],
    weight: Float[Array, "hidden E"],
    *,
    rule: Rule,
    selection_bias: Float[Array, "E"] | None,
    gain: Float[Array, "hidden"] | None,
    eps: float,
    bias: Float[Array, "E"] | None,
) -> tuple[Array, ...]:
    """The warp that finishes a row of the product has all of its logits, and goes on to choose."""
    count = weight.shape[1]

    def epilogue(
        row: Array, _: pl.Slice, selection_bias: Any, choices: Ref, shares: Ref
    ) -> Callable[[list[Array]], None]:
        experts = lanes.strip_places(count)
        biases = None if selection_bias is None else [selection_bias[expert] for expert in experts]

        def finish(strips: list[Array]) -> None:
            own = lanes.strip_values(strips[0])
            _choose(own, experts, biases=biases, count=count, rule=rule, choices=choices.at[row], shares=shares.at[row])

        return finish

    return products.product(
        products.Operands(x, weight, gain, bias),
        name="router",
        eps=eps,
        panels=1,
        ahead=None,
        widths=(count,),
        epilogue=epilogue,
        extras=selection_bias,
        out_type=_results(len(x), rule),
        low_rank=None,
    )
