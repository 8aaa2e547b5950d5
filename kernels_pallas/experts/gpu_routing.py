"""Chooses experts in one launch, in Mosaic GPU. A warp has a token, and each of its lanes every 32nd expert."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.experts.routing import Rule
from kernels_pallas.gpu_lanes import WARP, WARPGROUP, Ref

_WARPS = WARPGROUP // WARP
_LAST = -(2**31)  # the key of an expert that is taken, or does not exist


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
        own = [
            jnp.where(expert < count, logits[token, at], -jnp.inf) for expert, at in zip(experts, within, strict=True)
        ]
        scores = _softmax(own) if rule.scoring == "softmax" else [1 / (1 + jnp.exp(-logit)) for logit in own]

        keys = []
        for expert, at, score in zip(experts, within, scores, strict=True):
            merit = score + bias[0][at] if bias else score
            keys.append(jnp.where(expert < count, _key(jnp.where(merit == merit, merit, 0)), _LAST))  # not NaN
        ranks = _ranks(keys, experts, rule.per_token)
        chosen = [jnp.where(rank >= 0, score, 0) for rank, score in zip(ranks, scores, strict=True)]
        total = _warp_sum(chosen) + 1e-20 if rule.normalise else 1

        def store(expert: Array, rank: Array, score: Array) -> None:
            choices[token, rank] = expert
            shares[token, rank] = rule.scale * score / total

        for expert, rank, score in zip(experts, ranks, scores, strict=True):
            pl.when(rank >= 0)(functools.partial(store, expert, rank, score))

    return lanes.kernel(
        kernel,
        out_type=tuple(jax.ShapeDtypeStruct((tokens, rule.per_token), dtype) for dtype in (jnp.int32, jnp.float32)),
        grid=(pl.cdiv(tokens, _WARPS),),
        grid_names=("block",),
        approx_math=False,
        kernel_name="experts_route",
    )(logits, *([] if bias is None else [bias]))
