"""Attention with a gradient, for whole rows and for the drafts that hang off them.

The serving kernels have none. Scores exist for one block of queries at a time, and the backward pass recomputes them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

KV = tuple[Float[Array, "*keys G D"], Float[Array, "*keys G D"]]

MAX_SCORES = 2**27  # in one block, for each row
_NEVER = -1e30
_SPAN = 1024  # a causal pass leaves out the keys after each span of this many queries


def blocks_of(tree: Any, most: int) -> Any:
    """Arrays [B, A, ...] as [blocks, B, `most` or fewer, ...], padded with zeros."""

    def cut(x: Array) -> Array:
        count = -(-x.shape[1] // max(most, 1))
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % count), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(len(x), count, -1, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(cut, tree)


def unblocked(x: Array, size: int) -> Array:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, :size]


def attend(
    q: Float[Array, "B A Q H D"],
    context: KV,
    starts: Int[Array, "B A Q"],
    ends: Int[Array, "B A"],
    own: KV | None = None,
    own_mask: Bool[Array, "Q M"] | None = None,
) -> Float[Array, "B A Q H D"]:
    """Each query sees its row's context [B, T] from `starts` to before `ends`, and its anchor's own keys [B, A, M]."""
    _, anchors, queries, heads, _ = q.shape
    most = MAX_SCORES // (queries * heads * context[0].shape[1])
    block = functools.partial(_attend, context, own_mask)
    if anchors <= most:
        return block(q, starts, ends, own)
    out = jax.lax.map(lambda parts: jax.checkpoint(block)(*parts), blocks_of((q, starts, ends, own), most))
    return unblocked(out, anchors)


def attend_causally(q: Float[Array, "B T H D"], kv: KV, starts: Int[Array, "B T"]) -> Float[Array, "B T H D"]:
    """Each token sees those from `starts` up to itself."""
    ends, spans = jnp.broadcast_to(jnp.arange(q.shape[1]) + 1, starts.shape), []
    for first in range(0, q.shape[1], _SPAN):
        span, seen = slice(first, first + _SPAN), (kv[0][:, : first + _SPAN], kv[1][:, : first + _SPAN])
        spans.append(attend(q[:, span, None], seen, starts[:, span, None], ends[:, span])[:, :, 0])
    return jnp.concatenate(spans, 1)


def _attend(context: KV, own_mask: Array | None, q: Array, starts: Array, ends: Array, own: KV | None) -> Array:
    shape, dtype = q.shape, q.dtype
    precision = "highest" if dtype == jnp.float32 else None
    product = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    q, scale = q.reshape(*shape[:3], context[0].shape[2], -1, shape[-1]), shape[-1] ** -0.5

    places = jnp.arange(context[0].shape[1])
    seen = (places >= starts[..., None]) & (places < ends[..., None, None])
    scores = jnp.where(seen[:, None, :, :, None], product("baqgrd,btgd->bgaqrt", q, context[0]) * scale, _NEVER)
    top = scores.max(-1, keepdims=True)
    if own is not None:
        assert own_mask is not None
        own_scores = jnp.where(own_mask[:, None], product("baqgrd,bamgd->bgaqrm", q, own[0]) * scale, _NEVER)
        top = jnp.maximum(top, own_scores.max(-1, keepdims=True))
    top = jax.lax.stop_gradient(top)

    weights = jnp.exp(scores - top)
    total, out = weights.sum(-1), product("bgaqrt,btgd->bgaqrd", weights.astype(dtype), context[1])
    if own is not None:
        weights = jnp.exp(own_scores - top)
        total, out = total + weights.sum(-1), out + product("bgaqrm,bamgd->bgaqrd", weights.astype(dtype), own[1])
    return jnp.moveaxis(out / total[..., None], 1, 3).reshape(shape).astype(dtype)
