"""The target's pass over whole texts: the layers that serve, with no cache and no kernel, so that it has a gradient."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import mesh
from specjax.errors import RequestError
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import Cache, CacheConfig
from specjax.layers.kv_cache import KV, PagedKV, Visible
from specjax.layers.linear import Linear
from specjax.layers.moe import RoutedExperts
from specjax.models.decoder import FINAL, Decoder, adapter_id

MAX_SCORES = 2**27  # held at once. The backward pass computes them again


def forward(
    target: Decoder, tokens: Any, *, taps: Sequence[int] = (FINAL,), lora_path: str | None = None
) -> tuple[Float[Array, "*B T V"], Float[Array, "*B T features"]]:
    """The logits that follow each of the `tokens[..., T]`, and the tapped streams side by side.

    Each row is a text from its start. A token sees none after it, so shorter rows may be padded on the right.
    """
    config = target.config
    try:
        tokens = jnp.asarray(tokens)
    except (TypeError, ValueError, OverflowError) as error:
        raise RequestError("tokens must be an array of ids: pad shorter rows on the right") from error
    if not tokens.ndim or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise RequestError(f"tokens must be a non-empty array of ids, not {tokens.dtype}{list(tokens.shape)}")
    if tokens.shape[-1] > config.context_length:
        raise RequestError(f"{tokens.shape[-1]} tokens are more than the target's context of {config.context_length}")
    is_known = not isinstance(tokens, jax.core.Tracer)
    if is_known and (int(tokens.min()) < 0 or int(tokens.max()) >= config.vocab_size):
        raise RequestError(f"tokens must be ids below {config.vocab_size}, and not negative")
    target.check_taps(taps)
    adapter = adapter_id(target.adapter_names, lora_path)
    return _forward(target, tokens, adapter or None, taps=tuple(taps))


@functools.partial(jax.jit, static_argnames="taps")
def _forward(
    target: Decoder, tokens: Int[Array, "*B T"], adapter: Int[Array, ""] | None, *, taps: tuple[int, ...]
) -> tuple[Array, Array]:
    leave_the_kernels(target)  # in a jitted function it is a copy
    target.refresh()  # so a tied head's gradient goes to the embedding
    rows = tokens.reshape(-1, tokens.shape[-1])
    starts = jnp.zeros(len(rows), jnp.int32)
    adapters = None if adapter is None else jnp.full_like(starts, adapter)
    batch = ForwardBatch.causal(page_table=starts[:, None], starts=starts, width=rows.shape[1], adapters=adapters)
    output = target(rows, batch, _empty_cache(target))
    logits = target.logits(output.streams[-1])
    features = target.features(output, taps)
    return logits.reshape(*tokens.shape, -1), features.reshape(*tokens.shape, features.shape[-1])


def leave_the_kernels(module: Any) -> None:
    """Gives its products a gradient, in place."""
    for part in jax.tree.leaves(module, is_leaf=lambda part: isinstance(part, Linear | RoutedExperts)):
        if isinstance(part, Linear):
            part.layout = part.layout._replace(backend="reference")
        elif isinstance(part, RoutedExperts):
            part.differentiable = True


def _empty_cache(target: Decoder) -> Cache:
    cache = target.stack.init_cache(CacheConfig(slots=1, context_length=1, pages=1, page_size=mesh.size(mesh.CP)))
    return cache.with_states([_NoKeys(**vars(own)) if isinstance(own, PagedKV) else own for own in cache.states])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _NoKeys(PagedKV):
    """Pages that hold nothing, so a query sees only the pass's own keys."""

    def attend(
        self,
        q: Float[Array, "B Q H D"],
        kv: KV,
        *,
        visible: Visible,
        batch: ForwardBatch,
        layer: Int[Array, ""],
        scale: float,
        sinks: Float[Array, "H"] | None,
    ) -> Float[Array, "B Q H D"]:
        rows, width, heads, _ = q.shape
        one = functools.partial(_attend, kv=tuple(map(self.as_held, kv)), scale=scale, sinks=sinks)
        at_once = max(MAX_SCORES // (rows * heads * width), 1)
        by_position = (q.swapaxes(0, 1), visible.mask.swapaxes(0, 1))
        return lax.map(jax.checkpoint(lambda both: one(*both)), by_position, batch_size=at_once).swapaxes(0, 1)

    def as_held(self, x: Float[Array, "*s"]) -> Float[Array, "*s"]:
        """Rounded as the engine's cache would round it. Gradients pass straight through."""
        return lax.stop_gradient(super().as_held(x)) + (x - lax.stop_gradient(x))


def _attend(
    q: Float[Array, "B H D"], mask: Bool[Array, "B M"], *, kv: KV, scale: float, sinks: Float[Array, "H"] | None
) -> Float[Array, "B H D"]:
    """One position of each row."""
    precision = "highest" if q.dtype == jnp.float32 else None
    product = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    grouped = q.reshape(len(q), kv[0].shape[2], -1, q.shape[-1])
    scores = jnp.where(mask[:, None, None], product("bghd,bmgd->bghm", grouped, kv[0]) * scale, -jnp.inf)
    log_total = jax.nn.logsumexp(scores, -1, keepdims=True)
    if sinks is not None:
        log_total = jnp.logaddexp(log_total, sinks.reshape(*grouped.shape[1:3], 1))
    weights = jnp.exp(scores - log_total).astype(q.dtype)
    return product("bghm,bmgd->bghd", weights, kv[-1]).reshape(q.shape).astype(q.dtype)
